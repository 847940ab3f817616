"""The base of both kinds of host: it bounds the queue, and logs every outcome of a request."""

import hashlib
import multiprocessing
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.hashing import hash_canonical
from logitgate.gate.protocol.wire import AnswerInfo, HostKindName, ReviseInfo
from logitgate.server.audit.signer import ReceiptSigner
from logitgate.server.calls.commit import CallServices
from logitgate.server.config import HostConfig
from logitgate.server.engine.context import ContextLimit
from logitgate.server.engine.messages import Engine, EngineOutput, EngineRequest, EngineSpec
from logitgate.server.engine.queue import FairCapacity
from logitgate.server.engine.tokenizer_modes import load_chat_tokenizer
from logitgate.server.hosts.pending import PendingReceipt
from logitgate.server.metrics import Metrics
from logitgate.server.policy.judges.judge import JudgeResources
from logitgate.server.policy.policy import Policy
from logitgate.server.reader.reader import Reader
from logitgate.server.request_context import RequestContext, RequestSlot

MIN_QUEUE_SIZE = 512
MAX_COMMIT_DELAY = 0.1
# Random, and the same in each HTTP process of a server, so that they share what is cached.
_SECRET = hashlib.sha256(b"salt" + multiprocessing.current_process().authkey).digest()


@dataclass(frozen=True)
class HostServices:
    """The parts of the server that every host uses."""

    signer: ReceiptSigner
    metrics: Metrics
    has_several_callers: Callable[[], bool]
    """Capacity is divided between callers only if this returns True."""
    calls: CallServices


def derive_cache_salt(context: RequestContext, *more: object) -> str:
    """Requests share cached prefixes only if this is the same, so nobody can probe another's."""
    identity = repr((context.caller.identity, *more)).encode()
    return hashlib.blake2s(identity, key=_SECRET).hexdigest()


class Host(ABC):
    """A model with its gate, under one name in the config."""

    kind: ClassVar[HostKindName]
    gate_sha256: str
    engine: Engine
    services: HostServices
    context_limit: ContextLimit

    def __init__(self, name: str, config: HostConfig, checkpoint: Checkpoint) -> None:
        self.name, self.checkpoint, self.settings = name, checkpoint, config
        self.served_names = [name]
        """Those that `/v1/models` lists. Replies have the first."""
        self.chat = load_chat_tokenizer(checkpoint, config)
        # A local path is not shown to callers.
        self.model = checkpoint.name if checkpoint.commit else checkpoint.directory.name
        self.revision = checkpoint.revision
        self._last_first_token_seconds = 0.0
        """Seconds from a request's arrival to its first token."""

    @abstractmethod
    def build_engine_spec(self) -> EngineSpec:
        """Describe the engine that this host needs. This may take minutes."""

    @abstractmethod
    async def run_self_test(self) -> str | None:
        """Send real requests through the engine, and return the cause of any failure."""

    @abstractmethod
    def get_info(self, policy: Policy) -> AnswerInfo | ReviseInfo: ...

    def get_judge_resources(self, hosts: Mapping[str, "Host"], reader: Reader) -> JudgeResources:
        """Return what its judges need. `hosts` are all the server's."""
        return JudgeResources()

    async def attach_engine(self, engine: Engine, services: HostServices) -> None:
        self.engine, self.services, metrics, name = engine, services, services.metrics, self.name
        self.context_limit = ContextLimit(engine.context, self.chat.max_token_length)
        capacity = self.settings.max_requests or max(MIN_QUEUE_SIZE, 2 * engine.max_sequences)
        self._slots = FairCapacity(capacity, self.services.has_several_callers)
        metrics.violations.labels(name)
        metrics.queued.labels(name)
        metrics.capacity.labels(name).set(capacity)
        metrics.in_flight.labels(name).set_function(lambda: self._slots.total)
        metrics.engine_up.labels(name).set_function(lambda: engine.health_error is None)
        labels = self.kind, self.model, self.revision, self.gate_sha256
        metrics.host_info.labels(name, *labels).set(1)

    def serves_model(self, model: str | None) -> bool:
        return model == self.name or model in self.served_names

    @property
    def max_commit_delay(self) -> float:
        """How long a stream's decision may wait for a group commit without delaying its tokens."""
        return (
            min(self._last_first_token_seconds / 2, MAX_COMMIT_DELAY)
            if self._slots.total > 1
            else 0.0
        )

    def run_request(self, request: EngineRequest) -> AsyncGenerator[EngineOutput]:
        return self.engine.run_request(request)

    def build_receipt_fields(
        self, context: RequestContext, prompts: list[list[int]]
    ) -> dict[str, Any]:
        """Return the receipt fields that are known before the model runs."""
        return (
            context.build_receipt_fields()
            | self._get_identity_fields()
            | {
                "prompt_sha256": hash_canonical(prompts[0] if len(prompts) == 1 else prompts),
                "prompt_tokens": sum(map(len, prompts)),
            }
        )

    @asynccontextmanager
    async def open_receipt(self, context: RequestContext) -> AsyncIterator[PendingReceipt[Any]]:
        """Take a slot in the queue. Any decision inside the context gets a logged receipt."""
        caller_id, context.host = context.caller.identity, self.name
        slots = self._slots
        slot = RequestSlot(
            partial(slots.has_capacity, caller_id), partial(slots.add_usage, caller_id)
        )
        if not slot.try_acquire():
            raise RequestError("overloaded", f"The queue of {self.name} is full. Retry shortly.", 1)
        context.slots.append(slot)
        pending: PendingReceipt[Any] = PendingReceipt(
            context, self.services.signer, self.services.metrics
        )
        try:
            yield pending
        except RequestError as error:
            if pending.grant_spent and error.code in ("invalid_request", "context_exceeded"):
                # A 4xx says that the grant can be used again.
                message = f"The request failed after its grant was spent. {error}"
                raise RequestError("internal_error", message) from error
            raise
        finally:
            try:
                await pending.log_unfinished()
            finally:
                slot.release()

    @contextmanager
    def track_queue(self, context: RequestContext) -> Iterator[Callable[[], None]]:
        """Yield the function to call at the request's first token."""
        metrics, is_queued = self.services.metrics, True
        gauge = metrics.queued.labels(self.name)

        def on_first_token() -> None:
            nonlocal is_queued
            if is_queued:
                is_queued = False
                gauge.dec()
                self._last_first_token_seconds = context.elapsed
                metrics.first_token.labels(self.name).observe(self._last_first_token_seconds)

        gauge.inc()
        try:
            yield on_first_token
        finally:
            if is_queued:
                is_queued = False
                gauge.dec()

    def _get_identity_fields(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "model_revision": self.revision,
            "gate_sha256": self.gate_sha256,
        }

    def _get_info_fields(self, policy: Policy) -> dict[str, Any]:
        return self._get_identity_fields() | {
            "name": self.name,
            "dtype": self.engine.dtype,
            "context": self.context_limit.max_tokens,
            "policy_sha256": policy.sha256,
            "rule": any(judge.denial.judge == "rule" for judge in policy.judges),
        }
