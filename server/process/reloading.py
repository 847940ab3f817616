"""Reloading of the config: on SIGHUP, on `POST /reload`, and when one of its files changes."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from logitgate.gate.errors import LogitgateError
from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.reload import ReloadResult
from logitgate.gate.screen.loading import SCREEN_FILE
from logitgate.server.config import (
    AnswerConfig,
    Config,
    InconsistentConfigError,
    find_changed_keys,
    find_paths,
    find_unsafe_removals,
)
from logitgate.server.errors import ConfigError
from logitgate.server.reader.loading import needs_reader
from logitgate.server.service import Service
from logitgate.server.snapshot import Snapshot, is_reloadable_key

POLL_SECONDS = 1.0
STABLE_POLL_COUNT = 2
"""A half-written file can be valid, so a change must be stable for this many polls."""

type FileSignatures = dict[Path, tuple[int, ...] | None]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _PreparedReload:
    """The snapshot to apply. With `error` or `needs_reader`, the old one without revoked keys."""

    snapshot: Snapshot
    needs_restart: list[str]
    error: Exception | None = None
    needs_reader: bool = False
    """The config cannot be applied until the reader has started."""


class Reloader:
    """Loads the config, and applies later versions of it to a `Service`.

    It polls, because inotify misses swapped symlinks and changes on network file systems.
    """

    def __init__(self, path: Path | None, load: Callable[[], Config]) -> None:
        self._config_paths = [path] if path else []
        self._load = load
        self._loaded_signatures: FileSignatures = {}
        self._loaded = self._load_config()
        """The last config that passed validation, whether or not it was applied."""
        self.config = self._loaded
        """The last config that was applied."""
        self._applied_signatures = self._loaded_signatures
        self._applied_hosts = dict(self.config.hosts)
        """Includes the hosts that the file no longer has, which are served until a restart."""
        self._waiters: list[asyncio.Future[ReloadResult | RequestError]] = []
        self.signalled = asyncio.Event()

    async def request_reload(self) -> ReloadResult:
        """Reload as on SIGHUP. Raise `reload_rejected` if the config is refused."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self.signalled.set()
        outcome: ReloadResult | RequestError = await waiter
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    async def watch_config(self, service: Service) -> None:
        for result in ("applied", "partial", "failed"):
            service.metrics.reloads.labels(result)
        previous, stable_count = self._loaded_signatures, 0
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.signalled.wait(), POLL_SECONDS)
            current = await self._poll_files()
            stable_count = stable_count + 1 if current == previous else 0
            previous = current
            is_due = current != self._loaded_signatures and stable_count >= STABLE_POLL_COUNT
            if is_due or self.signalled.is_set():
                await self.reload_config(service)

    async def reload_config(self, service: Service) -> None:
        signalled, waiters, self._waiters = self.signalled.is_set(), self._waiters, []
        self.signalled.clear()
        prepared = await asyncio.to_thread(self._prepare_reload, service, signalled=signalled)
        while True:
            if not signalled and await self._poll_files() != self._loaded_signatures:
                return  # A file changed while it was read. It is read again once it is stable.
            # Keys are revoked at once, even if the rest must wait for the reader.
            service.apply_snapshot(prepared.snapshot)
            if not prepared.needs_reader:
                break
            prepared = await self._prepare_with_reader(service, prepared, signalled=signalled)
        outcome = (
            _report_rejection(service, prepared.error)
            if prepared.error
            else self._record_success(service, prepared.needs_restart)
        )
        for waiter in waiters:
            if not waiter.cancelled():
                waiter.set_result(outcome)

    async def _prepare_with_reader(
        self, service: Service, interim: _PreparedReload, *, signalled: bool
    ) -> _PreparedReload:
        try:
            await service.reader.start_engine()
        except Exception as error:
            return replace(interim, error=error, needs_reader=False)
        return await asyncio.to_thread(self._prepare_reload, service, signalled=signalled)

    def _load_config(self) -> Config:
        # Signatures are read first, so that a write during the load causes another reload.
        self._loaded_signatures = _read_signatures([*self._loaded_signatures, *self._config_paths])
        config = self._load()
        paths = [*self._config_paths, *_get_referenced_files(config)]
        self._loaded_signatures = {
            path: self._loaded_signatures.get(path, signature)
            for path, signature in _read_signatures(paths).items()
        }
        return config

    async def _poll_files(self) -> FileSignatures:
        return await asyncio.to_thread(_read_signatures, list(self._loaded_signatures))

    def _prepare_reload(self, service: Service, *, signalled: bool) -> _PreparedReload:
        try:
            self._loaded = self._load_config()
            hosts = self._loaded.hosts
            served_hosts = [hosts[name] for name in hosts.keys() & service.snapshot.policies]
            if not service.reader.engine and needs_reader(served_hosts):
                interim_snapshot = service.revoke_missing_keys(self._loaded)
                return _PreparedReload(interim_snapshot, [], needs_reader=True)
            snapshot, needs_restart = service.prepare_reload(self._loaded)
            if not signalled:
                self._check_removals()
        except Exception as error:
            if isinstance(error, InconsistentConfigError):
                self._loaded = error.config
            return _PreparedReload(service.revoke_missing_keys(self._loaded), [], error)
        return _PreparedReload(snapshot, needs_restart)

    def _check_removals(self) -> None:
        hosts = {
            name: host
            for name, host in self._applied_hosts.items()
            if name in self.config.hosts or name in self._loaded.hosts
        }
        previous = self.config.model_copy(update={"hosts": hosts})
        if removals := find_unsafe_removals(previous, self._loaded):
            raise ConfigError(
                f"The config no longer has {', '.join(removals)}. A truncated file looks the "
                "same, so confirm the change with `logitgate policy reload` or SIGHUP."
            )

    def _record_success(self, service: Service, needs_restart: list[str]) -> ReloadResult:
        changed = [*find_changed_keys(self.config, self._loaded), *self._find_changed_files()]
        served_hosts = service.snapshot.policies
        result = ReloadResult(
            changed=[key for key in dict.fromkeys(changed) if is_reloadable_key(key, served_hosts)],
            needs_restart=needs_restart,
            policies={name: policy.sha256 for name, policy in served_hosts.items()},
        )
        self.config, self._applied_signatures = self._loaded, self._loaded_signatures
        self._applied_hosts |= self.config.hosts
        service.audit_log.set_retention(self.config)
        service.metrics.config_up.set(1)
        service.metrics.restart_needed.set(bool(needs_restart))
        service.metrics.reloads.labels("partial" if needs_restart else "applied").inc()
        message, fields = "Reloaded the policies, callers and keys.", {"changed": result.changed}
        if needs_restart:
            fields["needs_restart"] = needs_restart
            log.warning("%s Other changes need a restart.", message, extra=fields)
        else:
            log.info(message, extra=fields)
        return result

    def _find_changed_files(self) -> list[str]:
        """Return the keys whose file has changed since the last applied config."""
        return [
            key
            for path, key in _get_referenced_files(self._loaded).items()
            if path in self._applied_signatures
            and self._applied_signatures[path] != self._loaded_signatures[path]
        ]


