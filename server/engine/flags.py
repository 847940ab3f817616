"""`vllm serve`'s command line, parsed by vLLM's own parser and translated to config keys."""

import argparse
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from vllm import AsyncEngineArgs
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.exceptions import VLLMValidationError
from vllm.utils.argparse_utils import FlexibleArgumentParser

from logitgate.server.config import (
    UNSAFE_ENGINE_ARGS,
    ApiOptions,
    CommandLine,
    CorsConfig,
    TokenizerMode,
)
from logitgate.server.errors import ConfigError

HOST_FLAGS = {
    "revision": "revision",
    "max_model_len": "context",
    "max_num_queued_reqs": "max_requests",
    "tool_call_parser": "tool_parser",
    "reasoning_parser": "reasoning_parser",
    "served_model_name": "served_names",
    "chat_template": "chat_template",
    "default_chat_template_kwargs": "chat_template_kwargs",
    "lora_modules": "loras",
    "tokenizer_mode": "tokenizer_mode",
}
SERVER_FLAGS = {
    "host": "bind",
    "port": "port",
    "api_server_count": "processes",
    "headless": "headless",
    "ssl_certfile": "tls_cert_file",
    "ssl_keyfile": "tls_key_file",
    "shutdown_timeout": "drain_timeout",
}
CORS_FLAGS = {
    "allowed_origins": "origins",
    "allowed_methods": "methods",
    "allowed_headers": "headers",
    "allow_credentials": "credentials",
}
SPECIAL_FLAGS = ("model", "model_tag", "config", "api_key", "hf_token")


