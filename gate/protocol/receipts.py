"""Receipts: the signed record of one request."""

from collections.abc import Iterable
from operator import not_
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

Decision = Literal["allow", "deny", "withheld", "ungated"]
PolicyStage = Literal["request", "answer", "tool_call"]
Action = Literal["KEEP", "REPLACE"]
Outcome = Literal["started", "complete", "violation", "cancelled", "timeout", "failed", "refused"]
MaskTarget = Literal["user", "tool-results", "answer"]

VERSION = 4
FAILED = "failed"
"""The prefix of a verdict's `reason` when the judge failed, and denied for that reason."""
TOKEN_FIELDS = ("first_token_id", "top_token_id", "top_token_text")
"""The fields that identify generated text. They are null if the answer has a mask."""
_RECORD_FIELDS = ("masks", "attempts", "approvals", "limits")
_FIELDS_BY_VERSION = {
    2: ("route", "caller", "subject", "verdicts", "stream_sha256", "steered", "threshold",
        "recheck"),
    3: ("policy_sha256", "trace_id", "dropped", "lora_sha256", "suggesting", "at", "reason",
        "turn"),
}  # fmt: skip
"""What each version added. The fields of version 4 are absent when they are empty."""


def _is_none(value: object) -> bool:
    return value is None


class FrozenModel(BaseModel):
    """An immutable model that rejects unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    def copy_with(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


class Verdict(FrozenModel):
    """One judge's result for a request, an answer or a tool call."""

    judge: str = Field(description="The kind of judge, such as condition, rule, screen or tool.")
    name: str
    allow: bool
    enforced: bool = True
    score: float | None = Field(None, description="Positive allows. A screen's is for auditors.")
    at: PolicyStage = "request"
    reason: str | None = Field(None, description="For auditors: why it does not allow, as a code.")
    turn: int | None = Field(None, description="For auditors: the turn that it denies.")
    attempt: int | None = Field(
        default=None,
        exclude_if=_is_none,
        description="An index into `attempts`. Absent for the final attempt.",
    )

    @property
    def denies(self) -> bool:
        """Whether it denies the reply. A tool call that was denied and then retried does not."""
        was_retried = self.at == "tool_call" and self.attempt is not None
        return self.enforced and not self.allow and not was_retried


def derive_decision(verdicts: Iterable[Verdict]) -> Decision:
    enforced = [verdict for verdict in verdicts if verdict.enforced]
    denied_stages = {verdict.at for verdict in enforced if verdict.denies}
    if denied_stages:
        return "deny" if "request" in denied_stages else "withheld"
    return "allow" if enforced else "ungated"


def get_applied_score(verdicts: Iterable[Verdict], worst_score: float) -> float | None:
    """Return the minimum score of the enforced request verdicts, or None if there are none.

    Only a condition's score is certified, so another verdict counts as plus or minus `worst_score`.
    """
    scores = []
    for verdict in verdicts:
        if not verdict.enforced or verdict.at != "request":
            continue
        if verdict.judge == "condition" and verdict.score:
            scores.append(verdict.score)
        else:
            scores.append(worst_score if verdict.allow else -worst_score)
    return min(scores, default=None)


class SubjectFields(FrozenModel):
    """A person's identity. Only `subject_sha256` is signed, so the other two can be erased."""

    subject: str | None = None
    subject_salt: str | None = Field(default=None, exclude_if=_is_none)
    subject_sha256: str | None = Field(default=None, exclude_if=_is_none)


class FirstTokenFields(FrozenModel):
    """The evidence that the gate changed only the EOS logit of an attempt's first token."""

    steered: bool = Field(default=False, description="The caller asked for a mask or a bias.")
    non_eos_unchanged: bool | None = None
    first_token_id: int | None = None
    eos_logit_stock: float | None = None
    eos_logit_gated: float | None = None
    top_token_id: int | None = None
    top_token_text: str | None = None
    top_token_logit: float | None = None
    runner_up_logit: float | None = None
    margin: float | None = None
    non_eos_sha256: str | None = None