def _report_rejection(service: Service, error: Exception) -> RequestError:
    service.metrics.config_up.set(0)
    service.metrics.reloads.labels("failed").inc()
    message = "The config was not reloaded, and the old policy stays in force."
    is_expected = isinstance(error, LogitgateError | OSError)
    log.error(message, extra={"cause": str(error)}, exc_info=None if is_expected else error)
    return RequestError("reload_rejected", f"{message} {error}")


def _get_referenced_files(config: Config) -> dict[Path, str]:
    """Return the files whose change causes a reload, each with its config key."""
    files = {
        path: key
        for key, path in find_paths(config)
        if is_reloadable_key(key, config.hosts) or key in ("signing_key_file", "ledger_file")
    }
    for issuer in config.issuers:
        if issuer.jwks and "://" not in issuer.jwks:
            files[Path(issuer.jwks)] = "issuers"
    for name, host in config.hosts.items():
        if isinstance(host, AnswerConfig):
            files |= {screen.path / SCREEN_FILE: f"hosts.{name}.screens" for screen in host.screens}
    return {path: key for path, key in files.items() if not path.is_dir()}


def _read_signatures(paths: Iterable[Path]) -> FileSignatures:
    signatures: FileSignatures = dict.fromkeys(paths)
    for path in signatures:
        with suppress(OSError):
            stat = path.stat()
            signatures[path] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return signatures
