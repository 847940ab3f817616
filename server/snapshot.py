"""The state that a reload replaces atomically."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from logitgate.gate.errors import LogitgateError
from logitgate.gate.protocol import keys
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.auth.callers import Authenticator
from logitgate.server.auth.grants import GrantVerifier
from logitgate.server.config import Config, check_kv_connectors
from logitgate.server.policy.budget import offload_if_expensive
from logitgate.server.policy.check import compile_approver_rules
from logitgate.server.policy.policy import POLICY_KEYS, Policy
from logitgate.server.policy.rules import Rule
from logitgate.server.request_context import Caller, RequestContext

AUTH_KEYS = frozenset({
    "callers", "issuers", "api_keys", "api_keys_file", "audit_key", "audit_key_file", "grant_keys",
})  # fmt: skip
"""The top-level config keys that a reload applies."""


@dataclass(frozen=True)
class Snapshot:
    """The callers, keys and policies that a request uses from its arrival to its end."""

    callers: Authenticator
    grant_keys: tuple[Ed25519PublicKey, ...]
    policies: Mapping[str, Policy] = field(default_factory=dict)
    """By host name. It is empty while the models load."""
    approver_rules: Mapping[str, Rule] = field(default_factory=dict)
    """By `iss`, the rule that gives a token the role `approver`."""

    @classmethod
    def from_config(cls, config: Config, pepper: bytes, previous: Self | None = None) -> Self:
        callers = Authenticator(config, pepper, previous.callers if previous else None)
        if callers.has_multiple_callers:
            check_kv_connectors(config)
        grant_keys = tuple(map(keys.load_public, config.grant_keys))
        return cls(callers, grant_keys, approver_rules=compile_approver_rules(config))

    @cached_property
    def grants(self) -> GrantVerifier:
        return GrantVerifier(self.grant_keys)

    def revoke_missing(self, config: Config) -> Self:
        """Return a copy without the callers, issuers and keys that `config` no longer has."""
        listed_keys = []
        for path in config.grant_keys:
            with suppress(LogitgateError):
                listed_keys.append(keys.load_public(path))
        grant_keys = tuple(key for key in self.grant_keys if key in listed_keys)
        approving_issuers = {issuer.issuer for issuer in config.issuers if issuer.approver}
        rules = {iss: rule for iss, rule in self.approver_rules.items() if iss in approving_issuers}
        callers = self.callers.revoke_missing(config)
        return replace(self, callers=callers, grant_keys=grant_keys, approver_rules=rules)

    async def is_approver(self, caller: Caller) -> bool:
        """Return whether `caller` may read and decide approvals."""
        if rule := self.approver_rules.get(caller.issuer or ""):
            variables = {"claims": dict(caller.claims)}
            return await offload_if_expensive(partial(rule.evaluate, variables)) is None
        return caller.role in ("approver", "auditor")

    def get_policy(self, host: str) -> Policy:
        if host not in self.policies:
            raise RequestError("not_ready", "The server was not ready when the request arrived.", 1)
        return self.policies[host]

    def bind_policy(self, context: RequestContext, host: str) -> Policy:
        """Return the policy of `host`, and set `host` and `policy_sha256` on `context`."""
        policy = self.get_policy(host)
        context.host, context.policy_sha256 = host, policy.sha256
        return policy


def is_reloadable_key(key: str, host_names: Collection[str]) -> bool:
    """Return whether a reload applies the dotted `key` to a server with these hosts."""
    policy_keys = [f"hosts.{host}.{name}" for host in host_names for name in POLICY_KEYS]
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in (*AUTH_KEYS, *policy_keys))


def find_restart_keys(running: Config, loaded: Config) -> list[str]:
    """Return the keys that differ between the configs and that only a restart applies."""
    changed = [
        key
        for key in Config.model_fields
        if key not in {*AUTH_KEYS, "hosts"} and getattr(running, key) != getattr(loaded, key)
    ]
    for name in {**running.hosts, **loaded.hosts}:
        old, new = running.hosts.get(name), loaded.hosts.get(name)
        if not (old and new and old.kind == new.kind):
            changed.append(f"hosts.{name}")
            continue
        changed += [
            f"hosts.{name}.{key}"
            for key in type(old).model_fields
            if key not in POLICY_KEYS and getattr(old, key) != getattr(new, key)
        ]
    # A request that names no model goes to the first host.
    if running.hosts.keys() == loaded.hosts.keys() and list(running.hosts) != list(loaded.hosts):
        changed.append("the order of the hosts")
    return changed
