"""OpenAI's and Anthropic's routes."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Request, Response

from logitgate.gate.protocol import wire
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.api.paths import GENERATION_PATHS, TOKEN_PATHS
from logitgate.server.http.body import LARGE_BODY_BYTES
from logitgate.server.http.depends import (
    PERMISSION_HEADERS,
    ContextDependency,
    ServiceDependency,
    get_request_state,
)
from logitgate.server.http.pipeline import PipelineResponse
from logitgate.server.request_context import RequestContext
from logitgate.server.service import Service

if TYPE_CHECKING:
    from logitgate.server.api.handlers import Handlers
    from logitgate.server.hosts.answer import AnswerHost

_BODY = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}

router = APIRouter()


@router.get("/v1/models")
async def list_models(service: ServiceDependency) -> dict[str, Any]:
    service.require_serving()
    hosts = [service.get_answer_host(host.name) for host in service.hosts if host.kind == "answer"]
    cards = [
        _build_model_card(host, name)
        for host in hosts
        for name in (*host.served_names, *host.adapters)
    ]
    return {"object": "list", "data": cards, "has_more": False}


@router.get("/v1/models/{model:path}")
async def get_model(model: str, service: ServiceDependency) -> dict[str, Any]:
    host = service.get_answer_host(model)
    return _build_model_card(
        host, model if model in host.served_names else host.get_served_name(model)
    )


async def create_response(http: Request) -> Response:
    """Generate a reply. The request body has the same fields as in `vllm serve`."""
    service, snapshot, context, permission_inputs = get_request_state(http)
    body = context.body
    host = _find_host(service, body)
    context.set_end_user(_get_end_user(body))
    options = await service.resolve_request_options(
        context, snapshot, host, body.get("model"), permission_inputs
    )
    handlers = service.handlers[host.name]
    request = await _parse_body(handlers, context)
    request_scope = host.open_request(context, replace(options, stream=bool(request.stream)))
    return PipelineResponse(request_scope, partial(handlers.prepare_request, request))


async def count_tokens(service: ServiceDependency, context: ContextDependency) -> Response:
    """Tokenize, detokenize or count tokens as `vllm serve` does, without running the model."""
    handlers = service.handlers[_find_host(service, context.body).name]
    reply = await handlers.count_tokens(context, await _parse_body(handlers, context))
    return Response(reply, media_type="application/json")


for _path in GENERATION_PATHS:
    router.post(_path, openapi_extra=PERMISSION_HEADERS | _BODY)(create_response)
for _path in TOKEN_PATHS:
    router.post(_path, openapi_extra=_BODY)(count_tokens)


def _find_host(service: Service, body: Any) -> "AnswerHost":
    if not isinstance(body, dict) or not isinstance(body.get("model") or "", str):
        raise RequestError("invalid_request", "The body must be a JSON object, and `model` text.")
    return service.get_answer_host(body.get("model") or None)


async def _parse_body(handlers: "Handlers", context: RequestContext) -> Any:
    if (context.body_size or 0) >= LARGE_BODY_BYTES:
        return await asyncio.to_thread(handlers.parse_body, context)
    return handlers.parse_body(context)


def _get_end_user(body: dict[str, Any]) -> str | None:
    metadata = body.get("metadata")
    user = body.get("user") or body.get("safety_identifier")
    user = user or (metadata.get("user_id") if isinstance(metadata, dict) else None)
    if user and not (isinstance(user, str) and len(user) <= wire.MAX_SUBJECT_LENGTH):
        raise RequestError(
            "invalid_request",
            f"user: must be text of {wire.MAX_SUBJECT_LENGTH} characters or fewer.",
        )
    return user or None


def _build_model_card(host: "AnswerHost", name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "type": "model",
        "created": 0,
        "owned_by": "logitgate",
        "root": host.model,
        "parent": host.served_names[0] if name in host.adapters else None,
        "max_model_len": host.context_limit.max_tokens,
    }
