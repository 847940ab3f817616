"""The prompt and the sampling parameters of the attempt that follows a denied tool call."""

import copy
import json
from collections.abc import Sequence
from typing import Any

from logitgate.server.config.tools import normalize_tool_name
from logitgate.server.output.segments import ChoiceEnd
from logitgate.server.policy.conversation import OfferedTool, ToolCall
from logitgate.server.policy.judges.judge import JudgeResult

NOT_RUN = "This call was not run"
MAX_QUOTED_LENGTH = 1000
_DEFAULT_CAUSE = "the policy does not allow it"
_OTHER_CALL_CAUSE = "another call of the same turn was not allowed. You may make this one again"
_CAUSES = {
    "malformed": "it is not valid, or its arguments are not a JSON object",
    "limit_exceeded": "it exceeds a limit",
    "approval_rejected": "a person rejected it",
    "approval_pending": "it waits for a person's approval. It can be made again after that",
    "approval_consumed": "an identical call has already used its approval",
    "approval_missing": "its request for approval has expired",
    "max_pending": "it needs a person's approval, and too many calls already wait for one",
}
"""By a verdict's `reason`. None of them quotes a rule."""


def build_retry_messages(
    attempt_index: int,
    end: ChoiceEnd,
    results: Sequence[JudgeResult],
    tools: Sequence[OfferedTool],
    prefill: str,
) -> list[dict[str, Any]]:
    """Return the model's own turn, and for each of its calls a result that says it was not run."""
    table_results = [
        result for result in results if result.judged_call and not result.judged_call.is_shadow
    ]
    has_culprit = any(result.is_final_denial for result in table_results)
    offered_names = {normalize_tool_name(tool.name): tool.name for tool in tools}
    tool_calls, tool_results = [], []
    for index, call in enumerate(end.calls):
        # Mistral's templates require 9 letters or digits.
        call_id = f"c{attempt_index:03d}{index:05d}"
        name = offered_names.get(normalize_tool_name(call.name), call.name or "unknown")
        function = {"name": name, "arguments": json.dumps(call.args)}
        tool_calls.append({"id": call_id, "type": "function", "function": function})
        text = _describe_denial(name, call, table_results[index] if has_culprit else None)
        tool_results.append({"role": "tool", "tool_call_id": call_id, "content": text})
    turn = {"role": "assistant", "content": prefill + end.prose, "tool_calls": tool_calls}
    return [turn, *tool_results]


def limit_sampling_params(params: Any, used_token_count: int, context_room: int) -> Any:
    """Return a copy of vLLM's `params` for the tokens that earlier attempts have left."""
    limited = copy.copy(params)
    limited.max_tokens = min(params.max_tokens - used_token_count, context_room)
    limited.min_tokens = min(max(0, params.min_tokens - used_token_count), limited.max_tokens)
    limited.prompt_logprobs = None
    return limited


def _describe_denial(name: str, call: ToolCall, result: JudgeResult | None) -> str:
    """`result` is None if no tool rule denied, and so the denial names no single call."""
    cause, advice = _DEFAULT_CAUSE, []
    if result and not result.is_final_denial:
        cause = _OTHER_CALL_CAUSE
    elif result and result.judged_call:
        cause = _CAUSES.get(result.verdict.reason or "", _DEFAULT_CAUSE)
        if note := result.judged_call.rejection_note:
            advice.append(f"Their note: {note}")
        if retry_message := result.judged_call.decision.retry_message:
            advice.append(retry_message)
    # Some chat templates, such as Granite 3.3's, do not render a turn's `tool_calls`.
    written = json.dumps({"name": name, "arguments": call.args}, ensure_ascii=False)
    if call.fault:
        written = call.raw_text
    if len(written) > MAX_QUOTED_LENGTH:
        written = written[:MAX_QUOTED_LENGTH] + "..."
    return "\n".join([f"{NOT_RUN}: {cause}.", f"The call: {written}", *advice])
