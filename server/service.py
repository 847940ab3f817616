"""The hosts, engines, audit log and metrics of one HTTP process."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from logitgate.gate.protocol import keys
from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.reload import ReloadResult
from logitgate.gate.protocol.wire import HostKindName
from logitgate.server.api.tool_syntaxes import check_tool_parser
from logitgate.server.audit.log import AuditLog, get_log_location
from logitgate.server.audit.signer import ReceiptSigner
from logitgate.server.auth import secrets
from logitgate.server.auth.grants import GrantError, PermissionInputs
from logitgate.server.auth.limits import RateLimiter
from logitgate.server.calls.approvals import ApprovalService
from logitgate.server.calls.commit import CallServices
from logitgate.server.calls.webhook import WebhookSender
from logitgate.server.config import READER_NAME, Config
from logitgate.server.engine.environment import is_gpu_build
from logitgate.server.engine.layout import FrontendInfo
from logitgate.server.errors import ConfigError
from logitgate.server.hosts.loader import EngineGroup, load_hosts
from logitgate.server.hosts.pending import PendingReceipt
from logitgate.server.hosts.rendered import RequestOptions
from logitgate.server.metrics import Metrics
from logitgate.server.peers import PeerFrontends
from logitgate.server.policy.check import build_offline_policies
from logitgate.server.policy.policy import POLICY_KEYS, Policy
from logitgate.server.reader.loading import needs_reader
from logitgate.server.reader.reader import Reader
from logitgate.server.request_context import RequestContext
from logitgate.server.snapshot import Snapshot, find_restart_keys

if TYPE_CHECKING:
    from logitgate.server.api.handlers import Handlers
    from logitgate.server.engine.base import EngineConnection
    from logitgate.server.engine.engine import VllmEngine
    from logitgate.server.hosts.answer import AnswerHost
    from logitgate.server.hosts.host import Host
    from logitgate.server.hosts.revise import ReviseHost

MIN_BODY_LIMIT_BYTES = 2**20
BODY_BYTES_PER_TOKEN = 16
log = logging.getLogger(__name__)


class Service:
    """The state that all requests of one HTTP process share.

    The constructor imports no torch, so it reports errors in keys and files immediately.
    """

    reload_process: Callable[[], Awaitable[ReloadResult]]
    """Reloads the config in this process. `start` sets it."""

    def __init__(
        self,
        config: Config,
        frontend: FrontendInfo | None = None,
        peers: PeerFrontends | None = None,
    ) -> None:
        self.config, self.frontend, self.peers = config, frontend or FrontendInfo(), peers
        for name, host_config in config.hosts.items():
            check_tool_parser(name, host_config)
        build_offline_policies(config)
        try:
            config.state_dir.mkdir(0o700, parents=True, exist_ok=True)
            self._signing_key = secrets.load_signing_key(config)
            self.snapshot = Snapshot.from_config(config, self._signing_key.private_bytes_raw())
        except OSError as error:
            raise ConfigError(
                f"Cannot keep keys in the state_dir {config.state_dir}: {error}"
            ) from error
        self._ledger_location = get_log_location(config)
        self.metrics, self.limits = Metrics(), RateLimiter(self.frontend.count)
        self.audit_log = AuditLog(config, self._signing_key, self.frontend.index)
        self.signer = ReceiptSigner(self._signing_key, self.audit_log)
        webhooks = WebhookSender(self._signing_key, self.metrics)
        self.approvals = ApprovalService(self.audit_log, webhooks, self.metrics)
        self.hosts: list[Host] = []
        self.engines: dict[str, VllmEngine] = {}
        """By the name of the first host that each serves."""
        self.reader = Reader(config, self.frontend, self.metrics)
        self.handlers: dict[str, Handlers] = {}
        self.active_requests: set[RequestContext] = set()
        self.serving = False
        self.not_ready_reason: str | None = "the models are loading"
        self.metrics.ready.set_function(lambda: self.health_error is None)
        self.metrics.log_up.set_function(lambda: self.audit_log.health_error is None)

    @property
    def all_engines(self) -> "dict[str, EngineConnection]":
        """`engines`, and the reader's once it runs."""
        reader_engines = {READER_NAME: self.reader.engine} if self.reader.engine else {}
        return {**self.engines, **reader_engines}

    @property
    def health_error(self) -> str | None:
        """The reason that `/ready` is false, or None."""
        errors = {f"the engine of {name}": e.health_error for name, e in self.all_engines.items()}
        errors["the audit log"] = self.audit_log.health_error
        causes = (f"{component} {error}" for component, error in errors.items() if error)
        return self.not_ready_reason or next(causes, None)

    async def start(self, reload_process: Callable[[], Awaitable[ReloadResult]]) -> None:
        """Load the hosts, start their engines and run the self-tests."""
        self.reload_process = reload_process
        running = bool(self.frontend.sockets)
        with_reader = needs_reader(self.config.hosts.values())
        hosts, engines = await asyncio.to_thread(
            load_hosts, self.config, running=running, with_reader=with_reader
        )
        policies = await asyncio.to_thread(_build_policies, hosts, self.reader, self.config)
        # On a GPU one at a time, because vLLM sizes its cache from the memory that it finds free.
        startup_semaphore = asyncio.Semaphore(1 if is_gpu_build() else 2)
        # The reader is first, because a host's engine may take all the memory that is left.
        starts = [self._start_reader(startup_semaphore)] if with_reader else []
        starts += [self._start_engine(engine_group, startup_semaphore) for engine_group in engines]
        await asyncio.gather(*starts)
        self.hosts = hosts
        self.apply_snapshot(replace(self.snapshot, policies=policies))
        failures = [
            cause for engine_group in engines for cause in await self._run_self_tests(engine_group)
        ]
        if self.peers:
            await self.peers.join_peers(self.metrics, reload_process)
        self.serving = True
        self.not_ready_reason = "; ".join(dict.fromkeys(failures)) or None

    async def reload_config(self) -> ReloadResult:
        """Reload the config in every HTTP process, as on SIGHUP."""
        self.require_serving()
        return await (self.peers.reload_config() if self.peers else self.reload_process())

    def prepare_reload(self, config: Config) -> tuple[Snapshot, list[str]]:
        """Return the snapshot of `config`, and the keys that need a restart. It reads files."""
        pepper = self._signing_key.private_bytes_raw()
        if config.keyless and not self.snapshot.callers.keyless:
            raise ConfigError(
                "api_keys, api_keys_file, callers and issuers are empty, which would disable "
                "authentication. The removed keys are revoked."
            )
        snapshot = Snapshot.from_config(self._keep_startup_settings(config), pepper, self.snapshot)
        self.audit_log.check_audience(bool(config.grant_keys))
        policies = {**self.snapshot.policies, **_build_policies(self.hosts, self.reader, config)}
        restart_keys = find_restart_keys(self.config, config)
        key_file = self.config.signing_key_file
        if key_file and not self._is_current_signing_key(key_file):
            restart_keys.append("signing_key_file")
        if get_log_location(config) != self._ledger_location:
            restart_keys.append("ledger")
        return replace(snapshot, policies=policies), list(dict.fromkeys(restart_keys))

    def revoke_missing_keys(self, config: Config) -> Snapshot:
        """Return the current snapshot without the keys that `config` lacks. It reads files."""
        return self.snapshot.revoke_missing(self._keep_startup_settings(config))

    def apply_snapshot(self, snapshot: Snapshot) -> None:
        self.metrics.policy_info.clear()
        for name, policy in snapshot.policies.items():
            self.metrics.policy_info.labels(name, policy.sha256).set(1)
            if self.config.hosts[name].kind == "answer":
                self.metrics.initialize_call_series(name, policy.limited_tools)
            previous = self.snapshot.policies.get(name)
            if previous is None or previous.sha256 != policy.sha256:
                fields = {"host": name, "policy_sha256": policy.sha256, "policy": policy.terms}
                log.info("A policy is in force.", extra=fields)
        self.snapshot = snapshot

    def find_dead_engines(self) -> list[str]:
        """Return the keys of `all_engines` whose processes have died."""
        return [
            name
            for name, engine in self.all_engines.items()
            if engine.dead or (self.peers and self.peers.has_engine_exited(name))
        ]

    async def close(self) -> None:
        await self.approvals.close()
        await asyncio.gather(*(engine.close() for engine in self.all_engines.values()))
        await asyncio.to_thread(self.audit_log.close)

    @property
    def max_body_bytes(self) -> int:
        """A body limit that fits a prompt of the longest context."""
        context_length = max((host.context_limit.max_tokens for host in self.hosts), default=0)
        return max(MIN_BODY_LIMIT_BYTES, BODY_BYTES_PER_TOKEN * context_length)

    def require_serving(self) -> None:
        if not self.serving:
            raise RequestError("not_ready", f"The server is not ready: {self.not_ready_reason}.", 5)

    def get_answer_host(self, model: str | None) -> "AnswerHost":
        return cast("AnswerHost", self._find_host("answer", model))

    def get_revise_host(self, model: str | None) -> "ReviseHost":
        return cast("ReviseHost", self._find_host("revise", model))

    async def resolve_request_options(
        self,
        context: RequestContext,
        snapshot: Snapshot,
        host: "AnswerHost",
        model: str | None,
        permission_inputs: PermissionInputs,
    ) -> RequestOptions:
        """Resolve the policy, permission and adapter of a request, and log a refused grant."""
        policy = snapshot.bind_policy(context, host.name)
        try:
            permission = snapshot.grants.resolve_permission(
                context, policy.condition, permission_inputs, self.audit_log.audience
            )
        except GrantError as error:
            await PendingReceipt(context, self.signer, self.metrics).log_grant_refusal(error)
            raise
        context.set_subject(permission.grant)
        name = host.get_served_name(model)
        return RequestOptions(policy, permission, name, host.adapters.get(name))

    async def _start_reader(self, startup_semaphore: asyncio.Semaphore) -> None:
        async with startup_semaphore:
            await self.reader.start_engine()

    async def _start_engine(
        self, engine_group: EngineGroup, startup_semaphore: asyncio.Semaphore
    ) -> None:
        from logitgate.server.engine.engine import VllmEngine
        from logitgate.server.hosts.host import HostServices

        name, timeout = engine_group.names.host, self.config.stall_timeout
        async with startup_semaphore:
            log.info(
                "Starting the engine.", extra={"host": name, "model": engine_group.hosts[0].model}
            )
            engine = await VllmEngine.start(
                engine_group.names,
                engine_group.spec,
                self.frontend,
                self._has_multiple_callers,
                timeout,
            )
        log.info("The engine is up.", extra={"engine": {"host": name} | engine.resolved_settings})
        self.engines[name] = engine
        self.metrics.engines.append(engine.registry)
        calls = CallServices(self.audit_log, self.approvals)
        services = HostServices(self.signer, self.metrics, self._has_multiple_callers, calls)
        for host in engine_group.hosts:
            await host.attach_engine(engine, services)
            if handlers := await asyncio.to_thread(_create_handlers, host, engine):
                self.handlers[host.name] = handlers

    async def _run_self_tests(self, engine_group: EngineGroup) -> list[str]:
        """Run the self-tests on each rank, which also warms it up, and return the failures."""
        engine, failures = self.engines[engine_group.names.host], []
        for _ in engine.iterate_ranks():
            causes = {host.name: await host.run_self_test() for host in engine_group.hosts}
            failures += [
                f"the self-test of {name} failed: {cause}"
                for name, cause in causes.items()
                if cause
            ]
            if handlers := self.handlers.get(engine_group.names.host):
                await handlers.warm_up(engine)
        return failures

    def _keep_startup_settings(self, config: Config) -> Config:
        """Callers are checked against the settings that the server really runs with."""
        names = ("bind", "state_dir", "allow_keyless", "hosts")
        return config.model_copy(update={name: getattr(self.config, name) for name in names})

    def _is_current_signing_key(self, path: Path) -> bool:
        return keys.load_private(path).public_key() == self._signing_key.public_key()

    def _has_multiple_callers(self) -> bool:
        return self.snapshot.callers.has_multiple_callers

    def _find_host(self, kind: HostKindName, model: str | None) -> "Host":
        """The host named `model`, else the first that serves that model, else the first."""
        self.require_serving()
        candidates = [host for host in self.hosts if host.kind == kind]
        named = [host for host in candidates if host.serves_model(model)]
        matches = named or [host for host in candidates if model in (None, host.model)]
        if matches:
            return matches[0]
        names = ", ".join(host.served_names[0] for host in candidates)
        choices = f"Set `model` to one of: {names}." if names else "Add one to its config."
        raise RequestError("unknown_model", f"This server has no such {kind} host. {choices}")


def _build_policies(hosts: "list[Host]", reader: Reader, config: Config) -> dict[str, Policy]:
    """Build the policy of each of `hosts` that `config` still has."""
    hosts_by_name, policies = {host.name: host for host in hosts}, {}
    for host in hosts:
        if (host_config := config.hosts.get(host.name)) and host_config.kind == host.kind:
            policy_settings = {key: value for key, value in host_config if key in POLICY_KEYS}
            settings = host.settings.model_copy(update=policy_settings)
            check_tool_parser(host.name, settings)
            policies[host.name] = Policy.from_config(
                host.name, settings, host.get_judge_resources(hosts_by_name, reader)
            )
    return policies


def _create_handlers(host: "Host", engine: "VllmEngine") -> "Handlers | None":
    from logitgate.server.api.handlers import Handlers
    from logitgate.server.hosts.answer import AnswerHost

    if not isinstance(host, AnswerHost):
        return None
    return Handlers(host, engine.llm)
