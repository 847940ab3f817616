"""The caller's view of a receipt. A field that is not listed here is hidden from callers."""

from logitgate.gate.protocol.receipts import AnswerReceipt, Verdict

_DENIAL_FIELDS = frozenset({
    "version", "kind", "id", "created", "outcome", "host", "route", "caller", "subject",
    "model", "model_revision", "gate_sha256", "request_sha256", "prompt_sha256", "prompt_tokens",
    "generated_tokens", "output_sha256", "stream_sha256", "decision", "condition", "grant_id",
    "intervention", "score", "gain", "eos_token_id", "steered", "non_eos_unchanged", "key_id",
    "policy_sha256", "trace_id", "dropped", "lora_sha256", "subject_salt", "subject_sha256",
})  # fmt: skip
_ANSWER_FIELDS = _DENIAL_FIELDS | {
    "first_token_id", "eos_logit_stock", "eos_logit_gated", "top_token_id", "top_token_text",
    "top_token_logit", "runner_up_logit", "margin", "non_eos_sha256", "masks",
}  # fmt: skip
_DENIAL_DECISIONS = ("deny", "withheld")
_PUBLIC_SCORE_JUDGES = ("condition", "rule")
_TOOL_VERDICTS = {
    allow: Verdict(judge="tool", name="tool", allow=allow, at="tool_call")
    for allow in (False, True)
}


def has_hidden_fields(full: AnswerReceipt) -> bool:
    """Return whether a caller gets a view in place of `full`."""
    if full.decision in _DENIAL_DECISIONS or full.attempts or full.approvals or full.limits:
        return True
    return full.verdicts != _redact_verdicts(full)


def build_caller_view(full: AnswerReceipt, commitment: str) -> AnswerReceipt:
    """Return the unsigned view of `full`."""
    visible_names = _DENIAL_FIELDS if full.decision in _DENIAL_DECISIONS else _ANSWER_FIELDS
    full_fields = vars(full)
    fields = {name: full_fields[name] for name in visible_names}
    if full.attempts:
        # A retry's prompt contains the denied call, and its hash would confirm a guess of it.
        fields["prompt_sha256"] = full.attempts[0].prompt_sha256
        fields["prompt_tokens"] = full.attempts[0].prompt_tokens
    return AnswerReceipt(**fields, verdicts=_redact_verdicts(full), commitment=commitment)


def _redact_verdicts(full: AnswerReceipt) -> list[Verdict]:
    """Return the enforced verdicts, with those of all tool calls merged into one.

    Scores and reasons would help a caller to evade a judge, and a tool's name reveals the call.
    """
    enforced = [verdict for verdict in full.verdicts if verdict.enforced]
    call_verdicts = [verdict for verdict in enforced if verdict.at == "tool_call"]
    redacted = [_redact_verdict(verdict) for verdict in enforced if verdict.at != "tool_call"]
    if call_verdicts:
        is_denied = any(verdict.denies for verdict in call_verdicts)
        redacted.append(_TOOL_VERDICTS[not is_denied])
    return redacted


def _redact_verdict(verdict: Verdict) -> Verdict:
    score = verdict.score if verdict.judge in _PUBLIC_SCORE_JUDGES else None
    if (verdict.score, verdict.reason, verdict.turn, verdict.attempt) == (score, None, None, None):
        return verdict
    return verdict.copy_with(score=score, reason=None, turn=None, attempt=None)
