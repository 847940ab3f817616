"""Routes for operators, and the playground's files."""

import mimetypes
from importlib.metadata import version
from pathlib import Path

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.reload import ReloadResult
from logitgate.gate.protocol.wire import ServerInfo
from logitgate.server.engine.environment import get_vllm_distribution
from logitgate.server.http.depends import (
    AUDITORS,
    ContextDependency,
    ServiceDependency,
    SnapshotDependency,
)
from logitgate.server.metrics import LOAD_METRICS, render_exposition

STATIC_DIRECTORY = Path(__file__).parent.parent / "static"
PAGES = {f"/{path.name}": path for path in STATIC_DIRECTORY.iterdir() if path.is_file()}
PAGES["/"] = PAGES.pop("/playground.html")
# Served from memory, so that a request holds no second file descriptor.
_PAGE_CONTENTS = {route: path.read_bytes() for route, path in PAGES.items()}
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)

router = APIRouter()


@router.head("/alive", include_in_schema=False)
@router.get("/alive")
async def check_liveness() -> dict[str, str]:
    return {"status": "alive"}


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def check_health(service: ServiceDependency) -> dict[str, str]:
    """The same as `/alive`, or as `/ready` if the command line names a model, like vLLM's."""
    if service.config.drop_in:
        await check_readiness(service)
    return await check_liveness()


@router.post("/ping", include_in_schema=False)
@router.get("/ping")
async def answer_ping(service: ServiceDependency) -> Response:
    await check_readiness(service)
    return Response()


@router.get("/version")
async def get_vllm_version() -> dict[str, str]:
    """vLLM's version, from which clients infer its features. `/info` has logitgate's."""
    return {"version": get_vllm_distribution().version}


@router.head("/ready", include_in_schema=False)
@router.get("/ready")
async def check_readiness(service: ServiceDependency) -> dict[str, bool]:
    if cause := service.health_error:
        raise RequestError("not_ready", f"The server is not ready: {cause}.", 5)
    return {"ready": True}


@router.get("/info")
async def get_info(
    service: ServiceDependency, snapshot: SnapshotDependency, context: ContextDependency
) -> ServerInfo:
    service.require_serving()
    hosts = [host.get_info(snapshot.get_policy(host.name)) for host in service.hosts]
    for host in hosts:
        if host.kind == "answer" and not context.caller.is_auditor:
            host.screens = [screen for screen in host.screens if screen.mode == "enforce"]
            host.patterns = [pattern for pattern in host.patterns if pattern.mode == "enforce"]
            host.guards = [guard for guard in host.guards if guard.mode == "enforce"]
    return ServerInfo(
        version=version("logitgate"),
        view="auditor" if context.caller.is_auditor else "caller",
        audience=service.audit_log.audience,
        public_key=service.signer.public_key,
        hosts=hosts,
    )


@router.get("/metrics")
async def get_metrics(
    service: ServiceDependency, snapshot: SnapshotDependency, context: ContextDependency
) -> Response:
    """Counters show what other callers do, so with keys set no caller may read them."""
    trusted = context.caller.role in ("monitor", "auditor") or snapshot.callers.keyless
    if not (trusted or service.config.public_load):
        raise RequestError(
            "monitor_only", '/metrics needs the audit key, or a key with role "monitor".'
        )
    families = await service.peers.collect_metrics() if service.peers else service.metrics.collect()
    shown = (family for family in families if trusted or family.name in LOAD_METRICS)
    return Response(render_exposition(shown), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.post("/reload", dependencies=[AUDITORS])
async def reload_config(service: ServiceDependency) -> ReloadResult:
    """Reload the policies, callers and keys, as on SIGHUP."""
    return await service.reload_config()


async def get_page(request: Request) -> Response:
    route = request.scope["path"]
    headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY}
    media_type, _ = mimetypes.guess_type(PAGES[route].name)
    return Response(_PAGE_CONTENTS[route], headers=headers, media_type=media_type)


for _path in PAGES:
    router.add_api_route(_path, get_page, methods=["GET", "HEAD"], include_in_schema=False)
