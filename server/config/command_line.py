"""Merging of `vllm serve`'s flags into a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import SecretStr

from logitgate.server.config.paths import resolve_model
from logitgate.server.config.server import Config, CorsConfig
from logitgate.server.errors import ConfigError

DEFAULT_HOST_NAME = "answer"
PLACEHOLDER_MODEL = "MODEL"
"""Stands for the unknown command line's model when a config is checked but not served."""


def select_answer_tables(host_tables: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the answer hosts of an unvalidated `hosts` table."""
    return {
        name: table
        for name, table in host_tables.items()
        if isinstance(table, dict) and table.get("kind") == "answer"
    }


@dataclass(frozen=True)
class CommandLine:
    """The arguments of `vllm serve`, translated to config keys."""

    host: Mapping[str, Any]
    server: Mapping[str, Any] = field(default_factory=dict)
    keys: tuple[str, ...] = ()

    def merge_hosts(self, host_tables: Mapping[str, Any]) -> dict[str, Any]:
        """Apply the model and its flags to each answer host that names no other model."""
        hosts = dict(host_tables)
        if not select_answer_tables(hosts):
            hosts = self._add_default_host(hosts)
        for index, name in enumerate(self._find_target_hosts(hosts)):
            table = hosts[name]
            merged = {"chat_template_kwargs": {}, **table, **self.host}
            merged["engine"] = {"generation_config": "auto"} | self._merge_table(table, "engine")
            merged["api"] = self._merge_table(table, "api")
            # A served name reaches one host: the host of that name, or else the first target.
            merged["served_names"] = table.get("served_names", []) + [
                served
                for served in self.host.get("served_names", [])
                if served == name or (index == 0 and served not in hosts)
            ]
            merged["loras"] = table.get("loras", {})
            if index == 0:
                merged["loras"] = self._merge_table(table, "loras")
            hosts[name] = merged
        return hosts

    def apply_server_flags(self, config: Config) -> Config:
        """Return `config` with the server's flags, and with vLLM's defaults if it has a key."""
        api_keys = [*config.api_keys, *map(SecretStr, self.keys)]
        config = config.model_copy(update={**self.server, "api_keys": api_keys})
        if not config.keyless and "bind" not in config.model_fields_set:
            config.bind = "0.0.0.0"
        if not config.keyless and "cors" not in config.model_fields_set:
            config.cors = CorsConfig(origins=["*"])
        config._drop_in = True
        return config

    def _add_default_host(self, hosts: Mapping[str, Any]) -> dict[str, Any]:
        """A table of that name with no `kind` holds settings for it, as from the environment."""
        table = hosts.get(DEFAULT_HOST_NAME, {})
        if not isinstance(table, dict) or "kind" in table:
            raise ConfigError(
                f"The command line's model needs an answer host, but hosts.{DEFAULT_HOST_NAME} "
                'is not one. Add a host with kind = "answer" and no model.'
            )
        others = {name: host for name, host in hosts.items() if name != DEFAULT_HOST_NAME}
        return {DEFAULT_HOST_NAME: {"kind": "answer", **table}, **others}

    def _find_target_hosts(self, hosts: Mapping[str, Any]) -> list[str]:
        model = self.host["model"]
        models = {
            name: resolve_model(str(table["model"])) if "model" in table else model
            for name, table in select_answer_tables(hosts).items()
        }
        if targets := [name for name in models if models[name] == model]:
            return targets
        if model == PLACEHOLDER_MODEL:
            return list(models)
        # Two names can refer to the same weights, so an added host could bypass the policy.
        configured = " and ".join(f"hosts.{name}.model is '{models[name]}'" for name in models)
        raise ConfigError(
            f"The command line's model is '{model}', but {configured}, so no policy would apply "
            "to it. Remove `model` from the host that should serve it, or add a host with "
            'kind = "answer" and no model.'
        )

    def _merge_table(self, host_table: Mapping[str, Any], key: str) -> dict[str, Any]:
        return {**host_table.get(key, {}), **self.host.get(key, {})}
