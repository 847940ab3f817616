"""Checks memory, GPUs and the driver before any model is loaded."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from logitgate.gate.checkpoint import Checkpoint
from logitgate.server.engine.environment import is_gpu_build
from logitgate.server.engine.layout import EngineLayout
from logitgate.server.errors import ConfigError

GIB = 2**30
# For each engine on each GPU: CUDA's context, graphs, activations and the sampler's logits.
MEMORY_MARGIN = 3 * GIB
# The reader is small, and has no logits.
READER_MEMORY_MARGIN = GIB
# Gemma 3's vocabulary size, which its config omits.
LARGE_VOCABULARY = 262_208
_MIN_DRIVER_VERSIONS = {12: 525, 13: 580}

ModelLoad = tuple[Checkpoint, Mapping[str, Any]]
"""A model, and the arguments of its engine."""


@dataclass
class GpuInfo:
    """One visible GPU or MIG instance. `total` and `free` are its memory, in bytes."""

    total: float
    free: float
    name: str = ""
    driver: str = ""
    generation: int = 0
    """The major number of its compute capability."""


def check_hardware(loads: Sequence[ModelLoad]) -> None:
    if is_gpu_build():
        check_gpus(loads, list_visible_gpus())
        return
    required_bytes = 0.0
    for checkpoint, engine_args in loads:
        cache_bytes = int(engine_args["kv_cache_memory_bytes"])
        worker_bytes = _estimate_weight_bytes(checkpoint, engine_args) + cache_bytes
        required_bytes += worker_bytes * EngineLayout.from_engine_args(engine_args).devices
    available_bytes = psutil.virtual_memory().available
    _require_memory(required_bytes, available_bytes, "the models and caches need", "free memory")


def check_gpus(loads: Sequence[ModelLoad], gpus: Sequence[GpuInfo]) -> None:
    """Check that `loads` fit together. Each engine takes the first GPUs, and reduces `free`."""
    for checkpoint, engine_args in loads:
        gpu_count = EngineLayout.from_engine_args(engine_args).devices
        if gpu_count > len(gpus):
            raise ConfigError(
                f"This is vLLM's GPU build. It needs {gpu_count} GPU(s), and sees {len(gpus)}."
            )
        # The first tokens' logits wait on the device in BF16 until they are hashed.
        vocabulary_size = checkpoint.text_config.get("vocab_size", LARGE_VOCABULARY)
        pending_logits_bytes = 2 * int(engine_args.get("max_num_seqs", 1024)) * vocabulary_size
        is_reader = engine_args.get("runner") == "pooling"
        base_bytes: float = (
            READER_MEMORY_MARGIN if is_reader else pending_logits_bytes + MEMORY_MARGIN
        )
        if not engine_args.keys() & {"quantization", "cpu_offload_gb"}:
            base_bytes += _estimate_weight_bytes(checkpoint, engine_args)
        subject = f"on each GPU, {checkpoint.name} with its cache and a margin needs"
        for gpu in gpus[:gpu_count]:
            if cache_bytes := engine_args.get("kv_cache_memory_bytes"):
                used_bytes = base_bytes + int(cache_bytes)
            else:
                used_bytes = float(engine_args.get("gpu_memory_utilization", 0.9)) * gpu.total
                _require_memory(base_bytes, used_bytes, subject, "its gpu_memory_utilization")
            _require_memory(used_bytes, gpu.free, subject, "what is free beside the other hosts")
            gpu.free -= used_bytes


def list_visible_gpus() -> list[GpuInfo]:
    """Use NVML, because vLLM's compatibility mode works only if CUDA is not initialized yet."""
    from vllm.third_party import pynvml as nvml

    try:
        nvml.nvmlInit()
        driver = nvml.nvmlSystemGetDriverVersion()
        check_driver(driver, torch.version.cuda or "")
        all_indexes = ",".join(map(str, range(nvml.nvmlDeviceGetCount())))
        device_ids = map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", all_indexes).split(","))
        return [_read_gpu_info(nvml, device_id, driver) for device_id in device_ids if device_id]
    except nvml.NVMLError as error:
        raise ConfigError(f"This is vLLM's GPU build, and no GPU can be read: {error}.") from error


def _read_gpu_info(nvml: Any, device_id: str, driver: str) -> GpuInfo:
    """`device_id` is an index, a GPU's UUID or a MIG instance's UUID."""
    if device_id.isdigit():
        handle = nvml.nvmlDeviceGetHandleByIndex(int(device_id))
    else:
        handle = nvml.nvmlDeviceGetHandleByUUID(device_id)
    total_bytes, free_bytes = _read_memory(nvml, handle)
    if device_id.startswith("MIG-"):
        # Only the parent GPU reports a compute capability.
        handle = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    generation, _ = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    return GpuInfo(total_bytes, free_bytes, nvml.nvmlDeviceGetName(handle), driver, generation)


def _read_memory(nvml: Any, handle: Any) -> tuple[int, int]:
    """Return the total and free bytes that CUDA can use on the device."""
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError_NotSupported:
        # A GB10 shares the machine's memory.
        system_memory = psutil.virtual_memory()
        return system_memory.total, system_memory.available
    except nvml.NVMLError_NoPermission:
        # A MIG container may read only its own instances, and CUDA uses the first of them.
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(nvml.NVMLError_NotFound, nvml.NVMLError_NoPermission):
                instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
                memory = nvml.nvmlDeviceGetMemoryInfo(instance)
                break
        else:
            raise
    return memory.total, memory.free


def supports_moe_lora() -> bool:
    """vLLM's LoRA kills a CPU engine on an MoE, and is reported to crash on SM100, as in a B200."""
    return is_gpu_build() and all(gpu.generation != 10 for gpu in list_visible_gpus())


def check_driver(driver: str, cuda: str) -> None:
    min_version = _MIN_DRIVER_VERSIONS.get(int(cuda.partition(".")[0] or 0), 0)
    compatible = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").lower() in ("1", "true")
    if int(driver.partition(".")[0]) < min_version and not compatible:
        raise ConfigError(
            f"CUDA {cuda} needs NVIDIA driver {min_version} or newer, and this is {driver}. "
            "Upgrade it, or on a data-centre GPU set VLLM_ENABLE_CUDA_COMPATIBILITY=1."
        )


def _estimate_weight_bytes(checkpoint: Checkpoint, engine_args: Mapping[str, Any]) -> float:
    """Return the size of the weights that one worker holds."""
    layout = EngineLayout.from_engine_args(engine_args)
    worker_count = layout.workers * (layout.replicas if checkpoint.is_moe else 1)
    stored_dtype = checkpoint.text_config.get("dtype") or checkpoint.text_config.get("torch_dtype")
    stored_item_size = 4 if stored_dtype == "float32" else 2
    loaded_item_size = 4 if engine_args.get("dtype") == "float32" else 2
    stored_bytes = sum(shard.stat().st_size for shard in checkpoint.shards)
    return stored_bytes * loaded_item_size / stored_item_size / worker_count


def _require_memory(required: float, available: float, subject: str, limit_name: str) -> None:
    if required > available:
        raise ConfigError(
            f"Too little memory: {subject} {required / GIB:.1f} GiB, "
            f"and {limit_name} is {available / GIB:.1f} GiB."
        )
