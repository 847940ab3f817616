"""The adapter for vLLM's V1 runner, where requests move between rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from logitgate.gate.device import copy_to_device
from logitgate.server.engine.logits_hook import LogitsHook
from logitgate.server.engine.messages import (
    EosShiftParams,
    GateParams,
    ReviseParams,
    get_gate_params,
)

MAX_PROMPT_LOGITS = 2**20


@dataclass
class BatchEntry:
    """The request that occupies one row of the batch."""

    gate_params: GateParams
    prompt: list[int]
    output: list[int]
    """The runner's own list, which grows as tokens are sampled."""


def attach_hook(runner: Any, hook: LogitsHook) -> None:
    # The gate is the last processor, so that it measures the logits that the sampler receives.
    gate = runner.input_batch.logitsprocs.non_argmax_invariant[-1]
    gate.hook = hook
    gate.runner = runner
    runner.sampler.register_forward_hook(gate.report_sampled_logits)
    if runner.device.type == "cpu":
        original = runner._get_prompt_logprobs_dict
        runner._get_prompt_logprobs_dict = partial(
            _compute_prompt_logprobs_in_blocks, runner, original
        )


class GateProcessorV1(LogitsProcessor):
    """Finds the logits rows of first tokens and of edits, and passes them to `hook`."""

    hook: LogitsHook

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None:
        self._float32 = vllm_config.model_config.head_dtype == torch.float32
        self.entries: dict[int, BatchEntry] = {}
        self._awaiting_first_token: dict[int, GateParams] = {}
        self._edits: dict[int, ReviseParams] = {}
        self._logit_rows: list[int] = []
        # Pipeline stages before the last track the batch too, but never sample, and get no runner.
        self.runner: Any = None

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        if not self.runner:
            return
        changed = process_dict_updates(self.entries, batch_update, _make_entry)
        if not (changed or self._awaiting_first_token):
            return
        self._awaiting_first_token, self._edits, self._logit_rows = {}, {}, []
        self.hook.keep_copy = False
        for row, entry in self.entries.items():
            params = entry.gate_params
            if not entry.output:
                self._awaiting_first_token[row] = params
            if isinstance(params, ReviseParams):
                self._edits[row] = params
            elif isinstance(params, EosShiftParams):
                if params.logits:
                    self._logit_rows.append(row)
                # The sampler's cast to float32 does not copy logits that are float32 already.
                if not entry.output and (params.steered or self._float32):
                    self.hook.keep_copy = True
        if self._float32 and self._logit_rows:
            self.hook.keep_copy = True

    def apply(self, logits: Tensor) -> Tensor:
        if not self.entries:
            return logits
        # The runner samples unfinished prefill chunks too, and throws the token away.
        discarded = self.runner.discard_request_mask.np
        if logits.is_cpu:
            _protect_generators(self.runner.input_batch.generators, discarded)
        params_by_row = {
            row: params for row, params in self._awaiting_first_token.items() if not discarded[row]
        }
        if params_by_row:
            self.hook.gate_first_tokens(logits, params_by_row)
        edit_rows = [row for row in self._edits if self.entries[row].output and not discarded[row]]
        if edit_rows:
            self._confine_edits(logits, edit_rows)
        return logits

    def report_sampled_logits(self, _sampler: Any, _args: Any, output: Any) -> None:
        if self._logit_rows:
            self.hook.report_logits(output.logprobs_tensors, np.array(self._logit_rows))

    def _confine_edits(self, logits: Tensor, rows: list[int]) -> None:
        entries = [self.entries[row] for row in rows]
        histories = [entry.prompt + entry.output for entry in entries]
        prompt_lengths = [len(entry.prompt) for entry in entries]
        lengths = np.column_stack([prompt_lengths, list(map(len, histories))])
        padded = np.zeros((len(rows), lengths.max()), np.int64)
        for padded_row, history in zip(padded, histories, strict=True):
            padded_row[: len(history)] = history
        gate_params = [self._edits[row] for row in rows]
        token_ids = copy_to_device(padded, logits.device)
        self.hook.confine_edits(logits, np.array(rows), gate_params, token_ids, lengths)


def _make_entry(
    params: SamplingParams, prompt: list[int] | None, output: list[int]
) -> BatchEntry | None:
    gate_params = get_gate_params(params)
    return BatchEntry(gate_params, prompt or [], output) if gate_params else None


def _compute_prompt_logprobs_in_blocks(
    runner: Any, original: Any, hidden: Tensor, scheduled_counts: dict[str, int]
) -> dict[str, Any]:
    """Call `original` on blocks of rows. It holds several copies of the logits that it gets."""
    block_rows = 1 + MAX_PROMPT_LOGITS // runner.input_batch.vocab_size
    logprobs: dict[str, Any] = {}
    for request_id in [key for key in runner.num_prompt_logprobs if key in scheduled_counts]:
        request = runner.requests[request_id]
        computed_count = request.num_computed_tokens
        for start in range(0, scheduled_counts[request_id], block_rows):
            request.num_computed_tokens = computed_count + start
            row_count = min(block_rows, scheduled_counts[request_id] - start)
            logprobs |= original(hidden[start:], {request_id: row_count})
        request.num_computed_tokens = computed_count
    return logprobs


def _protect_generators(generators: dict[int, torch.Generator], discarded: Any) -> None:
    """Replace the random generators of `discarded` rows with placeholders for one step.

    The runner rewinds a discarded row's generator with `set_offset`, which raises on a CPU.
    Rewinding a placeholder restores the unused original instead.
    """
    for row, generator in generators.items():
        if discarded[row]:
            placeholder = _PlaceholderGenerator()
            placeholder.replaces = generators, row, generator
            generators[row] = placeholder


class _PlaceholderGenerator(torch.Generator):
    replaces: tuple[dict[int, torch.Generator], int, torch.Generator]

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> torch.Generator:
        generators, row, original = self.replaces
        generators[row] = original
        return self
