"""A Responses request model that validates each `input` item only as the type that it names."""

import functools
import operator
from collections.abc import Iterable
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import BaseModel, Discriminator, Tag
from vllm.entrypoints.openai.responses import protocol

from logitgate.server.api.content import ITEM_TYPES


def _build_union(types: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, types)


def _flatten_union(union: Any) -> list[Any]:
    """Return the members of `union`, and of the unions nested in it."""
    arguments = get_args(union)[:1] if hasattr(union, "__metadata__") else get_args(union)
    return [member for part in arguments for member in _flatten_union(part)] or [union]


def _get_type_annotation(member: Any) -> Any:
    if issubclass(member, BaseModel):
        return member.model_fields["type"].annotation
    return get_type_hints(member)["type"]


def _build_item_union(kind: str) -> Any:
    members = _flatten_union(protocol.ResponseInputOutputItem)
    return _build_union(
        member for member in members if kind in get_args(_get_type_annotation(member))
    )


def _get_item_type(item: Any) -> str:
    """`item` is a dict, or a model if one of vLLM's validators has already converted it."""
    if isinstance(item, dict):
        return str(item.get("type") or "message")
    return str(item.type)


_InputItem: Any = Annotated[
    _build_union(Annotated[_build_item_union(kind), Tag(kind)] for kind in ITEM_TYPES),
    Discriminator(_get_item_type),
]


class ResponsesRequest(protocol.ResponsesRequest):  # type: ignore[misc]
    """vLLM's model with a discriminated `input`. vLLM tries each item as sixty types."""

    input: str | list[_InputItem]
