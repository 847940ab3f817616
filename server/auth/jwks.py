"""The cache of one issuer's public keys, from its JSON Web Key Set (JWKS)."""

import asyncio
import copy
import json
import logging
import math
import os
import time
from pathlib import Path
from typing import Any, Self

import jwt

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.auth.jwks_download import (
    JwksError,
    create_tls_context,
    download_jwks,
    read_bearer_token,
)
from logitgate.server.config import IssuerConfig
from logitgate.server.errors import ConfigError

RSA_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
FETCH_TIMEOUT_SECONDS = 3.0
RETRY_SECONDS = 5.0
# Keys are refreshed in the background after STALE_SECONDS, and expire after MAX_KEY_AGE_SECONDS.
STALE_SECONDS = 300.0
MAX_KEY_AGE_SECONDS = 900.0

log = logging.getLogger(__name__)


class JwksCache:
    """Holds one issuer's signing keys, and refreshes them from a URL or a file."""

    def __init__(self, config: IssuerConfig) -> None:
        """Raise ConfigError if a file that `config` names is unusable. No request is sent."""
        self.config = config
        self._path = Path(config.jwks) if config.jwks and "://" not in config.jwks else None
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = -math.inf
        self._attempted_at = -math.inf
        self._fetch_task: asyncio.Task[bool] | None = None
        try:
            if self._path:
                self._load_keys(_read_jwks_file(self._path))
            else:
                create_tls_context(config.ca_file)
                read_bearer_token(config.bearer_token_file)
        except JwksError as error:
            raise ConfigError(f"Issuer {config.issuer}: {error}") from error

    def inherit_keys(self, previous: Self) -> None:
        """Take the keys that `previous` downloaded, if its `jwks` and `ca_file` are the same."""
        old, new = previous.config, self.config
        if not self._path and (old.jwks, old.ca_file) == (new.jwks, new.ca_file):
            self._keys = previous._keys
            self._fetched_at = previous._fetched_at

    def reread_file(self, jwks: str | None) -> Self | None:
        """Return a cache that reads its JWKS file anew, or None if `jwks` no longer names it."""
        if not self._path:
            return self
        if jwks != self.config.jwks:
            return None
        if not os.access(self._path, os.R_OK):
            return self
        expired = copy.copy(self)
        expired._fetched_at = expired._attempted_at = -math.inf
        return expired

    async def get_candidate_keys(self, kid: object, algorithm: str) -> list[jwt.PyJWK]:
        """Return the keys for `kid` and `algorithm`. Only a cache miss awaits the shared fetch."""
        now = time.monotonic()
        cached_keys = self._find_keys(kid, algorithm)
        needs_refresh = not cached_keys or now - self._fetched_at > STALE_SECONDS
        if needs_refresh and now - self._attempted_at > RETRY_SECONDS:
            self._attempted_at = now
            self._fetch_task = asyncio.create_task(self._refresh_keys())
        if cached_keys:
            return cached_keys
        if self._fetch_task and not await asyncio.shield(self._fetch_task):
            message = (
                "The issuer's keys cannot be fetched, so the token cannot be verified. "
                "The server's log has the cause."
            )
            raise RequestError("issuer_unavailable", message, RETRY_SECONDS)
        return self._find_keys(kid, algorithm)

    def _find_keys(self, kid: object, algorithm: str) -> list[jwt.PyJWK]:
        if time.monotonic() - self._fetched_at > MAX_KEY_AGE_SECONDS:
            return []
        return [
            key
            for key in self._keys
            if kid in (None, key.key_id) and key.algorithm_name == algorithm
        ]

    async def _refresh_keys(self) -> bool:
        """Replace the keys and return True, or log the cause and return False."""
        try:
            async with asyncio.timeout(FETCH_TIMEOUT_SECONDS):
                self._load_keys(await self._read_document())
        except TimeoutError:
            cause = f"no complete response within {FETCH_TIMEOUT_SECONDS:g} seconds"
        except (JwksError, OSError, ValueError) as error:
            cause = str(error)
        else:
            return True
        log.error(
            "Cannot fetch an issuer's keys. Tokens with no cached key get issuer_unavailable.",
            extra={"issuer": self.config.issuer, "cause": cause},
        )
        return False

    async def _read_document(self) -> bytes:
        if self._path:
            return await asyncio.to_thread(_read_jwks_file, self._path)
        return await download_jwks(self.config)

    def _load_keys(self, document: bytes) -> None:
        try:
            entries = json.loads(document).get("keys")
            expanded = [variant for entry in entries for variant in _expand_algorithms(entry)]
            keys = jwt.PyJWKSet(expanded).keys
        except (ValueError, TypeError, AttributeError, RecursionError, jwt.PyJWTError) as error:
            source = self._path or "from the issuer"
            raise JwksError(f"Cannot read the JWKS {source}: no usable key ({error})") from error
        self._keys = [key for key in keys if key.public_key_use in (None, "sig")]
        self._fetched_at = time.monotonic()


def _read_jwks_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise JwksError(f"Cannot read the JWKS {path}: {error.strerror}") from error


def _expand_algorithms(key: dict[str, Any]) -> list[dict[str, Any]]:
    """Return one copy for each RSA algorithm if `key` is an RSA key without `alg`."""
    if key.get("kty") == "RSA" and "alg" not in key:
        return [key | {"alg": algorithm} for algorithm in RSA_ALGORITHMS]
    return [key]
