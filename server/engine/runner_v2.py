"""The adapter for vLLM's V2 runner, where requests keep a slot and slots are recycled."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)

from logitgate.gate.device import copy_to_device
from logitgate.server.engine.logits_hook import LogitsHook
from logitgate.server.engine.messages import EosShiftParams, ReviseParams, get_gate_params

IntArray = NDArray[np.integer[Any]]


def attach_hook(runner: Any, hook: LogitsHook) -> None:
    # The gate is the last processor, so that it measures the logits that the sampler receives.
    gate = runner.sampler.logits_processors[-1]
    gate.hook = hook
    runner.sample = partial(gate.wrap_sample, runner.sample, runner.sampler.needs_logits_processing)


class GateProcessorV2(LogitsProcessor):
    """Finds the logits rows of first tokens and of edits, and passes them to `hook`."""

    hook: LogitsHook

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self._states = req_states
        # Each of these is indexed by slot.
        slot_count = req_states.max_num_reqs
        self._gate_params: list[Any] = [None] * slot_count
        self._is_gated = np.zeros(slot_count, bool)
        self._is_edit = np.zeros(slot_count, bool)
        self._reports_logits = np.zeros(slot_count, bool)
        self._first_row = np.zeros(slot_count, np.int64)
        self._first_token_slots: set[int] = set()

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        """Return True only for an edit: it makes the sampler copy the logits at every step."""
        params = get_gate_params(sampling_params)
        self._gate_params[req_idx] = params
        self._is_gated[req_idx] = params is not None
        self._is_edit[req_idx] = isinstance(params, ReviseParams)
        self._reports_logits[req_idx] = isinstance(params, EosShiftParams) and params.logits
        return isinstance(params, ReviseParams)

    def wrap_sample(
        self, sample: Any, needs_processing: Any, hidden: Tensor, batch: Any, grammar: Any
    ) -> Any:
        """Run one `sample` step, with `needs_processing` set for the slots at their first token."""
        slots = batch.idx_mapping_np
        sequence_lengths = batch.seq_lens_cpu_upper_bound.numpy()[: len(slots)]
        if batch.num_draft_tokens_per_req is not None:
            # The scheduler pads a step with draft tokens, even a step that ends a prompt.
            sequence_lengths = sequence_lengths - batch.num_draft_tokens_per_req[: len(slots)]
        ends_prompt = sequence_lengths == self._states.prompt_len.np[slots]
        first_slots = slots[self._is_sampling(slots, sequence_lengths) & ends_prompt]
        reports_logits = self._reports_logits[slots]
        if not (len(first_slots) or reports_logits.any()):
            return sample(hidden, batch, grammar)

        # With speculation a request has one more row for each draft token, after its first row.
        row_offsets = _get_row_offsets(batch)[: len(slots) + 1]
        self._first_row[slots] = row_offsets[:-1]
        self._first_token_slots = set(first_slots.tolist())
        self.hook.keep_copy = grammar is not None and bool(self._first_token_slots)
        previous_flags = needs_processing[first_slots]
        needs_processing[first_slots] = True
        try:
            result = sample(hidden, batch, grammar)
        finally:
            needs_processing[first_slots] = previous_flags
            self._first_token_slots = set()
            self.hook.keep_copy = False
        if reports_logits.any():
            rows = np.flatnonzero(np.repeat(reports_logits, np.diff(row_offsets)))
            self.hook.report_logits(result[0].logprobs_tensors, rows)
        return result

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        """With speculation, `logits` can be one of several chunks of the batch."""
        slots = ctx.idx_mapping_np
        if self._first_token_slots:
            row_offset = int(self._first_row[slots[0]])
            params_by_row = {
                int(self._first_row[slot]) - row_offset: self._gate_params[slot]
                for slot in sorted(self._first_token_slots.intersection(slots.tolist()))
            }
            self.hook.gate_first_tokens(logits, params_by_row, row_offset)
        if self._is_edit[slots].any():
            self._confine_edits(logits, slots, ctx.seq_lens_upper_bound_np[: len(slots)])
        return logits

    def _is_sampling(self, slots: IntArray, sequence_lengths: IntArray) -> NDArray[np.bool_]:
        # A preempted request is prefilled again with its output, and a chunk may end on its prompt.
        is_prefilled: NDArray[np.bool_] = sequence_lengths >= self._states.prefill_len.np[slots]
        return self._is_gated[slots] & is_prefilled

    def _confine_edits(self, logits: Tensor, slots: IntArray, sequence_lengths: IntArray) -> None:
        prompt_lengths = self._states.prompt_len.np[slots]
        has_output = sequence_lengths > prompt_lengths
        rows = np.flatnonzero(self._is_sampling(slots, sequence_lengths) & has_output)
        if not len(rows):
            return
        history = self._states.all_token_ids.gpu[:, : sequence_lengths[rows].max()]
        slot_indexes = copy_to_device(slots[rows].astype(np.int64), logits.device)
        token_ids = history.index_select(0, slot_indexes)
        gate_params = [self._gate_params[slot] for slot in slots[rows]]
        lengths = np.column_stack([prompt_lengths[rows], sequence_lengths[rows]])
        self.hook.confine_edits(logits, rows, gate_params, token_ids, lengths)


def _get_row_offsets(batch: Any) -> IntArray:
    """Return each request's first row in the logits, followed by the total row count."""
    offsets: IntArray = batch.cu_num_logits_np
    scheduled_drafts = batch.num_draft_tokens_per_req
    if scheduled_drafts is not None and 0 < batch.num_draft_tokens < scheduled_drafts.sum():
        # Adaptive verification has dropped drafts on the device, so the host's offsets are only
        # an upper bound. This copy waits for the device.
        offsets = batch.cu_num_logits.cpu().numpy()
    return offsets
