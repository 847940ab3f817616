"""The text that is retained of a tool call, which `logitgate policy replay` reads back."""

import json
from collections.abc import Collection
from typing import Any, Literal, Self

from pydantic import BaseModel

from logitgate.server.policy.budget import VALUE_WORK, WorkBudget
from logitgate.server.policy.conversation import OfferedTool, ToolCall, ToolCallFault
from logitgate.server.policy.patterns.matcher import PatternSet
from logitgate.server.policy.rules import RequestFacts
from logitgate.server.policy.tool_rules import CallAction, CallContext, CallDecision
from logitgate.server.policy.user_text import UserText

MAX_HISTORY_LENGTH = 2**20
"""The limit, in characters of JSON, of the user's turns and of the earlier calls in one record."""


class RetainedCall(BaseModel):
    """A judged call with the input of its rules. `called` and `user_said` are None if omitted."""

    version: Literal[1]
    name: str
    arguments: dict[str, Any]
    action: CallAction
    reason: str | None = None
    fault: ToolCallFault | None = None
    raw_text: str = ""
    claims: dict[str, Any]
    request: RequestFacts
    tools: list[OfferedTool]
    """The request's declarations of this tool."""
    called: list[ToolCall] | None = None
    user_said: list[str] | None = None

    @classmethod
    def parse_text(cls, text: str) -> Self | None:
        """Return the record in `text`, or None for other retained text."""
        try:
            return cls.model_validate(json.loads(text))
        except (ValueError, RecursionError):
            return None

    @property
    def call(self) -> ToolCall:
        return ToolCall(self.name, self.arguments, self.fault, self.raw_text)

    @property
    def context(self) -> CallContext:
        user_text = UserText(self.user_said or ())
        return CallContext(self.claims, self.request, self.called or (), user_text, self.tools)

    @property
    def omitted_variables(self) -> set[str]:
        return {name for name in ("called", "user_said") if getattr(self, name) is None}


def escape_for_storage(text: str) -> str:
    """Escape NULs and lone surrogates, which a database's text column cannot hold."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def format_denied_call(call: ToolCall) -> str:
    """Return the text for `keep_denied_days`: the call alone, as written if it has a fault."""
    if call.fault and call.raw_text:
        return escape_for_storage(call.raw_text)
    return json.dumps({"name": call.name, "arguments": call.args})


def format_retained_call(
    call: ToolCall,
    context: CallContext,
    decision: CallDecision,
    variable_names: Collection[str],
    budget: WorkBudget | None,
) -> str:
    """Return a `RetainedCall` as JSON, with the history only if it is among `variable_names`."""
    record: dict[str, object] = {
        "version": 1,
        "name": call.name,
        "arguments": call.args,
        "action": decision.action,
        "reason": decision.denial.reason if decision.denial else None,
    }
    if call.fault:
        record |= {"fault": call.fault, "raw_text": call.raw_text}
    record["claims"] = dict(context.claims)
    record["request"] = vars(context.request)
    record["tools"] = [vars(tool) for tool in context.find_offered_tools(call.name)]
    if "called" in variable_names:
        called = [{"name": earlier.name, "args": earlier.args} for earlier in context.called]
        record["called"] = called if _fits_record(called, budget) else None
    if "user_said" in variable_names:
        texts = context.user_text.load_texts(budget or WorkBudget())
        record["user_said"] = texts if _fits_record(texts, budget) else None
    return json.dumps(record)


def mask_retained_call(text: str, patterns: PatternSet) -> str:
    """Mask the result of either function above. A record stays JSON, and keeps its claims."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return patterns.mask_text(text)
    if not RetainedCall.parse_text(text):
        return json.dumps(patterns.mask_json(record))
    masked_fields = record.keys() & {"name", "arguments", "raw_text", "called", "user_said"}
    return json.dumps(record | {name: patterns.mask_json(record[name]) for name in masked_fields})


def _fits_record(items: Collection[object], budget: WorkBudget | None) -> bool:
    length = 0
    for item in items:
        item_length = len(json.dumps(item))
        if budget:
            budget.charge_work(4 * VALUE_WORK + 16 * item_length)
        length += item_length
        if length > MAX_HISTORY_LENGTH:
            return False
    return True
