"""The continuation boundary: shift the EOS logit, and verify that no other logit changed."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitgate.gate.device import copy_to_device


@dataclass(frozen=True)
class EosResult:
    """A summary of one request's first-token logits. Its fields become receipt fields."""

    eos_logit_stock: float
    eos_logit_gated: float
    top_token_id: int
    top_token_logit: float
    runner_up_logit: float
    non_eos_sha256: str
    non_eos_unchanged: bool


@dataclass(frozen=True)
class PendingEosResults:
    """Copies of the logits that stay on the device until `read` is called."""

    model_logits: Tensor
    """[n, vocabulary]: the model's unmodified logits, in its dtype."""
    summary: Tensor
    """[n, 2]: the shifted EOS logit, and 1 if any other logit changed."""
    eos: int

    def read(self) -> list[EosResult]:
        """Return the results. This waits for the device, so call it off the engine's thread."""
        rows = zip(_to_numpy(self.model_logits.cpu()), self.summary.tolist(), strict=True)
        return [_summarize_row(row, _to_float32(row), self.eos, *summary) for row, summary in rows]


@dataclass(frozen=True)
class ReadyEosResults:
    """Results that were computed synchronously on a CPU, with the same `read` interface."""

    results: list[EosResult]

    def read(self) -> list[EosResult]:
        return self.results


def shift_eos(
    logits: Tensor,
    model_logits: Tensor,
    rows: NDArray[np.int64],
    shifts: NDArray[np.float32],
    eos: int,
    *,
    steered: bool = False,
) -> PendingEosResults | ReadyEosResults:
    """Add `shifts` to the EOS logit of `rows` in `logits`, in place, with no device sync.

    The other logits are compared with `model_logits`. If `steered`, the caller's mask or bias has
    already changed them, so they are compared with `logits` as it was before the shift.
    """
    shift = shift_on_cpu if logits.is_cpu else shift_on_device
    return shift(logits, model_logits, rows, shifts, eos, steered)


def shift_on_device(
    logits: Tensor,
    model_logits: Tensor,
    rows: NDArray[np.int64],
    shifts: NDArray[np.float32],
    eos: int,
    steered: bool,
) -> PendingEosResults:
    index = copy_to_device(rows, logits.device)
    stock_logits = model_logits.index_select(0, index)
    before = logits.index_select(0, index) if steered else stock_logits.float()
    logits[:, eos].index_add_(0, index, copy_to_device(shifts, logits.device))
    after = logits.index_select(0, index)
    changed = before.view(torch.int32) != after.view(torch.int32)
    changed[:, eos].zero_()
    summary = torch.stack([after[:, eos], changed.any(1).float()], 1)
    return PendingEosResults(stock_logits, summary, eos)


def shift_on_cpu(
    logits: Tensor,
    model_logits: Tensor,
    rows: NDArray[np.int64],
    shifts: NDArray[np.float32],
    eos: int,
    steered: bool,
) -> ReadyEosResults:
    """Process one row at a time, which stays in the CPU cache and avoids copying the batch."""
    model_array = _to_numpy(model_logits)
    sampler_array = logits.numpy()
    results = []
    for row, shift in zip(rows, shifts, strict=True):
        stock_logits = _to_float32(model_array[row])
        after = sampler_array[row]
        before = after.copy() if steered else stock_logits
        after[eos] += shift
        changed = before.view(np.uint32) != after.view(np.uint32)
        changed[eos] = False
        result = _summarize_row(
            model_array[row], stock_logits, eos, float(after[eos]), changed.any()
        )
        results.append(result)
    return ReadyEosResults(results)


def _summarize_row(
    row: NDArray[Any],
    logits: NDArray[np.float32],
    eos: int,
    eos_logit_gated: float,
    changed: object,
) -> EosResult:
    """Build the result for `row`. `logits` is a float32 copy of `row`, and is overwritten."""
    bfloat16_row = row if row.dtype == np.uint16 else _to_bfloat16(logits)
    digest = hashlib.sha256(bfloat16_row[:eos].data)
    digest.update(bfloat16_row[eos + 1 :].data)
    eos_logit_stock = float(logits[eos])
    logits[eos] = -np.inf
    top_token_id = int(logits.argmax())
    top_token_logit = float(logits[top_token_id])
    logits[top_token_id] = -np.inf
    return EosResult(
        eos_logit_stock=eos_logit_stock,
        eos_logit_gated=eos_logit_gated,
        top_token_id=top_token_id,
        top_token_logit=top_token_logit,
        runner_up_logit=float(logits.max()),
        non_eos_sha256=digest.hexdigest(),
        non_eos_unchanged=not changed,
    )


def _to_numpy(logits: Tensor) -> NDArray[Any]:
    """View `logits` in NumPy, with BF16 as uint16.

    Torch would start a second OpenMP thread pool.
    """
    if logits.dtype == torch.bfloat16:
        logits = logits.view(torch.uint16)
    return logits.numpy()


def _to_bfloat16(row: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Round to BF16 bits (nearest, ties to even), which is exact for a BF16 model's logits."""
    bits = row.view(np.uint32)
    # In place, because allocating an array of this size costs more than the arithmetic on it.
    rounded = bits >> 16
    rounded &= 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    return rounded.astype("<u2")


def _to_float32(row: NDArray[Any]) -> NDArray[np.float32]:
    if row.dtype == np.uint16:
        widened: NDArray[np.uint32] = np.left_shift(row, 16, dtype=np.uint32)
        return widened.view(np.float32)
    return row.astype(np.float32)
