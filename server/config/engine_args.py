"""Validation of a host's `engine` table, which holds vLLM's engine arguments."""

import json
from collections.abc import Mapping
from typing import Any

_SINGLE_FRONTEND_REASON = "one server routes the requests of every rank"
UNSAFE_ENGINE_ARGS = {
    "enable_batch_sharded_sampling": "no single rank would see the whole batch",
    "enable_elastic_ep": "a rank that joins later would lack the gate",
    "enable_fault_tolerance": "a rank that is restarted would lack the gate",
    "data_parallel_external_lb": _SINGLE_FRONTEND_REASON,
    "data_parallel_hybrid_lb": _SINGLE_FRONTEND_REASON,
    "data_parallel_multi_port_external_lb": _SINGLE_FRONTEND_REASON,
}
_RESERVED_ENGINE_ARGS = {
    "model", "revision", "tokenizer", "served_model_name", "max_model_len", "logprobs_mode",
    "worker_extension_cls", "enable_lora", "max_lora_rank", "skip_tokenizer_init",
    "lora_target_modules", "reasoning_parser", "enable_prompt_embeds", "tokenizer_mode",
}  # fmt: skip
_ROPE_KEYS = {"rope_parameters", "rope_scaling", "rope_theta", "max_position_embeddings"}


def validate_engine_args(table: Mapping[str, Any]) -> dict[str, Any]:
    engine_args = {name: _parse_json_value(value) for name, value in table.items()}
    for name, value in engine_args.items():
        if name in _RESERVED_ENGINE_ARGS:
            raise ValueError(f"{name} is set by logitgate, from the host's own settings")
        if name in UNSAFE_ENGINE_ARGS and value:
            raise ValueError(f"{name} is not supported: {UNSAFE_ENGINE_ARGS[name]}")
        if name in ("config_format", "load_format") and value == "mistral":
            raise ValueError(
                f'{name} = "mistral" is not supported: receipts and certificates cover the '
                "model's files in Hugging Face's format"
            )
    if not isinstance(engine_args.get("trust_remote_code", False), bool):
        raise ValueError("trust_remote_code must be true or false")
    unsupported_keys = _get_overridden_keys(engine_args.get("hf_overrides", {})) - _ROPE_KEYS
    if unsupported_keys:
        raise ValueError(
            f"hf_overrides may only scale RoPE, but it sets {min(unsupported_keys)}. Screens and "
            "editors are bound to the model's stored config"
        )
    return engine_args


def _get_overridden_keys(overrides: object) -> set[str]:
    if not isinstance(overrides, dict):
        raise ValueError("hf_overrides must be a table")
    keys = set(overrides) - {"text_config"}
    if "text_config" in overrides:
        keys |= _get_overridden_keys(overrides["text_config"])
    return keys


def _parse_json_value(value: Any) -> Any:
    """Environment variables are strings, but vLLM expects numbers and booleans."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
