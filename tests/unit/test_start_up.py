"""Errors that stop a server before its engine starts."""

import asyncio
import json
from contextlib import closing
from types import SimpleNamespace as Fake

import pytest

from logitgate.clients import keys
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import LogitgateError
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.cli.check import check_config
from logitgate.server.config import AnswerConfig, CommandLine, ReviseConfig, load_config
from logitgate.server.engine import cores, environment
from logitgate.server.engine.layout import FrontendInfo
from logitgate.server.engine.messages import EngineSpec, WorkerSetup
from logitgate.server.errors import ConfigError, EngineError
from logitgate.server.hosts.answer import AnswerHost
from logitgate.server.hosts.loader import load_hosts
from logitgate.server.hosts.revise import ReviseHost
from logitgate.server.process import serve, supervisor
from logitgate.server.process.launch import find_free_port
from logitgate.server.process.source import ConfigSource
from logitgate.server.service import Service
from tests.support.servers import API_KEY, make_answer_config, write_config

ISSUER = {"issuer": "https://id.example", "audience": "a"}


@pytest.fixture(autouse=True)
def _state_directory_from_config(monkeypatch):
    monkeypatch.delenv("LOGITGATE_STATE_DIR")


def build_config(directory, **overrides):
    plain = {"hosts": {"a": make_answer_config("m")}, "state_dir": str(directory / "state")}
    return load_config(write_config(directory, **plain | overrides))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"callers": {"anonymous": {"key": API_KEY}}}, "callers.anonymous: .*reserved"),
        ({"api_keys": ["é" * 16]}, "ASCII"),
        ({"hosts": {"a": make_answer_config("m", tools={})}}, "need a tool_parser"),
        ({"api_keys_file": "empty"}, "holds no key"),
        ({"issuers": [ISSUER, ISSUER]}, "listed twice"),
        ({"issuers": [ISSUER | {"jwks": "empty"}]}, "Cannot read the JWKS"),
        ({"state_dir": "empty"}, "Cannot keep keys"),
        ({"ledger": f"postgresql://127.0.0.1:{find_free_port()}/log"}, "Cannot open the audit log"),
        ({"hosts": {"a": make_answer_config("m", {"hf_overrides": "yarn"})}}, "must be a table"),
    ],
)
def test_a_server_is_not_built_on_a_wrong_setting(tmp_path, overrides, cause):
    (tmp_path / "empty").write_text("# Nothing yet.\n")
    with pytest.raises(ConfigError, match=cause):
        Service(build_config(tmp_path, **overrides))


def test_configs_that_do_not_fit_the_command_line_are_refused(tmp_path):
    line = CommandLine({"model": "m"})
    with pytest.raises(ConfigError, match=r"is 'm', but hosts.answer.model is 'other'"):
        load_config(write_config(tmp_path, hosts={"answer": make_answer_config("other")}), line)
    with pytest.raises(ConfigError, match="hosts"):
        load_config(write_config(tmp_path, hosts=3), line)
    with pytest.raises(ConfigError, match="one TOML file"):
        ConfigSource.from_arguments(["a.toml", "b.toml"], [], {})


@pytest.mark.parametrize("spelling", ["symlink", "hub name", "environment"])
def test_a_policy_for_another_spelling_of_the_model_stops_the_start(
    tmp_path, monkeypatch, spelling
):
    model = tmp_path / "model"
    model.mkdir()
    (tmp_path / "link").symlink_to(model)
    other = str(tmp_path / "link") if spelling == "symlink" else "org/model"
    settings = {"hosts": {"support": make_answer_config(other, rule="false")}}
    if spelling == "environment":
        monkeypatch.setenv("LOGITGATE_HOSTS", json.dumps(settings.pop("hosts")))
    with pytest.raises(ConfigError, match=f"is '{model}', but hosts.support.model is '{other}'"):
        load_config(write_config(tmp_path, **settings), CommandLine({"model": str(model)}))


