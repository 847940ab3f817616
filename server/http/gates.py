"""`/generate`, `/revise`, `/states` and `/token-states`."""

import asyncio
import base64
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.wire import (
    MAX_STATES,
    GenerateRequest,
    GenerateResponse,
    ReviseRequest,
    ReviseResponse,
    StatesRequest,
    StatesResponse,
    TokenStatesRequest,
    TokenStatesResponse,
)
from logitgate.server.api.prepared import prepare_generate
from logitgate.server.http.depends import (
    AUDITORS,
    PERMISSION_HEADERS,
    ContextDependency,
    ServiceDependency,
    get_request_state,
    require_auditor,
)
from logitgate.server.http.pipeline import PipelineResponse
from logitgate.server.reader.token_states import read_token_states

router = APIRouter()


@router.post("/generate", response_model=GenerateResponse, openapi_extra=PERMISSION_HEADERS)
async def generate(body: GenerateRequest, http: Request) -> Response:
    service, snapshot, context, permission_inputs = get_request_state(http)
    if body.intervention:
        require_auditor(context, "`intervention`")
    host = service.get_answer_host(body.model)
    permission_inputs = replace(permission_inputs, body_condition=body.condition)
    options = await service.resolve_request_options(
        context, snapshot, host, body.model, permission_inputs
    )
    options = replace(options, stream=body.stream, intervention=body.intervention)
    prepare = partial(prepare_generate, host, body)
    return PipelineResponse(host.open_request(context, options), prepare)


@router.post("/revise", response_model=ReviseResponse)
async def revise(body: ReviseRequest, http: Request) -> Response:
    service, snapshot, context, permission_inputs = get_request_state(http)
    if body.intervention or body.include_state:
        require_auditor(context, "`intervention`" if body.intervention else "`include_state`")
    if permission_inputs.header_conditions or permission_inputs.grants:
        message = "/revise takes no condition or grant. Leave the header out."
        raise RequestError("invalid_condition", message)
    host = service.get_revise_host(body.model)
    response = await host.revise_draft(context, snapshot.bind_policy(context, host.name), body)
    return Response(response.model_dump_json(), media_type="application/json")


@router.post("/states", dependencies=[AUDITORS])
async def read_states(
    body: StatesRequest, service: ServiceDependency, context: ContextDependency
) -> StatesResponse:
    """Return the host's final hidden state for each text. No token is returned."""
    host = service.get_answer_host(body.model)
    host.context_limit.check_text_length(max(map(len, body.texts)))
    hidden_states = await host.state_reader.read_states(
        body.frame, body.texts, context.caller.identity, "states", MAX_STATES
    )
    return StatesResponse(
        binding=await asyncio.to_thread(host.state_reader.get_binding, body.frame),
        states=[base64.b64encode(state.tobytes()).decode() for state in hidden_states],
    )


@router.post("/token-states", dependencies=[AUDITORS], response_model=TokenStatesResponse)
async def get_token_states(
    body: TokenStatesRequest, service: ServiceDependency, context: ContextDependency
) -> Response:
    """Return the reader's state for every token of each text. The first call starts the reader."""
    service.require_serving()
    response = await read_token_states(
        service.reader, body.texts, context.caller.identity, service.config.request_timeout
    )
    content = await asyncio.to_thread(response.model_dump_json)
    return Response(content, media_type="application/json")
