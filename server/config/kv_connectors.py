"""The check that a KV connector keeps the prefix caches of different callers apart."""

from collections.abc import Iterator, Mapping
from typing import Any

from logitgate.server.config.server import Config
from logitgate.server.errors import ConfigError

SALTED_CONNECTORS = frozenset({
    # These look up vLLM's block hashes, which include the cache salt, or pass the salt on.
    "LMCacheMPConnector", "MooncakeStoreConnector", "OffloadingConnector",
    "SimpleCPUOffloadConnector",
    # These move the blocks of one request, and look up no prefix.
    "DecodeBenchConnector", "HiSparseConnector", "MoRIIOConnector", "MooncakeConnector",
    "NixlConnector", "NixlPullConnector", "NixlPushConnector",
})  # fmt: skip


def check_kv_connectors(config: Config) -> None:
    """Raise unless every connector is known to respect the cache salt. For several callers."""
    for name, host in config.hosts.items():
        for connector in _get_connector_names(host.engine.get("kv_transfer_config")):
            if connector not in SALTED_CONNECTORS:
                raise ConfigError(
                    f"hosts.{name}.engine.kv_transfer_config: {connector} is not known to respect "
                    "the cache salt, so one caller could detect another's cached prompts. Serve "
                    "one caller, or use a connector such as LMCacheMPConnector or "
                    "OffloadingConnector."
                )


def _get_connector_names(transfer_config: Any) -> Iterator[str]:
    """`transfer_config` is a TOML table, or vLLM's KVTransferConfig from the command line."""
    if not isinstance(transfer_config, Mapping):
        transfer_config = getattr(transfer_config, "__dict__", {})
    connector = transfer_config.get("kv_connector")
    if module := transfer_config.get("kv_connector_module_path"):
        yield f"{module}.{connector}"
    elif connector == "MultiConnector":
        for child in transfer_config.get("kv_connector_extra_config", {}).get("connectors", []):
            yield from _get_connector_names(child)
    elif connector:
        yield str(connector)
