"""`vllm serve`'s command line, as far as it can be checked with no engine."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest
import safetensors.torch
import torch
from vllm import AsyncEngineArgs

from logitgate.gate.adapter import CONFIG_FILE, WEIGHTS_FILE, Adapter
from logitgate.gate.errors import ArtifactError
from logitgate.server.auth.callers import Authenticator
from logitgate.server.config import ApiOptions
from logitgate.server.engine import flags
from logitgate.server.errors import ConfigError
from logitgate.server.process.source import ConfigSource
from tests.support.servers import ROOT, make_answer_config, write_config

FORWARDED_FLAGS = set((Path(__file__).parent / "engine_flags.txt").read_text().split())


@pytest.fixture(autouse=True)
def _reuse_parser(monkeypatch, parser):
    monkeypatch.setattr(flags, "create_parser", lambda: parser)
    monkeypatch.setattr("logitgate.server.process.source.import_vllm", lambda: None)


@pytest.fixture(scope="module")
def parser():
    return flags.create_parser()


def load_command_line(line, *configs):
    return ConfigSource.from_arguments(configs, shlex.split(line), {}).load_config()


def test_each_of_vllms_flags_is_served_or_has_a_reason(parser):
    handled = {
        *flags.HOST_FLAGS,
        *flags.SERVER_FLAGS,
        *flags.CORS_FLAGS,
        *flags.SPECIAL_FLAGS,
        *flags.ALLOWED_VALUES,
    }
    handled |= {*ApiOptions.model_fields, *flags.IGNORED_FLAGS, *flags.REFUSED_FLAGS}
    assert vars(parser.parse_args(["m"])).keys() == handled | FORWARDED_FLAGS
    assert {
        field.name for field in dataclasses.fields(AsyncEngineArgs)
    } - handled >= FORWARDED_FLAGS
    listed = set(re.findall(r"`--([\w-]+)", (ROOT / "docs/switching.md").read_text()))
    assert {
        name.replace("_", "-") for name in [*flags.REFUSED_FLAGS, *flags.IGNORED_FLAGS]
    } <= listed


def test_flags_become_a_host_and_keep_vllms_defaults():
    config = load_command_line(
        "org/Model -tp 2 --max_model_len 8k --api-key token-abc123 -cc.mode=0 --port 81"
    )
    (host,) = config.hosts.values()
    assert (host.model, host.served_names, host.context) == ("org/Model", ["org/Model"], 8000)
    assert host.engine.keys() == {"tensor_parallel_size", "compilation_config", "generation_config"}
    assert (host.engine["generation_config"], host.chat_template_kwargs) == ("auto", {})
    assert (config.bind, config.port, config.cors.origins) == ("0.0.0.0", 81, ["*"])
    assert not Authenticator(config, b"").keyless


def test_the_flags_of_mistrals_and_deepseeks_recipes_reach_the_host():
    line = "m --tokenizer_mode mistral --config_format mistral --load_format mistral"
    host = load_command_line(line).hosts["answer"]
    assert host.tokenizer_mode == "mistral"
    assert host.engine == {"generation_config": "auto", "load_format": "hf"}
    host = load_command_line("m --tokenizer-mode deepseek_v4 --trust-remote-code").hosts["answer"]
    assert (host.tokenizer_mode, host.engine["trust_remote_code"]) == ("deepseek_v4", True)
    assert load_command_line("m --tokenizer-mode auto").hosts["answer"].tokenizer_mode == "hf"


def test_with_no_key_it_stays_on_loopback_unless_the_operator_opts_in(monkeypatch):
    assert (load_command_line("m").bind, load_command_line("m").cors.origins) == ("127.0.0.1", [])
    with pytest.raises(ConfigError, match="LOGITGATE_ALLOW_KEYLESS=true"):
        Authenticator(load_command_line("m --host 0.0.0.0"), b"")
    monkeypatch.setenv("LOGITGATE_ALLOW_KEYLESS", "true")
    assert Authenticator(load_command_line("m --host 0.0.0.0"), b"").keyless
    monkeypatch.setenv("VLLM_API_KEY", "abc")
    assert (load_command_line("m").keyless, load_command_line("m").bind) == (False, "0.0.0.0")


def test_a_toml_file_adds_the_policy_and_a_yaml_file_is_vllms(tmp_path, monkeypatch):
    hosts = {
        "support": {"kind": "answer", "rule": "true", "context": 99},
        "other": make_answer_config("o"),
    }
    hosts["second"] = {"kind": "answer"}
    yaml = tmp_path / "vllm.yaml"
    yaml.write_text("model: m\nmax-model-len: 512\nport: 6379\n")
    monkeypatch.setenv("LOGITGATE_CONFIG", write_config(tmp_path, hosts=hosts))
    config = load_command_line("--served-model-name A second", str(yaml))
    summaries = {name: (h.model, h.context, h.served_names) for name, h in config.hosts.items()}
    assert summaries == {
        "support": ("m", 512, ["A"]),
        "other": ("o", 512, []),
        "second": ("m", 512, ["second"]),
    }
    assert (config.hosts["support"].rule, config.port) == ("true", 6379)


def test_a_host_that_names_the_same_model_is_the_one_that_its_callers_reach(tmp_path):
    config = load_command_line(
        "org/m",
        write_config(tmp_path, hosts={"support": make_answer_config("org/m", rule="false")}),
    )
    assert [(host.served_names, host.rule) for host in config.hosts.values()] == [
        (["org/m"], "false")
    ]


def test_the_images_preset_is_ignored_when_a_model_is_given(monkeypatch):
    monkeypatch.setenv("LOGITGATE_CONFIG", "gpu")
    assert [host.model for host in load_command_line("--model m").hosts.values()] == ["m"]
    assert len(load_command_line("").hosts) == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m --middleware a.b", "--middleware is refused: it would bypass the gate"),
        ("m --trust-request-chat-template", "--trust-request-chat-template is refused"),
        ("m --enable-log-requests", "the log holds no prompts"),
        ("m --runner pooling", "--runner pooling is refused"),
        ("m --tokenizer-mode inkling", "The supported values are auto, hf, mistral, deepseek_v32"),
        ("m --tokenizer-mode mistral --chat-template {{x}}", "takes no chat_template"),
        ("m --reasoning-parser-plugin a.py", "built-in parsers"),
        ("m --hf-overrides.logit_scale 9", "sets logit_scale"),
        ("m --enable-auto-tool-choice", "requires --tool-call-parser"),
        ("m --chat-template examples/missing.jinja", "examples/missing.jinja"),
        ("--dtype auto", "need a model"),
    ],
)
def test_a_flag_that_is_not_served_is_refused_by_name(line, cause):
    with pytest.raises(ConfigError, match=cause):
        load_command_line(line)


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.lora_A.weight",
        "lm_head.weight",
        "model.embed_tokens.lora_embedding_A",
        "model.norm.weight",
    ],
)
def test_an_adapter_that_touches_the_head_is_refused(tmp_path, name):
    (tmp_path / CONFIG_FILE).write_text('{"r": 4}')
    safetensors.torch.save_file(
        {f"base_model.model.{name}": torch.zeros(1)}, tmp_path / WEIGHTS_FILE
    )
    with pytest.raises(ArtifactError, match=name):
        Adapter.open(tmp_path)
