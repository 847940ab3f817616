"""The arguments with which vLLM is started."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from logitgate.gate.device import select_cpu_dtype
from logitgate.server.config import READER_NAME
from logitgate.server.engine.environment import is_gpu_build
from logitgate.server.engine.messages import EngineSpec, ReaderSpec
from logitgate.server.errors import ConfigError

AUTO_MODEL_LENGTH = -1
"""The `max_model_len` for which vLLM picks the longest context that the model and memory allow."""
READER_MODEL_LENGTH = 512
"""More than the tokens of any window."""


def get_runner_module() -> str:
    runner = "v2" if os.environ["VLLM_USE_V2_MODEL_RUNNER"] == "1" else "v1"
    return f"logitgate.server.engine.runner_{runner}"


def resolve_engine_args(context: int | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return our default engine arguments for this machine, updated with `overrides`."""
    defaults: dict[str, Any] = {
        "max_model_len": context or AUTO_MODEL_LENGTH,
        "generation_config": "vllm",
    }
    # Prompts and certificates are made from these files, also where Mistral's own lie beside them.
    defaults |= {"tokenizer_mode": "hf", "config_format": "hf"}
    if not is_gpu_build():
        defaults |= {
            "dtype": select_cpu_dtype(),
            "enforce_eager": True,
            "block_size": 32,
            "max_num_seqs": 64,
            "kv_cache_memory_bytes": 2**30,
            "gpu_memory_utilization": 0.1,
        }
    return {**defaults, **overrides}


def resolve_reader_args(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the reader's engine arguments. Its KV cache holds only the windows of one step."""
    defaults = {"runner": "pooling", "convert": "embed", "enable_prefix_caching": False}
    if is_gpu_build():
        # With a fixed cache, `gpu_memory_utilization` is only what must be free at the start.
        budget = {"kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.005}
        batch = {"max_num_batched_tokens": 4096, "max_num_seqs": 128}
    else:
        budget = {"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.005}
        # A larger step is no faster for each token, and a short text waits for a whole one.
        batch = {"max_num_batched_tokens": 512}
    return resolve_engine_args(READER_MODEL_LENGTH, {**defaults, **budget, **batch, **overrides})


def build_reader_engine_args(spec: ReaderSpec) -> Any:
    from vllm import AsyncEngineArgs
    from vllm.config import PoolerConfig

    _check_argument_names("reader.engine", spec.engine_args)
    arguments = _build_common_args(spec.model_directory, READER_NAME)
    arguments |= resolve_reader_args(spec.engine_args)
    pooler_config = PoolerConfig(task="token_embed")
    return AsyncEngineArgs(**arguments, pooler_config=pooler_config, skip_tokenizer_init=True)


def build_async_engine_args(name: str, spec: EngineSpec, served_name: str | None = None) -> Any:
    from vllm import AsyncEngineArgs

    _check_argument_names(f"hosts.{name}.engine", spec.engine_args)
    is_v1 = get_runner_module().endswith("v1")
    if spec.engine_args.get("speculative_config") and is_v1:
        raise ConfigError(f'hosts.{name}.engine: speculative decoding needs runner = "v2".')
    class_name = "GateProcessorV1" if is_v1 else "GateProcessorV2"
    processor_path = f"{get_runner_module()}:{class_name}"
    arguments = _build_common_args(spec.model_directory, served_name or name)
    arguments |= resolve_engine_args(spec.context, spec.engine_args) | {
        "language_model_only": True,
        "logits_processors": [*spec.engine_args.get("logits_processors", []), processor_path],
    }
    if arguments.get("load_format", "auto") == "auto":
        # "auto" would prefer consolidated*.safetensors, which the checkpoint's hash omits.
        arguments["load_format"] = "hf"
    _check_weight_files(name, spec.model_directory)
    if spec.reasoning_parser:
        arguments["reasoning_parser"] = spec.reasoning_parser
    if spec.adapters:
        max_rank = max(adapter.rank for adapter in spec.adapters)
        modules = {module for adapter in spec.adapters for module in adapter.modules}
        arguments |= {
            "enable_lora": True,
            # vLLM accepts only powers of two, from 8.
            "max_lora_rank": max(8, 1 << (max_rank - 1).bit_length()),
            # Otherwise the head and every expert are wrapped too.
            "lora_target_modules": sorted(modules),
        }
    return AsyncEngineArgs(**arguments)


def _build_common_args(model_directory: Path, served_name: str) -> dict[str, Any]:
    from vllm.config.logging import LoggingConfig

    return {
        "model": str(model_directory),
        "served_model_name": served_name,
        "worker_extension_cls": "logitgate.server.engine.worker.WorkerExtension",
        "logging_config": LoggingConfig(formatter="json"),
        "use_tqdm_on_load": False,
        "scheduling_policy": "priority",
    }


def _check_argument_names(config_key: str, engine_args: Mapping[str, Any]) -> None:
    from vllm import AsyncEngineArgs

    known_names = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    if unknown_names := sorted(engine_args.keys() - known_names):
        raise ConfigError(f"{config_key}: vLLM has no argument {', '.join(unknown_names)}.")


def _check_weight_files(name: str, directory: Path) -> None:
    """Without an index vLLM loads every safetensors file, and the model's hash covers only one."""
    if (directory / "model.safetensors.index.json").exists():
        return
    other_names = {path.name for path in directory.glob("*.safetensors")} - {"model.safetensors"}
    if other_names:
        raise ConfigError(
            f"hosts.{name}: vLLM would load {min(other_names)} as well as model.safetensors, and "
            f"receipts would not cover it. Move it out of {directory}."
        )
