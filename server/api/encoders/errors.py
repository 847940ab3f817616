"""An error's body in each API's format."""

from typing import Any

from logitgate.gate.protocol import wire
from logitgate.gate.protocol.errors import ContextExceededError, RequestError
from logitgate.server.api.paths import TOKEN_PATHS

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def build_error_body(path: str, error: RequestError, status: int) -> dict[str, Any]:
    """Agents match the words for an exceeded context, and then compact their conversation."""
    fields: dict[str, Any] = {"code": error.code, "message": str(error)}
    if not path.startswith("/v1/") and path not in TOKEN_PATHS:
        return {"error": fields}
    default_type = "invalid_request_error" if status < 500 else "api_error"
    fields["type"] = _ERROR_TYPES.get(status, default_type)
    if path.startswith(wire.MESSAGES_PATH):
        if isinstance(error, ContextExceededError):
            excess = f"{error.tokens} tokens > {error.context} maximum"
            fields["message"] = f"prompt is too long: {excess}"
        elif error.code == "context_exceeded":
            fields["message"] = f"prompt is too long: {error}"
        return {"type": "error", "error": fields}
    if error.code == "context_exceeded":
        fields["code"] = "context_length_exceeded"
        if "maximum context length" not in str(error):
            fields["message"] = f"The maximum context length is exceeded. {error}"
    return {"error": fields | {"param": None}}
