"""The text that a server prints once it has started."""

import os

from logitgate.gate.protocol import keys
from logitgate.gate.protocol.wire import is_loopback
from logitgate.server.config import Config
from logitgate.server.process.url_file import get_local_url
from logitgate.server.service import Service


def build_banner(service: Service) -> str:
    from logitgate.server.hosts.banner import ExampleRequest
    from logitgate.server.hosts.kinds import HOST_KINDS

    config, bind = service.config, service.config.bind
    url = get_local_url(config)
    state = f"not ready ({service.health_error})" if service.health_error else "ready"
    lines = [f"logitgate is {state}. The playground is at {url}/"]
    if config.keyless:
        reach = "only this machine can call" if is_loopback(bind) else "anyone can call"
        lines.append(f"It has no API key and listens on {bind}, so {reach}.")
    lines.append(f"The audit key is in {_get_audit_key_location(config)}")
    seen_kinds = set()
    for host in service.hosts:
        model = host.name if host.kind in seen_kinds else None
        example = ExampleRequest(
            url, service.snapshot.callers.keyless, service.audit_log.audience, model
        )
        lines += ["", f"{host.name}: {host.model} in {host.engine.dtype}"]
        lines += HOST_KINDS[host.kind].format_banner(
            host, service.snapshot.get_policy(host.name), example
        )
        seen_kinds.add(host.kind)
    return "\n".join(lines)


def _get_audit_key_location(config: Config) -> str:
    if not config.audit_key:
        return str(config.audit_key_file or config.state_dir / keys.AUDIT_KEY_FILE)
    return "LOGITGATE_AUDIT_KEY" if os.environ.get("LOGITGATE_AUDIT_KEY") else "the config"
