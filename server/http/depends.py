"""The routes' dependencies. Each is async, because FastAPI runs a sync one on a thread."""

from typing import Annotated

from fastapi import Depends, Request

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.keys import KEY_LOCATION_HINT
from logitgate.server.auth.grants import PermissionInputs
from logitgate.server.request_context import RequestContext
from logitgate.server.service import Service
from logitgate.server.snapshot import Snapshot

PERMISSION_HEADERS = {
    "parameters": [
        {"name": name, "in": "header", "schema": {"type": "string"}}
        for name in ("X-Condition", "X-Grant")
    ]
}


async def _get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _get_context(request: Request) -> RequestContext:
    context: RequestContext = request.scope["context"]
    return context


async def _get_snapshot(request: Request) -> Snapshot:
    snapshot: Snapshot = request.scope["snapshot"]
    return snapshot


ServiceDependency = Annotated[Service, Depends(_get_service)]
ContextDependency = Annotated[RequestContext, Depends(_get_context)]
SnapshotDependency = Annotated[Snapshot, Depends(_get_snapshot)]


def get_request_state(
    request: Request,
) -> tuple[Service, Snapshot, RequestContext, PermissionInputs]:
    """Return a model route's inputs without `Depends`, which costs tens of microseconds each."""
    scope, get_header = request.scope, request.headers.getlist
    permission_inputs = PermissionInputs(get_header("x-condition"), grants=get_header("x-grant"))
    return request.app.state.service, scope["snapshot"], scope["context"], permission_inputs


def require_auditor(context: RequestContext, feature: str) -> None:
    if not context.caller.is_auditor:
        message = (
            f"{feature} needs the audit key as `Authorization: Bearer KEY`. {KEY_LOCATION_HINT}"
        )
        raise RequestError("auditor_only", message)


async def _require_auditor_role(context: ContextDependency) -> None:
    require_auditor(context, "This route")


AUDITORS = Depends(_require_auditor_role)
