"""Device-dependent helpers: non-blocking copies, and the choice of dtype on a CPU."""

from typing import Any

import torch
from numpy.typing import NDArray


def copy_to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy `array` to `device` without synchronizing with the device."""
    tensor = torch.from_numpy(array)
    # A copy from pageable memory would wait for the stream.
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def select_cpu_dtype() -> str:
    """Return bfloat16 if the CPU supports it.

    Emulated BF16 is several times slower than float32.
    """
    features = torch.cpu.get_capabilities()
    return "bfloat16" if features.get("avx512_bf16") or features.get("bf16") else "float32"
