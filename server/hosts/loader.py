"""Fetches and checks a config's hosts before any engine starts, and groups them by engine."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from logitgate.server.config import Config
from logitgate.server.engine.environment import apply_environment
from logitgate.server.engine.layout import EngineLayout
from logitgate.server.errors import ConfigError
from logitgate.server.reader.loading import load_reader_model

if TYPE_CHECKING:
    from logitgate.server.engine.cores import EngineNames
    from logitgate.server.engine.messages import EngineSpec
    from logitgate.server.hosts.host import Host

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineGroup:
    """The hosts that share one engine."""

    names: "EngineNames"
    spec: "EngineSpec"
    hosts: "list[Host]"


def load_hosts(
    config: Config, *, running: bool = False, with_reader: bool = False
) -> "tuple[list[Host], list[EngineGroup]]":
    """Return the hosts and their groups. If the engines are `running`, skip the memory check.

    `with_reader` says that the reader will start before them, and share their cores and memory.
    """
    layouts = [EngineLayout.from_engine_args(args) for args in config.distinct_engine_args]
    if len(layouts) > 1 and any(layout.is_multi_node for layout in layouts):
        raise ConfigError(
            f"A server with several nodes has one engine, but hosts requires {len(layouts)}. "
            "Serve the other hosts from another server."
        )
    checkpoints = {}
    for name, host_config in config.hosts.items():
        log.info("Opening the model.", extra={"host": name, "model": host_config.model})
        checkpoints[name] = host_config.fetch_checkpoint()
    reader_args = [config.reader.engine] if with_reader else []
    apply_environment(config.runner, [*config.distinct_engine_args, *reader_args])

    from logitgate.server.engine import hardware, settings
    from logitgate.server.engine.cores import EngineNames
    from logitgate.server.hosts.kinds import HOST_KINDS

    hosts = [
        HOST_KINDS[host_config.kind].host_class(name, host_config, checkpoints[name])
        for name, host_config in config.hosts.items()
    ]
    groups: list[EngineGroup] = []
    for host in hosts:
        spec = host.build_engine_spec()
        group = next((group for group in groups if group.spec == spec), None)
        if group is None:
            group = EngineGroup(EngineNames(host.name, host.served_names[0]), spec, [])
            groups.append(group)
        group.hosts.append(host)
    if not running:
        loads = []
        if with_reader:
            engine_args = settings.resolve_reader_args(config.reader.engine)
            loads.append((load_reader_model(config.reader).checkpoint, engine_args))
        for group in groups:
            engine_args = settings.resolve_engine_args(group.spec.context, group.spec.engine_args)
            loads.append((group.hosts[0].checkpoint, engine_args))
        hardware.check_hardware(loads)
    return hosts, groups
