"""Validate a body with vLLM's request models, and turn vLLM's errors into `RequestError`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, SchemaValidator
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling import error_response
from vllm.entrypoints.serve.exception_handling.utils import sanitize_message

from logitgate.gate.errors import LogitgateError
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.errors import format_validation_errors

MAX_MESSAGE_LENGTH = 500
_CALLER_FAULT_STATUSES = (400, 404, 422, 501)
_CONTEXT_PARAMETERS = ("input_tokens", "input_text")
_TAG_FIELDS = ("type", "role")
_SHAPE_ERRORS = (AttributeError, LookupError, TypeError)
"""Raised by those of vLLM's validators that read a value before its type is checked."""


def _truncate_and_sanitize(message: str) -> str:
    return str(sanitize_message(message[:MAX_MESSAGE_LENGTH]))


# vLLM's messages quote the caller's values, and `sanitize_message` takes cubic time in their length
# (GHSA-f2g9-pmwr-xwc7). vLLM's renderer also builds error responses itself, so the limit is applied
# inside `create_error_response`, through which they all pass.
error_response.sanitize_message = _truncate_and_sanitize


@contextmanager
def translate_vllm_errors() -> Iterator[None]:
    """Raise `RequestError` for an exception that the request caused. Any other passes through."""
    try:
        yield
    except LogitgateError:
        raise
    except ValidationError as error:
        raise RequestError("invalid_request", format_validation_errors(error.errors())) from error
    except Exception as error:
        response = error_response.create_error_response(error)
        if response.error.code in _CALLER_FAULT_STATUSES:
            raise to_request_error(response) from error
        raise


def to_request_error(response: ErrorResponse) -> RequestError:
    """Convert an error that vLLM returns in place of a result."""
    message, parameter = response.error.message, response.error.param
    if parameter in _CONTEXT_PARAMETERS:
        return RequestError("context_exceeded", message)
    # Truncation can remove the parameter's name, which vLLM puts last.
    if parameter and parameter not in message:
        message = f"{parameter}: {message}"
    return RequestError("invalid_request", message[:MAX_MESSAGE_LENGTH])


def validate_request(model: type[BaseModel], fields: dict[str, Any]) -> Any:
    """Return `fields` as a `model`. An invalid body costs no more to validate than a valid one."""
    with translate_vllm_errors():
        try:
            return _get_validator(model).validate_python(dict(fields))
        except ValidationError as error:
            errors = error.errors(include_url=False, include_context=False, include_input=False)
            message = format_validation_errors(_select_relevant_errors(errors, fields))
            raise RequestError("invalid_request", message) from None
        except _SHAPE_ERRORS:
            names = [name for name in fields if _raises_shape_error(model, {name: fields[name]})]
            field_path = ", ".join(names) or "The body"
            raise RequestError("invalid_request", f"{field_path}: has the wrong shape.") from None


def _raises_shape_error(model: type[BaseModel], fields: dict[str, Any]) -> bool:
    try:
        _get_validator(model).validate_python(fields)
    except Exception as error:
        return isinstance(error, _SHAPE_ERRORS)
    return False


@cache
def _get_validator(model: type[BaseModel]) -> SchemaValidator:
    """Return a validator of `model` that stops at a collection's first invalid item.

    An item may be a union of sixty types, and an invalid one has errors for each of them.
    """
    return SchemaValidator(_enable_fail_fast(model.__pydantic_core_schema__), _use_prebuilt=False)


def _enable_fail_fast(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_enable_fail_fast, schema))
    if not isinstance(schema, dict):
        return schema
    copy = {name: _enable_fail_fast(part) for name, part in schema.items()}
    is_collection = schema.get("type") in ("list", "dict") and (
        "items_schema" in schema or "values_schema" in schema
    )
    return copy | {"fail_fast": True} if is_collection else copy


def _select_relevant_errors(
    errors: list[ErrorDetails], fields: dict[str, Any]
) -> list[dict[str, Any]]:
    """Return the deepest errors of the union members that match the value's tag and JSON type."""
    wrong_members = {error["loc"][:-1] for error in errors if _is_tag_error(error)}
    errors_by_rank: dict[tuple[int, bool], dict[Any, dict[str, Any]]] = defaultdict(dict)
    # For one field, "too long" from the list member says more than "not a string" from the other.
    for error in sorted(errors, key=lambda error: error["type"].endswith("_type")):
        location, is_tag = error["loc"], _is_tag_error(error)
        if not any(location[:end] in wrong_members for end in range(len(location) - is_tag)):
            field_path = tuple(_iter_field_path(error, fields))
            rank = len(field_path), not is_tag
            errors_by_rank[rank].setdefault(field_path, {**error, "loc": field_path})
    return list(errors_by_rank[max(errors_by_rank)].values())


def _is_tag_error(error: ErrorDetails) -> bool:
    return error["type"] in ("literal_error", "missing") and error["loc"][-1] in _TAG_FIELDS


def _iter_field_path(error: ErrorDetails, value: Any) -> Iterator[int | str]:
    """Yield the location of `error` in `value`, without the names of union members."""
    for part in error["loc"]:
        is_index = isinstance(value, list) and isinstance(part, int)
        if is_index or (isinstance(value, dict) and part in value):
            value = value[part]
            yield part
    if error["type"] == "missing":
        yield error["loc"][-1]
