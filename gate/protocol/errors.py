"""The errors that a request can end in. The HTTP layer maps each code to a status."""

from typing import Literal

from logitgate.gate.errors import LogitgateError

ErrorCode = Literal[
    "invalid_json", "invalid_request", "invalid_condition", "repeated_condition",
    "conflicting_condition", "condition_required", "context_exceeded", "body_too_large",
    "unauthorized", "auditor_only", "monitor_only", "foreign_origin", "rule_denied", "denied",
    "grant_missing", "grant_malformed", "grant_algorithm", "grant_unknown_key",
    "grant_bad_signature", "grant_expired", "grant_wrong_audience", "grant_wrong_request",
    "grant_reused", "grant_revoked",
    "unknown_model", "unknown_receipt", "unknown_text", "no_route", "reload_rejected",
    "approver_only", "own_call", "unknown_approval", "already_decided",
    "overloaded", "rate_limited", "timeout", "gate_violation", "internal_error",
    "not_ready", "shutting_down", "engine_failed", "log_unavailable", "issuer_unavailable",
]  # fmt: skip


class RequestError(LogitgateError):
    """An error for the caller. Its message must hold nothing that the model produced."""

    def __init__(self, code: ErrorCode, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after


class ContextExceededError(RequestError):
    """The prompt is too long. Agents read `tokens` and `context` to decide how much to compact."""

    def __init__(self, size: str, tokens: int, context: int) -> None:
        super().__init__(
            "context_exceeded",
            f"This model's maximum context length is {context} tokens, and the prompt {size}. "
            "Send less.",
        )
        self.tokens, self.context = tokens, context
