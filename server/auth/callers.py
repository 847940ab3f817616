"""Authentication of a request by its API key or bearer token."""

import copy
import hashlib
import hmac
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import SecretStr

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.wire import is_loopback
from logitgate.server.auth import secrets
from logitgate.server.auth.tokens import TokenVerifier
from logitgate.server.config import CallerConfig, Config
from logitgate.server.errors import ConfigError
from logitgate.server.request_context import ANONYMOUS, Caller

MIN_KEY_LENGTH = 16
AUDITOR = Caller("auditor", "auditor")


class Authenticator:
    """Maps an API key, the audit key or a JWT to its caller."""

    def __init__(self, config: Config, pepper: bytes, previous: Self | None = None) -> None:
        """`pepper` keys the HMAC that names an API key, so that a name cannot confirm a guess."""
        api_keys = [key.get_secret_value() for key in config.api_keys]
        if config.api_keys_file:
            api_keys += secrets.read_keys(config.api_keys_file)
        self._has_configured_audit_key = bool(config.audit_key or config.audit_key_file)
        self.keyless = config.keyless
        if self.keyless and not (is_loopback(config.bind) or config.allow_keyless):
            raise ConfigError(
                f"Refusing to listen on {config.bind} without an API key. Give --api-key, "
                "api_keys_file or LOGITGATE_API_KEYS, or bind to 127.0.0.1. To accept requests "
                "without a key, set LOGITGATE_ALLOW_KEYLESS=true."
            )
        # A lookup by digest leaks no timing information about the keys.
        self._callers_by_digest: dict[bytes, Caller] = {}
        for key in dict.fromkeys(api_keys):
            name = f"key-{hmac.digest(pepper, key.encode(), 'sha256').hex()[:12]}"
            # `vllm serve` accepts a key of any length, and existing clients must keep working.
            self._register_key(key, Caller(name), 1 if config.drop_in else MIN_KEY_LENGTH)
        for name, caller_config in config.callers.items():
            if name in (ANONYMOUS.name, AUDITOR.name):
                raise ConfigError(f"callers.{name}: the audit log keeps that name reserved.")
            caller = Caller(name, caller_config.role, caller_config.claims, limits=caller_config)
            if caller_config.key:
                self._register_key(caller_config.key.get_secret_value(), caller)
            elif caller_config.key_file:
                for key in secrets.read_keys(caller_config.key_file):
                    self._register_key(key, caller)
        audit_key = secrets.load_audit_key(config)
        if _hash_key(audit_key) in self._callers_by_digest:
            raise ConfigError(
                "The audit key is also an API key, so its caller would be an auditor."
            )
        self._register_key(audit_key, AUDITOR)
        self._token_verifier: TokenVerifier = TokenVerifier(
            config.issuers, previous._token_verifier if previous else None
        )
        caller_names = {
            caller.name for caller in self._callers_by_digest.values() if caller.role == "caller"
        }
        self.has_multiple_callers = bool(config.issuers) or len(caller_names) > 1
        """Whether several callers can compete for the engine's capacity."""

    async def identify_caller(self, key: str) -> Caller:
        """Return the caller that `key` identifies, or raise a RequestError."""
        if caller := self._callers_by_digest.get(_hash_key(key)):
            return caller
        if self.keyless:
            return ANONYMOUS
        if self._token_verifier and key.count(".") == 2:
            return await self._token_verifier.identify_caller(key)
        raise RequestError("unauthorized", "Send a valid key as `Authorization: Bearer KEY`.")

    def revoke_missing(self, config: Config) -> Self:
        """Return a copy without the keys and issuers that `config` no longer has.

        This is for a valid `config` whose reload is refused. It adds no caller or issuer, changes
        no claim, role or limit, and never makes the server keyless. The keys of an unreadable
        file stay. A configured audit key replaces the old one, so an auditor can still reload.
        """
        remaining = copy.copy(self)
        remaining._token_verifier = self._token_verifier.revoke_missing(config.issuers)
        remaining._callers_by_digest = {}
        api_key_digests = self._read_digests(config.api_keys, config.api_keys_file)
        digests_by_name = {
            name: self._read_digests([entry.key] if entry.key else [], entry.key_file)
            for name, entry in config.callers.items()
        }
        for digest, caller in self._callers_by_digest.items():
            is_named_caller = isinstance(caller.limits, CallerConfig)
            valid_digests = (
                digests_by_name.get(caller.name, ()) if is_named_caller else api_key_digests
            )
            if caller is not AUDITOR and digest in valid_digests:
                remaining._callers_by_digest[digest] = caller
        for digest in self._select_audit_digests(config):
            remaining._callers_by_digest.setdefault(digest, AUDITOR)
        remaining._has_configured_audit_key |= bool(config.audit_key or config.audit_key_file)
        return remaining

    def _read_digests(self, keys: Sequence[SecretStr], path: Path | None) -> set[bytes]:
        """Hash `keys` and the keys in `path`. An unreadable `path` gives every current digest."""
        try:
            file_keys = secrets.read_keys(path, allow_empty=True) if path else []
        except ConfigError:
            return set(self._callers_by_digest)
        return {_hash_key(key) for key in [*(key.get_secret_value() for key in keys), *file_keys]}

    def _select_audit_digests(self, config: Config) -> list[bytes]:
        """Return the digest of the audit key that stays valid under a refused `config`, if any."""
        current = [
            digest for digest, caller in self._callers_by_digest.items() if caller is AUDITOR
        ]
        if config.audit_key:
            keys = [config.audit_key.get_secret_value()]
        elif config.audit_key_file:
            try:
                keys = secrets.read_keys(config.audit_key_file, allow_empty=True)[:1]
            except ConfigError:
                return current
        else:
            return [] if self._has_configured_audit_key else current
        digests = [_hash_key(key) for key in keys if len(key) >= MIN_KEY_LENGTH and key.isascii()]
        # A caller's key must not become the audit key.
        return [
            digest for digest in digests if self._callers_by_digest.get(digest, AUDITOR) is AUDITOR
        ]

    def _register_key(self, key: str, caller: Caller, min_length: int = MIN_KEY_LENGTH) -> None:
        if len(key) < min_length or not key.isascii():
            raise ConfigError(
                f"API and audit keys must be at least {MIN_KEY_LENGTH} ASCII characters."
            )
        existing = self._callers_by_digest.setdefault(_hash_key(key), caller)
        if existing.name != caller.name:
            raise ConfigError(f"The callers {existing.name} and {caller.name} have the same key.")


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