class AttemptRecord(FirstTokenFields):
    """A pass through the engine that ended in a denied tool call, and was retried."""

    prompt_sha256: str
    prompt_tokens: int
    generated_tokens: int
    score: float | None


class MaskRecord(FrozenModel):
    """How many values one judge masked in one target. It never holds a value."""

    judge: str = Field(description="pattern, screen or guard.")
    name: str
    target: MaskTarget
    count: int = Field(ge=1)


class ApprovalRecord(SubjectFields):
    """A person was asked about a tool call. The subject is the approver's."""

    id: str
    call: int = Field(ge=0, description="The call's index among the calls of its attempt.")
    call_sha256: str
    approved: bool | None = Field(description="Null if it was still pending when the wait ended.")
    approver: str | None = Field(default=None, description="The approver's key or issuer.")
    decided: int | None = Field(default=None, description="Unix time, in seconds.")
    attempt: int | None = Field(default=None, exclude_if=_is_none)


class LimitRecord(FrozenModel):
    """One limit, as it was checked for one tool call. It holds no value of the call."""

    call: int = Field(ge=0, description="The call's index among the calls of its attempt.")
    tool: str = Field(description="The name of the tool's entry in the config.")
    index: int = Field(ge=0, description="The limit's index in that entry's `limits`.")
    window_seconds: float
    max_calls: int | None
    max_sum: float | None
    call_count: int = Field(description="The calls of its group in the window, with this one.")
    exceeded: bool
    attempt: int | None = Field(default=None, exclude_if=_is_none)


class Receipt(SubjectFields):
    """The fields that every kind of receipt has."""

    version: Literal[1, 2, 3, 4] = 4
    id: str
    created: int = Field(description="Unix time, in seconds.")
    outcome: Outcome = "started"
    host: str
    route: str | None = None
    caller: str | None = None
    trace_id: str | None = Field(None, description="From the request's W3C `traceparent`.")
    policy_sha256: str | None = None
    verdicts: list[Verdict] = []
    request_sha256: str
    key_id: str = ""
    signature: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the same as `model_dump()`, faster if the receipt has only verdicts as records."""
        fields = vars(self).copy()
        has_records = any(fields.pop(name, None) for name in _RECORD_FIELDS)
        if has_records or self.version < VERSION:
            return self.model_dump()
        for name in ("subject_salt", "subject_sha256"):
            if fields[name] is None:
                del fields[name]
        fields["verdicts"] = [vars(verdict).copy() for verdict in self.verdicts]
        for verdict in fields["verdicts"]:
            if verdict["attempt"] is None:
                del verdict["attempt"]
        return fields

    @model_serializer(mode="wrap")
    def _serialize_fields(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """Omit what later versions added. It has no return type, so the schema is the model's."""
        fields = dump(self)
        if self.version == VERSION:
            return fields
        later_names = [
            name
            for version, names in _FIELDS_BY_VERSION.items()
            if version > self.version
            for name in names
        ]
        for part in (fields, *fields.get("verdicts", ())):
            for name in later_names:
                part.pop(name, None)
        return fields


class ModelReceipt(Receipt):
    """The receipt of a request that reached the model."""

    model: str
    model_revision: str
    gate_sha256: str
    prompt_sha256: str
    prompt_tokens: int
    generated_tokens: int = 0
    output_sha256: str | None = None
    stream_sha256: str | None = None


