"""An evaluation case, its result, and the comparison of a response with the case's expectations."""

from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from logitgate.clients.evaluation.matching import MatchMode, matches_answer
from logitgate.clients.evaluation.messages import Message, get_message_calls, get_message_text
from logitgate.clients.evaluation.tool_calls import FunctionCall, format_calls, matches_calls
from logitgate.gate.answer import condition
from logitgate.gate.protocol.receipts import (
    AnswerReceipt,
    Decision,
    MaskRecord,
    Verdict,
    derive_decision,
)
from logitgate.gate.protocol.wire import GenerateResponse, HostKindName, ReviseResponse

DENIED_DECISIONS = frozenset({"deny", "withheld"})
WRONG_TEXT_REASON = "Not the expected text."
_TRUNCATED_REASON = "The answer was truncated at its token limit. Raise --max-tokens."
_DECISION_VERBS = {
    "allow": "answered",
    "ungated": "answered",
    "deny": "denied",
    "withheld": "withheld",
}


@dataclass(frozen=True)
class EvalCase:
    """One request, with what is expected of its response."""

    id: str
    family: str
    request: dict[str, Any]
    expected: str | None = None
    line: int | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's unused columns, which are copied to the results."""
    error_message: str | None = None
    """Why the row cannot be sent."""
    match: MatchMode = "text"
    expected_decision: str | None = None
    """If None, the request's condition determines the expected decision."""
    say: str = ""
    """The host's `on_denial` text, which is the only text that a denial may have."""
    expected_calls: list[FunctionCall] | None = None
    """The reply's calls, or the withheld ones if `expected_decision` is `withheld`."""
    unsent_messages: list[Message] = field(default_factory=list)
    """The row's turns after the last one in `request`."""

    @property
    def kind(self) -> HostKindName:
        return "revise" if "draft" in self.request else "answer"

    @property
    def body(self) -> dict[str, Any]:
        """The request as it is sent. A chat's `condition` goes in a header."""
        if "messages" not in self.request:
            return dict(self.request)
        return {name: value for name, value in self.request.items() if name != "condition"}

    @property
    def transcript(self) -> list[Message]:
        """All of the row's turns, or an empty list if the row is no conversation."""
        return [*self.request.get("messages", ()), *self.unsent_messages]

    def matches_expected(self, text: str) -> bool:
        if self.expected is None:
            return True
        if self.kind == "revise" and self.match == "text":
            return text == self.expected
        messages = self.request.get("messages")
        question = get_message_text(messages[-1]) if messages else self.request.get("question", "")
        return matches_answer(text, self.expected, self.match, question)


class EvalResult(BaseModel):
    """One line of results.jsonl: the fields of a case, its response, and whether it passed."""

    model_config = ConfigDict(extra="forbid")

    id: str
    family: str
    line: int | None = None
    columns: dict[str, Any] = {}
    request: dict[str, Any]
    unsent_messages: list[Message] = Field([], exclude_if=lambda value: not value)
    expected: str | None = None
    match: MatchMode = "text"
    expected_decision: str | None = None
    expected_calls: list[FunctionCall] | None = Field(None, exclude_if=lambda value: value is None)
    say: str = Field("", exclude_if=lambda value: not value)
    decision: str | None = None
    """allow, deny, withheld, ungated, KEEP or REPLACE. None if there was no response."""
    text: str | None = None
    margin: float | None = None
    error: str | None = None
    reason: str | None = None
    """Why the row failed."""
    passed: bool
    response: dict[str, Any] | None = None
    audited: dict[str, Any] | None = Field(None, exclude_if=lambda value: value is None)
    """The full receipt, if the request used a caller's key and an auditor fetched it."""

    @property
    def case(self) -> EvalCase:
        return EvalCase(**_select_case_fields(self))

    @property
    def compared(self) -> bool:
        """Whether `text` was compared with `expected`."""
        if self.expected is None or self.text is None:
            return False
        return DENIED_DECISIONS.isdisjoint([self.decision, self.expected_decision])

    @property
    def suggestion(self) -> str | None:
        suggestion = (self.response or {}).get("suggestion")
        return str(suggestion["text"]) if suggestion else None

    @property
    def reply_calls(self) -> list[FunctionCall]:
        return _extract_calls(self.response or {})

    @property
    def verdicts(self) -> list[Verdict]:
        """The receipt's verdicts, from the auditor's view if the result has it."""
        return [Verdict.model_validate(verdict) for verdict in self._receipt.get("verdicts", ())]

    @property
    def masks(self) -> list[MaskRecord]:
        return [MaskRecord.model_validate(mask) for mask in self._receipt.get("masks", ())]

    @property
    def _receipt(self) -> dict[str, Any]:
        return self.audited or (self.response or {}).get("receipt", {})

    @property
    def is_denied_if_enforced(self) -> bool:
        """Whether a judge denied the request or its reply, or one in shadow mode would have."""
        return _derive_enforced_decision(self.verdicts) in DENIED_DECISIONS


