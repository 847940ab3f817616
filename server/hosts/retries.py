"""Decides whether a denied tool call is retried, and renders the next attempt's prompt."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.calls.commit import DEADLINE_MARGIN
from logitgate.server.calls.retry import build_retry_messages, limit_sampling_params
from logitgate.server.hosts.host import Host
from logitgate.server.hosts.rendered import PromptEdits, RenderedRequest
from logitgate.server.metrics import RetryResult
from logitgate.server.output.buffer import OutputBuffer
from logitgate.server.output.segments import AttemptEnd
from logitgate.server.policy.judges.judge import PolicyInput
from logitgate.server.policy.policy import Policy
from logitgate.server.request_context import RequestContext

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Retry:
    """The next attempt, and the segment that ends the previous one."""

    prompts: list[list[int]]
    sampling_params: Any
    attempt_end: AttemptEnd


class RetryPlanner:
    """Holds the turns that one request's retries have added. Judges never see those turns."""

    def __init__(
        self,
        host: Host,
        context: RequestContext,
        policy: Policy,
        request: RenderedRequest,
        policy_input: PolicyInput,
    ) -> None:
        self._host, self._context, self._policy, self._request = host, context, policy, request
        self._replacements = policy_input.replacements
        self._dropped_turns = set(policy_input.dropped_turns)
        self._prefill = ""
        if request.prefill:
            # The turn that the caller began becomes the start of the turn with the denied calls.
            last_index = len(request.conversation) - 1
            self._prefill = self._replacements.get(last_index, request.prefill)
            self._dropped_turns.add(last_index)
        self._messages: list[dict[str, Any]] = []
        self._retry_count = 0

    async def plan_retry(self, buffer: OutputBuffer, token_count: int) -> Retry | None:
        """Return None if the reply ends as a denial. `token_count` is that of all attempts."""
        retry = self._find_obstacle(token_count) or await self._build_retry(buffer, token_count)
        result = retry if isinstance(retry, str) else "retried"
        self._host.services.metrics.tool_retries.labels(self._host.name, result).inc()
        return None if isinstance(retry, str) else retry

    def _find_obstacle(self, token_count: int) -> RetryResult | None:
        if len(self._request.sampling_params) > 1:
            return "several_choices"
        if self._retry_count >= self._policy.max_tool_retries:
            return "exhausted"
        if token_count >= self._request.max_tokens:
            return "no_tokens"
        if time.monotonic() >= self._context.deadline - DEADLINE_MARGIN:
            return "no_time"
        return None if self._context.reacquire_slots() else "overloaded"

    async def _build_retry(self, buffer: OutputBuffer, token_count: int) -> Retry | RetryResult:
        request, (end,) = self._request, buffer.ends
        self._messages += build_retry_messages(
            self._retry_count, end, buffer.call_results, request.tools, self._prefill
        )
        self._retry_count, self._prefill = self._retry_count + 1, ""
        edits = PromptEdits(self._dropped_turns, self._replacements, self._messages)
        echo_texts = list(request.echo_texts)
        try:
            prompts = await request.render_again(edits)
        except Exception as error:
            if isinstance(error, RequestError) and error.code == "context_exceeded":
                return "no_tokens"
            # The message may quote the call, so the log gets only the type.
            fields = {"request_id": self._context.id, "cause": type(error).__name__}
            log.warning("The prompt of a retry cannot be rendered.", extra=fields)
            return "render_failed"
        finally:
            request.echo_texts[:] = echo_texts
        context_room = self._host.context_limit.max_tokens - len(prompts[0])
        params = limit_sampling_params(request.sampling_params[0], token_count, context_room)
        attempt_end = AttemptEnd(
            0, total_token_count=token_count, reasoning_token_count=end.reasoning_token_count
        )
        return Retry(prompts, params, attempt_end)
