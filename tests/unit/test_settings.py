import asyncio
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from logitgate.clients.commands.common import find_key
from logitgate.server.auth.callers import Authenticator
from logitgate.server.config import load_config
from logitgate.server.errors import ConfigError
from tests.support.servers import API_KEY, make_answer_config, make_revise_config, write_config


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prot": 1}, "prot: unknown field"),
        ({"hosts": {"a": make_answer_config("m", gian=3)}}, "gian: unknown field"),
        ({"hosts": {"a": make_answer_config("m", gain=0)}}, "gain"),
        ({"hosts": {"a": make_answer_config("m", condition="signed")}}, "grant_keys"),
        (
            {
                "hosts": {
                    "a": make_revise_config(
                        "m", Path(), {"speculative_config": {"method": "ngram"}}
                    )
                }
            },
            "speculative",
        ),
        ({"hosts": {"a": make_answer_config("m", {"load_format": "mistral"})}}, "Hugging Face"),
        ({"hosts": {"a": make_answer_config("m", {"trust_remote_code": "no"})}}, "true or false"),
        ({"api_keys_file": "~nobody-at-all/k"}, "unknown user 'nobody-at-all'"),
        ({"hosts": {"a": make_answer_config("~nobody-at-all/m")}}, "unknown user 'nobody-at-all'"),
        ({"callers": {"a": {"role": "monitor"}}}, "either key_file or key"),
        ({"issuers": [{"issuer": "i", "audience": "a", "jwks": "http://id.example/k"}]}, "https"),
        (
            {"hosts": {"a": make_answer_config("m", {"enable_batch_sharded_sampling": True})}},
            "sharded",
        ),
        ({"hosts": {"a": make_answer_config("m", {"enable_elastic_ep": True})}}, "lack the gate"),
        (
            {"hosts": {"a": make_answer_config("m", {"hf_overrides": {"logit_scale": 9}})}},
            "sets logit_scale",
        ),
        (
            {
                "hosts": {
                    "a": make_answer_config("m", served_names=["b"]),
                    "b": make_answer_config("m"),
                }
            },
            "both serve b",
        ),
        ({"hosts": {"a": make_answer_config("m", loras={"a": "x"})}}, "a host and of an adapter"),
        (
            {"hosts": {"a": make_answer_config("m", chat_template="no.jinja")}},
            "cannot read .*no.jinja",
        ),
        ({"issuers": [{"issuer": "http://id.example", "audience": "a"}]}, "with no jwks"),
        (
            {"hosts": {"a": make_answer_config("m", {"worker_extension_cls": "x"})}},
            "set by logitgate",
        ),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config(write_config(tmp_path, **{"hosts": {"a": make_answer_config("m")}} | settings))


def test_an_override_of_a_later_host_does_not_make_it_the_default(monkeypatch):
    monkeypatch.setenv("LOGITGATE_HOSTS__BANKING__MAX_TOKENS", "96")
    hosts = load_config("cpu").hosts
    assert (list(hosts), hosts["banking"].max_tokens) == (["answer", "banking", "revise"], 96)


def test_the_environment_overrides_one_value_and_paths_follow_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITGATE_HOSTS__A__GAIN", "32")
    monkeypatch.setenv("LOGITGATE_HOSTS__A__ENGINE__TENSOR_PARALLEL_SIZE", "2")
    (tmp_path / "local").mkdir()
    host = load_config(
        write_config(tmp_path, hosts={"a": make_answer_config("local", gate="g")})
    ).hosts["a"]
    assert (host.gain, host.model, host.gate) == (32, str(tmp_path / "local"), tmp_path / "g")
    assert (host.engine["tensor_parallel_size"], host.engine["dtype"]) == (2, "float32")


def test_the_audit_key_is_private_and_the_cli_sends_it_to_loopback_only(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITGATE_STATE_DIR", str(tmp_path))
    callers = Authenticator(load_config("cpu"), b"")
    assert stat.S_IMODE((tmp_path / "audit.key").stat().st_mode) == 0o600
    assert asyncio.run(
        callers.identify_caller(find_key("http://127.0.0.1:8000", None, audit=True))
    ).is_auditor
    assert not asyncio.run(callers.identify_caller("")).is_auditor
    assert find_key("http://elsewhere.example", None, audit=True) is None
    assert find_key("http://127.0.0.1:8000", None, audit=False) is None


def test_an_api_key_cannot_be_the_audit_key(tmp_path):
    config = write_config(
        tmp_path, hosts={"a": make_answer_config("m")}, api_keys=[API_KEY], audit_key=API_KEY
    )
    with pytest.raises(ConfigError, match="also an API key"):
        Authenticator(load_config(config), b"")


def test_two_callers_cannot_share_a_key(tmp_path):
    config = write_config(
        tmp_path, hosts={"a": make_answer_config("m")}, callers={n: {"key": API_KEY} for n in "ab"}
    )
    with pytest.raises(ConfigError, match="a and b have the same key"):
        Authenticator(load_config(config), b"")


def test_commands_that_run_no_model_import_neither_torch_nor_vllm():
    code = "import sys, logitgate.server.cli, logitgate.server.process.serve\n"
    code += "print({'torch', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_what_kubernetes_sets_for_a_service_of_the_same_name_is_ignored(monkeypatch):
    link = "tcp://10.96.0.7:8000"
    for name in ("LOGITGATE_PORT", "LOGITGATE_PORT_8000_TCP", "LOGITGATE_LEDGER_PORT", "VLLM_PORT"):
        monkeypatch.setenv(name, link)
    monkeypatch.setenv("LOGITGATE_SERVICE_HOST", "10.96.0.7")
    assert load_config("cpu").port == 8000
    assert "VLLM_PORT" not in os.environ


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LOGITGATE_PORT", "http"),
        ("LOGITGATE_API_KEYS", "a,b"),
        ("LOGITGATE_HOSTS__ANSWER__GAIN", "-1"),
    ],
)
def test_an_error_names_the_variable_that_caused_it(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=name) as raised:
        load_config("cpu")
    assert "cpu" not in str(raised.value)
