"""The answer host's tensor work alone, against a copy of the logits. Needs only torch and NumPy."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from bench.results import Ratio
from logitgate.gate.answer.boundary import shift_eos

ROWS, VOCABULARY_SIZES, EOS = 256, (151_936, 248_320), 151_645


def run_benchmark(rounds: int) -> Iterator[Ratio]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rows, shifts = np.arange(ROWS), np.full(ROWS, 500, np.float32)
    for vocabulary_size in VOCABULARY_SIZES:
        produced = torch.randn(ROWS, vocabulary_size, device=device, dtype=torch.bfloat16)
        logits = produced.float()
        step = partial(shift_eos, logits, produced, rows, shifts, EOS)
        if device.type == "cuda":
            _assert_no_device_sync(step)
        timings = [
            [_time_microseconds(operation, device) for operation in (step, logits.clone)]
            for _ in range(rounds)
        ]
        pending_results, start = step(), time.perf_counter()
        pending_results.read()
        read_microseconds = (time.perf_counter() - start) * 1e6 / ROWS
        # On a CPU the step itself reads and hashes.
        notes = {} if logits.is_cpu else {"reading and hashing, µs a row": read_microseconds}
        ours, copy = map(list, zip(*timings, strict=True))
        name = f"First token, {ROWS} x {vocabulary_size:,} on {device.type}"
        yield Ratio(name, ours, copy, "µs", at_most=3, notes=notes)


def _assert_no_device_sync(step: Callable[[], object]) -> None:
    """Raise if `step` makes any call that synchronizes with the device."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _time_microseconds(operation: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    samples = []
    for _ in range(5):
        synchronize()
        start = time.perf_counter()
        operation()
        synchronize()
        samples.append((time.perf_counter() - start) * 1e6)
    return statistics.median(samples)


if __name__ == "__main__":
    print(*run_benchmark(5), sep="\n")
