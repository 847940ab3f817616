"""Maps each error code to its HTTP status."""

from typing import get_args

from logitgate.gate.protocol.errors import ErrorCode

_CODES: dict[int, tuple[ErrorCode, ...]] = {
    400: (
        "invalid_json", "invalid_request", "invalid_condition", "repeated_condition",
        "conflicting_condition", "condition_required", "context_exceeded",
    ),
    401: ("unauthorized",),
    403: (
        "auditor_only", "monitor_only", "foreign_origin", "rule_denied", "denied",
        "approver_only", "own_call",
        *(code for code in get_args(ErrorCode) if code.startswith("grant_")),
    ),
    404: ("unknown_model", "unknown_receipt", "unknown_text", "unknown_approval", "no_route"),
    409: ("reload_rejected", "already_decided"),
    413: ("body_too_large",),
    429: ("overloaded", "rate_limited"),
    500: ("gate_violation", "internal_error"),
    503: ("not_ready", "shutting_down", "engine_failed", "log_unavailable", "issuer_unavailable"),
    504: ("timeout",),
}  # fmt: skip
STATUS_BY_CODE = {code: status for status, codes in _CODES.items() for code in codes}
SLOW_BODY_STATUS = 408
"""For a `timeout` that passed while the request itself was still arriving."""
