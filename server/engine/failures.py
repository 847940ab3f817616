"""Translates vLLM's failures of one request into `RequestError`s."""

import logging
import traceback
from pathlib import Path

from vllm.exceptions import MaxQueuedTokensError, QueueOverflowError, VLLMClientError
from vllm.v1.engine.exceptions import EngineDeadError

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.engine.messages import EngineRequest

MAX_MESSAGE_LENGTH = 500
LOGGED_FRAME_COUNT = 8
log = logging.getLogger(__name__)


def translate_error(error: Exception, *, engine_dead: bool) -> RequestError:
    """Return the caller's error for an exception from sending a request or reading its output."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, VLLMClientError):
        return RequestError("invalid_request", str(error)[:MAX_MESSAGE_LENGTH])
    if isinstance(error, QueueOverflowError | MaxQueuedTokensError):
        return RequestError("overloaded", "The engine's queue is full. Retry shortly.", 1)
    if engine_dead or isinstance(error, EngineDeadError):
        return make_engine_stopped_error()
    # The exception's message can quote the request, so only its type and location are logged.
    frames = traceback.extract_tb(error.__traceback__, -LOGGED_FRAME_COUNT)
    stack = [f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}" for frame in frames]
    return _log_request_failure(type(error).__name__, stack)


def make_finish_error(finish_reason: str, request: EngineRequest) -> RequestError:
    """Return the caller's error for a sequence whose `finish_reason` is "abort" or "error"."""
    if finish_reason == "abort":
        # We read no output after our own abort, so this one comes from the engine's shutdown.
        return make_engine_stopped_error()
    if getattr(request.sampling_params, "structured_outputs", None):
        return RequestError("invalid_request", "The engine cannot follow this schema or grammar.")
    return _log_request_failure('finish_reason "error"', [])


def _log_request_failure(cause: str, stack: list[str]) -> RequestError:
    log.error("vLLM failed to process a request.", extra={"cause": cause, "stack": stack})
    return RequestError("internal_error", f"vLLM failed to process this request: {cause}.")


def make_engine_stopped_error() -> RequestError:
    return RequestError("engine_failed", "The engine stopped. Retry once /ready is true.", 5)