class AnswerReceipt(FirstTokenFields, ModelReceipt):
    """An answer host's receipt.

    The prompt and the first token are the final attempt's. `generated_tokens` counts all attempts.
    """

    kind: Literal["answer"] = "answer"
    decision: Decision
    condition: str | None
    grant_id: str | None = None
    intervention: Literal["reverse", "sham"] | None
    score: float | None = Field(description="As applied: the least of the enforced verdicts'.")
    gain: float
    eos_token_id: int
    dropped: list[int] = Field([], description="The turns that were left out of the prompt.")
    lora_sha256: str | None = Field(None, description="Of the adapter that the request named.")
    masks: list[MaskRecord] = Field(default=[], exclude_if=not_)
    attempts: list[AttemptRecord] = Field(default=[], exclude_if=not_)
    approvals: list[ApprovalRecord] = Field(default=[], exclude_if=not_)
    limits: list[LimitRecord] = Field(default=[], exclude_if=not_)
    salt: str | None = None
    commitment: str | None = Field(None, description="In a caller's view: the full one's hash.")

    @property
    def has_masked_answer(self) -> bool:
        return any(mask.target == "answer" for mask in self.masks)

    def begin_retry(self, prompt_sha256: str, prompt_tokens: int, generated_tokens: int) -> Self:
        """Move the current attempt to `attempts`, and return the receipt of the next one.

        `generated_tokens` is the count of the attempt that has ended. Its verdicts, approvals and
        limits must be in the receipt already, and get its index.
        """
        index = len(self.attempts)

        def assign_index[T: (Verdict, ApprovalRecord, LimitRecord)](record: T) -> T:
            return record.copy_with(attempt=index) if record.attempt is None else record

        fields = {name: getattr(self, name) for name in AttemptRecord.model_fields}
        fields["generated_tokens"] = generated_tokens
        attempts = [*self.attempts, AttemptRecord(**fields)]
        verdicts = [assign_index(verdict) for verdict in self.verdicts]
        return self.copy_with(
            **vars(FirstTokenFields(steered=self.steered)),
            prompt_sha256=prompt_sha256,
            prompt_tokens=prompt_tokens,
            generated_tokens=sum(attempt.generated_tokens for attempt in attempts),
            attempts=attempts,
            verdicts=verdicts,
            decision=derive_decision(verdicts),
            approvals=[assign_index(approval) for approval in self.approvals],
            limits=[assign_index(limit) for limit in self.limits],
        )

    def clear_token_fields(self) -> Self:
        """Return a copy without `TOKEN_FIELDS`, which may hold the start of a masked value."""
        cleared = dict.fromkeys(TOKEN_FIELDS)
        attempts = [attempt.copy_with(**cleared) for attempt in self.attempts]
        return self.copy_with(**cleared, attempts=attempts)


class ReviseReceipt(ModelReceipt):
    """A revise host's receipt."""

    kind: Literal["revise"] = "revise"
    editor_sha256: str
    action: Action | None = None
    intervention: Literal["keep", "replace"] | None
    keep_logit: float | None = None
    replace_logit: float | None = None
    margin: float | None = Field(None, description="`replace_logit` minus `keep_logit`.")
    threshold: float = Field(0.0, description="REPLACE needs a margin above it.")
    suggesting: bool = Field(False, description="A KEEP with a margin above 0 writes an edit too.")
    recheck: float | None = Field(None, description="The margin of the edited draft.")

    @property
    def writing_threshold(self) -> float:
        """The margin above which the model generates an edit."""
        return min(self.threshold, 0.0) if self.suggesting else self.threshold

    @property
    def writes(self) -> bool:
        """Whether the model generates an edit after the first token, to apply or to suggest."""
        if self.intervention:
            return self.intervention == "replace"
        return self.margin is not None and self.margin > self.writing_threshold


class RefusalReceipt(Receipt):
    """The receipt of a request that ended before the model ran, as for a bad grant or a rule."""

    kind: Literal["refusal"] = "refusal"
    outcome: Outcome = "refused"
    decision: Literal["deny", "refused"]
    code: str
    grant_id: str | None = None


AnyReceipt = Annotated[AnswerReceipt | ReviseReceipt | RefusalReceipt, Field(discriminator="kind")]
