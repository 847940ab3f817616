"""The types that pass between hosts, the engine and its workers. None of them imports vLLM."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec

from logitgate.gate.adapter import Adapter
from logitgate.gate.answer.bound import PromptCertificate
from logitgate.gate.answer.boundary import EosResult
from logitgate.gate.revise.action import ReviseResult
from logitgate.gate.revise.constraints import ScriptTokens
from logitgate.gate.screen.passage.states import HiddenStateResult

GATE_PARAMS_KEY = "logitgate"
ONE_TOKEN = {"max_tokens": 1, "temperature": 0.0, "detokenize": False}


class EditorSetup(msgspec.Struct, frozen=True):
    """The part of `WorkerSetup` that only a revise host needs."""

    gate_path: str
    """The file of the fault gate."""
    replace_token_id: int
    script_tokens: ScriptTokens


class WorkerSetup(msgspec.Struct, frozen=True):
    """The settings that each worker receives once, after the model has loaded."""

    eos: int
    editor: EditorSetup | None = None


class ResultRoute(msgspec.Struct, frozen=True):
    """The result socket of HTTP process `index`, whose nonces are `index` modulo `count`."""

    address: str
    index: int = 0
    count: int = 1
    keys: tuple[str, str, str] | None = None
    """For CURVE: the server's public key, and the workers' public and secret ones."""


class _BaseGateParams(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """vLLM logs these fields when an engine crashes, so they must not hold a caller's text."""

    nonce: int = 0


class EosShiftParams(_BaseGateParams, frozen=True):
    """Add `amount` to the EOS logit of the first token."""

    amount: float
    steered: bool = False
    """Whether the request has a mask, bias or grammar that edits the logits before the gate."""
    logits: bool = False
    """Report each token's logit in place of its log-probability."""


class HiddenStateParams(_BaseGateParams, frozen=True):
    """Report the prompt's final hidden state, and leave the logits unchanged."""


class ReviseParams(_BaseGateParams, frozen=True):
    """Let the fault gate pick the first token, and confine the edit to the draft."""

    threshold: float
    draft_start: int
    draft_stop: int
    interior_token_ids: list[int] = []


GateParams = EosShiftParams | HiddenStateParams | ReviseParams
GateResult = EosResult | HiddenStateResult | ReviseResult


def get_gate_params(sampling_params: Any) -> GateParams | None:
    """Read the gate params from vLLM's `SamplingParams`. Its warm-up requests have none."""
    fields = (sampling_params.extra_args or {}).get(GATE_PARAMS_KEY)
    return msgspec.convert(fields, GateParams) if fields else None


@dataclass(frozen=True)
class EngineSpec:
    """The model and settings of one engine. Hosts with equal specs share an engine."""

    model_directory: Path
    context: int | None
    engine_args: Mapping[str, Any]
    setup: WorkerSetup
    reasoning_parser: str | None = None
    adapters: tuple[Adapter, ...] = ()
    """The LoRA adapters that vLLM applies at run time."""


@dataclass(frozen=True)
class ReaderSpec:
    """The truncated model and the settings of the reader's engine."""

    model_directory: Path
    engine_args: Mapping[str, Any]


@dataclass(frozen=True)
class EngineRequest:
    """One sequence to generate, with the gate to apply to its first token."""

    prompt: list[int]
    gate_params: GateParams
    sampling_params: Any
    """vLLM's `SamplingParams` with `n == 1`, or the keyword arguments to construct them."""
    caller_id: str
    """The caller whose fair share of the engine's slots this request counts against."""
    cache_salt: str
    adapter: Adapter | None = None
    generate_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Extra keyword arguments for `AsyncLLM.add_request`, such as `reasoning_ended`."""
    on_first_token: Callable[[], None] | None = None


class TokenLogprob(Protocol):
    """The fields of vLLM's `Logprob`."""

    logprob: float
    rank: int | None
    decoded_token: str | None


class EngineOutput(NamedTuple):
    """The tokens that one sequence has generated since its previous output."""

    gate_result: GateResult | None
    """Set on the first output only. None there means that the worker sent none: fail closed."""
    token_ids: list[int]
    text: str = ""
    finish_reason: str | None = None
    logprobs: Sequence[Mapping[int, TokenLogprob]] = ()
    """For each of `token_ids`, the sampled token and its alternatives, if they were requested."""
    stop_reason: int | str | None = None
    """The stop token id or stop string that ended the sequence. None for EOS."""
    prompt_logprobs: Sequence[Mapping[int, TokenLogprob] | None] | None = None
    cached_token_count: int | None = None
    """How many prompt tokens were read from the prefix cache."""
    cache_creation_token_count: int | None = None
    """How many prompt tokens were written to the prefix cache."""


class Engine(Protocol):
    """The interface through which a host runs requests on a model."""

    dtype: str
    context: int
    max_sequences: int

    @property
    def health_error(self) -> str | None:
        """The reason why the engine cannot serve, or None if it is healthy."""

    async def compute_certificate(self, eos: int) -> PromptCertificate:
        """Certify the output head that the workers have loaded, or raise `UncoveredHeadError`."""

    async def pause_for_batch(self) -> None:
        """Run as a task just before several requests, so that an idle engine batches them."""

    def run_request(self, request: EngineRequest) -> AsyncGenerator[EngineOutput]:
        """Yield the outputs of `request`. Closing the generator aborts it in the engine."""