def test_a_file_with_no_answer_host_gets_one_and_flags_override_the_environment(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("LOGITGATE_HOSTS__ANSWER__CONTEXT", "128")
    monkeypatch.setenv("LOGITGATE_HOSTS__ANSWER__RULE", "false")
    command_line = CommandLine({"model": "m", "context": 256})
    path = write_config(tmp_path, hosts={"revise": {"kind": "revise", "model": "r"}})
    host = load_config(path, command_line).hosts["answer"]
    assert (host.model, host.context, host.rule) == ("m", 256, "false")
    path = write_config(tmp_path, hosts={"answer": {"kind": "revise", "model": "r"}})
    with pytest.raises(ConfigError, match="needs an answer host"):
        load_config(path, command_line)


def test_a_drop_in_check_accepts_a_policy_that_names_its_model(tmp_path, capsys):
    path = write_config(tmp_path, hosts={"support": make_answer_config("org/model", rule="true")})
    check_config(path, drop_in=True)
    assert "support: policy_sha256" in capsys.readouterr().out


def test_several_nodes_need_their_flags_one_engine_and_a_way_to_the_first(tmp_path):
    with pytest.raises(ConfigError, match="--nnodes"):
        supervisor.run_headless(build_config(tmp_path))
    spanning = {"nnodes": 2, "tensor_parallel_size": 2, "master_addr": ""}
    with pytest.raises(ConfigError, match="has one engine"):
        load_hosts(
            build_config(
                tmp_path,
                hosts={"a": make_answer_config("m", spanning), "b": make_answer_config("o")},
            )
        )
    with pytest.raises(ConfigError, match="no route to the first node"):
        environment._find_source_address("")


@pytest.mark.parametrize(
    ("engine_args", "error", "cause"),
    [
        ({"dtpye": "auto"}, ConfigError, "no argument dtpye"),
        ({"speculative_config": {"method": "ngram"}}, ConfigError, 'needs runner = "v2"'),
        ({"dtype": "float7"}, EngineError, "The engine of a did not start"),
    ],
)
def test_wrong_engine_arguments_are_named(dense, monkeypatch, engine_args, error, cause):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    with pytest.raises(error, match=cause):
        cores.connect_engine(
            cores.EngineNames("a", "a"),
            EngineSpec(dense, 64, engine_args, WorkerSetup(0)),
            FrontendInfo(),
        )


def test_lora_on_an_moe_is_refused_on_a_cpu(qwen36, qwen36_run):
    model, editor = {"model": str(qwen36)}, qwen36_run / "editor"
    for kind, config in (
        (AnswerHost, AnswerConfig(kind="answer", loras={"l": str(editor)}, **model)),
        (ReviseHost, ReviseConfig(kind="revise", editor=editor, adapter="live", **model)),
    ):
        with pytest.raises(ConfigError, match="cannot apply LoRA to an MoE"):
            kind("a", config, Checkpoint.fetch(config.model))


def test_a_certificate_that_cannot_be_used_stops_the_start(tmp_path):
    (tmp_path / "empty").touch()
    service = Service(build_config(tmp_path, tls_cert_file="empty", tls_key_file="empty"))
    with closing(service.audit_log), pytest.raises(ConfigError, match="TLS certificate"):
        asyncio.run(serve._run_service(service, None, Fake(signalled=asyncio.Event())))


def test_a_new_signing_key_or_log_needs_a_restart_and_an_early_request_has_no_policy(tmp_path):
    key = tmp_path / "key.pem"
    keys.create_key_pair(key)
    url = tmp_path / "url"
    url.write_text("postgresql://127.0.0.1/log")
    service = Service(build_config(tmp_path, signing_key_file="key.pem"))
    with closing(service.audit_log):
        with pytest.raises(RequestError, match="was not ready"):
            service.snapshot.get_policy("a")
        keys.create_key_pair(tmp_path / "new.pem")
        (tmp_path / "new.pem").replace(key)
        moved = service.config.model_copy(update={"ledger_file": url})
        assert {"signing_key_file", "ledger"} <= set(service.prepare_reload(moved)[1])


def test_an_http_process_exits_if_it_cannot_start_or_its_parent_has_gone(tmp_path, monkeypatch):
    def load_invalid_config():
        raise ConfigError("It is wrong.")

    monkeypatch.setattr(serve, "_initialize_process", lambda: None)
    with pytest.raises(SystemExit, match="2"):
        serve._run_frontend(
            Fake(path=None, load_config=load_invalid_config), None, FrontendInfo(), tmp_path
        )
    monkeypatch.setattr("multiprocessing.parent_process", lambda: Fake(is_alive=lambda: False))
    with pytest.raises(EngineError, match="parent process has exited"):
        asyncio.run(serve._monitor_health(None, Fake(should_exit=False)))


@pytest.mark.parametrize("name", ["signing_key_file", "ledger_file"])
def test_a_check_reads_the_files_that_a_start_would(tmp_path, name):
    build_config(tmp_path, **{name: "none"})
    with pytest.raises(LogitgateError, match="Cannot read"):
        check_config(str(tmp_path / "config.toml"))