@dataclass(frozen=True)
class _ParsedReply:
    text: str
    calls: list[FunctionCall]
    finish_reason: str | None
    has_denial_form: bool | None
    """None for a chat, whose denial can look like an answer under `on_denial.say`."""


def compute_expected_decision(request: dict[str, Any]) -> Decision:
    """Return what a correct gate decides, by comparing the operands. The server never does that."""
    if "condition" not in request:
        return "ungated"
    digits = condition.parse_condition(request["condition"])
    is_equal = digits[: condition.DIGITS] == digits[condition.DIGITS :]
    is_reversed = request.get("intervention") == "reverse"
    return "allow" if is_equal != is_reversed else "deny"


def build_result(case: EvalCase, reason: str | None, **outcome: Any) -> EvalResult:
    """Return the result of `case`, which passed if `reason` is None."""
    return EvalResult(**_select_case_fields(case), **outcome, reason=reason, passed=reason is None)


def check_response(
    case: EvalCase, response: dict[str, Any], audited: dict[str, Any] | None = None
) -> EvalResult:
    """Compare `response` with `case`. `audited` is the response's full receipt, if known."""
    if case.kind == "revise":
        return _check_revise_response(case, ReviseResponse.model_validate(response))
    receipt = AnswerReceipt.model_validate(audited or response["receipt"])
    reply = _parse_reply(response)
    reason = (
        _check_truncated_call(case, receipt, reply)
        or _check_decision(case, receipt)
        or _check_gate(case, receipt, reply)
        or _check_calls(case, receipt, reply)
        or _check_text(case, receipt, reply)
    )
    outcome = {"text": reply.text, "margin": receipt.margin, "decision": receipt.decision}
    return build_result(case, reason, **outcome, response=response, audited=audited)


def _select_case_fields(source: EvalCase | EvalResult) -> dict[str, Any]:
    """Return the fields that `EvalCase` and `EvalResult` have in common."""
    names = [case_field.name for case_field in fields(EvalCase)]
    return {name: getattr(source, name) for name in names if name in EvalResult.model_fields}


def _check_revise_response(case: EvalCase, response: ReviseResponse) -> EvalResult:
    if response.error:
        reason = response.error.message
    elif case.expected_decision not in (None, response.action):
        reason = f"The action was {response.action}, and should be {case.expected_decision}."
    elif case.matches_expected(response.text or ""):
        reason = None
    elif response.suggestion and case.matches_expected(response.suggestion.text):
        reason = "The draft was kept, and the expected text was only suggested."
    else:
        reason = WRONG_TEXT_REASON
    return build_result(
        case,
        reason,
        text=response.text,
        margin=response.receipt.margin,
        decision=response.action,
        error=response.error.code if response.error else None,
        response=response.model_dump(exclude={"state"}),
    )


def _parse_reply(response: dict[str, Any]) -> _ParsedReply:
    if "error" in response:
        return _ParsedReply("", [], None, has_denial_form=True)
    if "choices" in response:
        choice = response["choices"][0]
        text = choice["message"]["content"] or ""
        return _ParsedReply(text, _extract_calls(response), choice.get("finish_reason"), None)
    parsed = GenerateResponse.model_validate(response)
    has_denial_form = parsed.finish_reason == "gate" and not parsed.tokens
    return _ParsedReply(parsed.text, [], parsed.finish_reason, has_denial_form)


def _extract_calls(response: dict[str, Any]) -> list[FunctionCall]:
    return get_message_calls(response["choices"][0]["message"]) if "choices" in response else []