def _map_to_reason(reason: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


IGNORED_FLAGS = (
    _map_to_reason("it follows from the adapters", "enable_lora max_lora_rank lora_target_modules")
    | _map_to_reason("it follows from the tool parser", "enable_auto_tool_choice")
    | _map_to_reason(
        "requests with media are refused", "allowed_local_media_path allowed_media_domains"
    )
    | _map_to_reason("it is always enabled", "enable_request_id_headers language_model_only")
    | _map_to_reason("there are no such pages", "disable_fastapi_docs enable_offline_docs")
    | _map_to_reason(
        "logitgate writes its own log",
        """uvicorn_log_level disable_uvicorn_access_log disable_access_log_for_endpoints max_log_len
        log_error_stack disable_log_stats enable_log_deltas aggregate_engine_logging""",
    )
)
"""Flags that are accepted and have no effect, each with the reason."""

REFUSED_FLAGS = (
    UNSAFE_ENGINE_ARGS
    | _map_to_reason(
        "it would bypass the gate",
        """grpc grpc_port middleware trust_request_chat_template enable_prompt_embeds tokens_only
        enable_scale_out worker_extension_cls weight_transfer_config watermark_config
        diffusion_config enable_trace_replay io_processor_plugin logprobs_mode""",
    )
    | _map_to_reason("it would call tools that no rule has judged", "tool_server")
    | _map_to_reason(
        "the log holds no prompts or answers", "enable_log_requests enable_log_outputs"
    )
    | _map_to_reason(
        "prompts are made with the model's own Hugging Face tokenizer",
        "tokenizer tokenizer_revision skip_tokenizer_init",
    )
    | _map_to_reason(
        "only text is served",
        """enable_mm_embeds default_mm_loras trust_request_mm_kwargs mm_encoder_only
        enable_flash_late_interaction pooler_config""",
    )
    | _map_to_reason(
        "one server routes the requests of every rank",
        """data_parallel_rank data_parallel_supervisor_port dp_supervisor_probe_interval_s
        dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold""",
    )
    | _map_to_reason(
        "that is the job of a reverse proxy",
        """uds root_path ssl_ca_certs ssl_cert_reqs ssl_ciphers enable_ssl_refresh
        h11_max_incomplete_event_size h11_max_header_count""",
    )
    | _map_to_reason("no byte of a stream leaves before its decision", "sse_keep_alive_interval")
    | _map_to_reason(
        "tool rules rely on the behaviour of vLLM's built-in parsers",
        "tool_parser_plugin reasoning_parser_plugin",
    )
    | _map_to_reason(
        "logitgate does not implement it",
        """response_role enable_force_include_usage
        enable_per_request_metrics enable_server_load_tracking enable_tokenizer_info_endpoint
        cohere_format cohere_is_reasoning_model anthropic_disabled_thinking_effort fingerprint_mode
        fingerprint_value max_num_queued_tokens""",
    )
)
"""Flags that are refused unless they have their default value, each with the reason."""

ALLOWED_VALUES = {
    "runner": ("auto", "generate"),
    "convert": ("auto", "none"),
    "tokenizer_mode": ("auto", *get_args(TokenizerMode)),
    "config_format": ("auto", "hf", "mistral"),
}


def create_parser() -> Any:
    return make_arg_parser(FlexibleArgumentParser(prog="logitgate serve"))


def parse_command_line(vllm_args: Sequence[str]) -> CommandLine:
    flags = _parse_explicit_flags(vllm_args)
    model = flags.get("model_tag") or flags.get("model")
    if not model:
        first_flag = " ".join(vllm_args[:1])
        raise ConfigError(f"vLLM's flags need a model: logitgate serve MODEL {first_flag}")
    if isinstance(flags.get("hf_token"), str):
        os.environ["HF_TOKEN"] = flags["hf_token"]
    keys = flags.get("api_key") or [os.environ.get("VLLM_API_KEY")]
    return CommandLine(
        _build_host_settings(model, flags), _build_server_settings(flags), tuple(filter(None, keys))
    )


def _parse_explicit_flags(vllm_args: Sequence[str]) -> dict[str, Any]:
    parser = create_parser()
    defaults = vars(parser.parse_args([""]))
    try:
        validate_parsed_serve_args(parser.parse_args(list(vllm_args)))
        # argparse sets no default for an attribute that the namespace already has.
        namespace = argparse.Namespace(**dict.fromkeys(defaults))
        parsed = vars(parser.parse_args(list(vllm_args), namespace))
    except (OSError, TypeError, ValueError, VLLMValidationError) as error:
        raise ConfigError(str(error).removeprefix("Error: ")) from error
    flags = {name: value for name, value in parsed.items() if value is not None}
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if name in REFUSED_FLAGS and value != defaults[name]:
            raise ConfigError(f"{flag} is refused: {REFUSED_FLAGS[name]}. Leave it out.")
        if name in ALLOWED_VALUES and value not in ALLOWED_VALUES[name]:
            supported = ", ".join(ALLOWED_VALUES[name])
            raise ConfigError(f"{flag} {value} is refused. The supported values are {supported}.")
    return flags


def _build_host_settings(model: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    handled = {*HOST_FLAGS, *SERVER_FLAGS, *SPECIAL_FLAGS, *IGNORED_FLAGS, *REFUSED_FLAGS}
    handled |= ALLOWED_VALUES.keys()
    engine_names = {field.name for field in dataclasses.fields(AsyncEngineArgs)} - handled
    engine_args = {name: value for name, value in flags.items() if name in engine_names}
    if engine_args.get("load_format") == "mistral":
        # Receipts and certificates cover the repository's Hugging Face copy of the weights.
        engine_args["load_format"] = "hf"
    host = {"served_names": [model]} | _rename_flags(flags, HOST_FLAGS)
    if host.get("context") == -1:
        host["context"] = None
    if host.get("tokenizer_mode") == "auto":
        del host["tokenizer_mode"]
    if "loras" in host:
        host["loras"] = {lora.name: _make_absolute(lora.path) for lora in flags["lora_modules"]}
    if "chat_template" in host:
        host["chat_template"] = _make_absolute(flags["chat_template"])
    return host | {
        "model": _make_absolute(model),
        "engine": engine_args,
        "api": {name: value for name, value in flags.items() if name in ApiOptions.model_fields},
    }


def _build_server_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    server = {name: value for name, value in _rename_flags(flags, SERVER_FLAGS).items() if value}
    if cors := _rename_flags(flags, CORS_FLAGS):
        server["cors"] = CorsConfig(**cors)
    return server


def _rename_flags(flags: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names[name]: value for name, value in flags.items() if name in names}


def _make_absolute(name: str) -> str:
    """A config's paths are relative to its file, and a flag's to the working directory."""
    return str(Path(name).absolute()) if "{" not in name and Path(name).exists() else name
