"""The hook on the output head, through which both runners' adapters apply the gates."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitgate.gate.answer.boundary import shift_eos
from logitgate.gate.device import copy_to_device
from logitgate.gate.revise.action import choose_action
from logitgate.gate.revise.constraints import constrain_script
from logitgate.gate.revise.fault import StoredGate
from logitgate.gate.screen.passage.states import select_states
from logitgate.server.engine.channel import PendingResults, ResultSender
from logitgate.server.engine.messages import (
    EosShiftParams,
    GateParams,
    HiddenStateParams,
    ReviseParams,
    WorkerSetup,
)

Rows = NDArray[np.int64]
# A step's rows are compared in blocks, which bounds the memory that the comparison takes.
BLOCK_ROWS = 128


class LogitsHook:
    """Records each step's hidden states and logits, applies the gates, and sends their results."""

    def __init__(
        self, setup: WorkerSetup, device: torch.device, sender: ResultSender | None
    ) -> None:
        self._eos = setup.eos
        self._sender = sender
        if editor := setup.editor:
            self._editor = editor
            self._fault_gate = StoredGate.load(Path(editor.gate_path)).gate.to(device)
        self.keep_copy = False
        """Set for a step in which a grammar or the sampler edits the model's logits in place."""
        self._hidden = self._model_logits = torch.empty(0)

    def compute_logits(self, original: Callable[..., Tensor], hidden: Tensor, *args: Any) -> Tensor:
        """Wrap the model's `compute_logits`, which runs outside compiled and graphed regions."""
        logits = original(hidden, *args)
        self._hidden = hidden
        self._model_logits = logits.clone() if self.keep_copy else logits
        return logits

    def gate_first_tokens(
        self, logits: Tensor, params_by_row: dict[int, GateParams], row_offset: int = 0
    ) -> None:
        """Gate these rows of `logits`, whose row 0 is row `row_offset` of the model's output."""
        rows_by_kind: dict[tuple[type, bool], list[int]] = defaultdict(list)
        for row, params in params_by_row.items():
            steered = isinstance(params, EosShiftParams) and params.steered
            rows_by_kind[type(params), steered].append(row)
        for (params_type, _), kind_rows in rows_by_kind.items():
            apply_gate = _GATE_METHODS[params_type]
            for rows in itertools.batched(kind_rows, BLOCK_ROWS):
                gate_params = [params_by_row[row] for row in rows]
                pending_results = apply_gate(self, logits, np.array(rows), gate_params, row_offset)
                if self._sender:
                    nonces = [params.nonce for params in gate_params]
                    self._sender.send_pending(nonces, pending_results, logits.device)

    def confine_edits(
        self,
        logits: Tensor,
        rows: Rows,
        gate_params: Sequence[ReviseParams],
        token_ids: Tensor,
        lengths: Rows,
    ) -> None:
        """`lengths` [n, 2] holds each row's prompt length, and its length with the output."""
        drafts = [(params.draft_start, params.draft_stop) for params in gate_params]
        spans = np.column_stack([drafts, lengths[:, 0] + 1, lengths[:, 1]]).astype(np.int64)
        interior_ids = [params.interior_token_ids for params in gate_params]
        constrain_script(logits, rows, token_ids, spans, interior_ids, self._editor.script_tokens)

    def report_logits(self, scores: Any, rows: Rows) -> None:
        """In `rows` of `scores`, replace the sampled token's log-probability with its logit.

        vLLM's own choice between the two applies to a whole engine.
        """
        index = copy_to_device(rows, self._model_logits.device)
        sampled = scores.logprob_token_ids[:, 0].index_select(0, index).long()
        logits = self._model_logits[index, sampled].to(scores.logprobs.dtype)
        scores.logprobs[:, 0].index_copy_(0, index, logits)

    def _shift_eos(
        self, logits: Tensor, rows: Rows, gate_params: Sequence[EosShiftParams], row_offset: int
    ) -> PendingResults:
        shifts = np.array([params.amount for params in gate_params], np.float32)
        model_logits = self._model_logits[row_offset:]
        steered = gate_params[0].steered
        return shift_eos(logits, model_logits, rows, shifts, self._eos, steered=steered)

    def _read_states(
        self, logits: Tensor, rows: Rows, gate_params: Sequence[HiddenStateParams], row_offset: int
    ) -> PendingResults:
        return select_states(self._hidden[row_offset:], rows)

    def _choose_action(
        self, logits: Tensor, rows: Rows, gate_params: Sequence[ReviseParams], row_offset: int
    ) -> PendingResults:
        thresholds = np.array([params.threshold for params in gate_params])
        action_tokens = self._eos, self._editor.replace_token_id
        hidden = self._hidden[row_offset:]
        return choose_action(logits, hidden, rows, thresholds, self._fault_gate, action_tokens)


_GATE_METHODS: dict[type, Callable[..., PendingResults]] = {
    EosShiftParams: LogitsHook._shift_eos,
    HiddenStateParams: LogitsHook._read_states,
    ReviseParams: LogitsHook._choose_action,
}