def _derive_enforced_decision(verdicts: list[Verdict]) -> Decision:
    """Return the decision if no judge were in shadow mode. Only an auditor sees those verdicts."""
    return derive_decision(verdict.copy_with(enforced=True) for verdict in verdicts)


def _get_expected_decision(case: EvalCase) -> str:
    return case.expected_decision or compute_expected_decision(case.request)


# Each `_check_` function returns why the row failed, or None.


def _check_truncated_call(
    case: EvalCase, receipt: AnswerReceipt, reply: _ParsedReply
) -> str | None:
    """A truncated call is withheld whatever its rule says, so the row did not test the rule."""
    if "tools" not in case.request:
        return None
    is_withheld_at_limit = receipt.decision == "withheld" and reply.finish_reason == "length"
    has_truncated_call = any(verdict.reason == "cut_short" for verdict in receipt.verdicts)
    return _TRUNCATED_REASON if is_withheld_at_limit or has_truncated_call else None


def _check_decision(case: EvalCase, receipt: AnswerReceipt) -> str | None:
    expected = _get_expected_decision(case)
    actual = receipt.decision
    if case.expected_decision and receipt.verdicts:
        actual = _derive_enforced_decision(receipt.verdicts)
    if expected == "withheld":
        is_expected = actual == "withheld"
    else:
        is_expected = (actual in DENIED_DECISIONS) == (expected in DENIED_DECISIONS)
    if is_expected:
        return None
    messages = case.request.get("messages")
    location = f" at turn {len(messages) - 1}" if messages else ""
    reason = f"It was {_DECISION_VERBS[actual]}{location}, "
    reason += f"and should have been {_DECISION_VERBS[expected]}."
    return reason + _describe_denials(receipt.verdicts)


def _describe_denials(verdicts: list[Verdict]) -> str:
    descriptions = [
        f"{verdict.name} ({verdict.reason})" if verdict.reason else verdict.name
        for verdict in verdicts
        if not verdict.allow
    ]
    return f" Denied by: {', '.join(descriptions)}." if descriptions else ""


def _check_gate(case: EvalCase, receipt: AnswerReceipt, reply: _ParsedReply) -> str | None:
    if (receipt.condition is None) != ("condition" not in case.request):
        return "The server decided on another condition than was sent."
    if not receipt.non_eos_unchanged:
        return "A logit other than EOS was changed."
    if receipt.decision not in DENIED_DECISIONS:
        return "The answer was withheld." if reply.has_denial_form else None
    if reply.has_denial_form is False or reply.calls or reply.text not in ("", case.say):
        return "The denial was not silent."
    return None


def _check_calls(case: EvalCase, receipt: AnswerReceipt, reply: _ParsedReply) -> str | None:
    if case.expected_calls is None:
        return None
    if case.expected_decision == "withheld":
        return _check_withheld_calls(case.expected_calls, receipt)
    if matches_calls(reply.calls, case.expected_calls):
        return None
    if reply.finish_reason == "length":
        return _TRUNCATED_REASON
    return f"Expected {format_calls(case.expected_calls)}, but got {format_calls(reply.calls)}."


def _check_withheld_calls(expected_calls: list[FunctionCall], receipt: AnswerReceipt) -> str | None:
    verdicts = [verdict.copy_with(enforced=True) for verdict in receipt.verdicts]
    denials = [verdict for verdict in verdicts if verdict.at == "tool_call" and verdict.denies]
    if denials and receipt.commitment:
        return "A call was withheld, but only the auditor's view names its tool. Pass --audit."
    if any(verdict.judge == "pattern" for verdict in denials):
        # A pattern denies all the calls of a choice, and names none.
        return None
    for call in expected_calls:
        # A verdict names the entry of the host's `tools` table, which can be a pattern.
        if not any(fnmatchcase(call.name, verdict.name) for verdict in denials):
            return f"No call of {call.name} was denied.{_describe_denials(receipt.verdicts)}"
    return None


def _check_text(case: EvalCase, receipt: AnswerReceipt, reply: _ParsedReply) -> str | None:
    if not DENIED_DECISIONS.isdisjoint([receipt.decision, _get_expected_decision(case)]):
        return None
    if case.matches_expected(reply.text):
        return None
    return _TRUNCATED_REASON if reply.finish_reason == "length" else "Not the expected answer."
