"""The reader's files, binding, settings and limits. No engine runs."""

import asyncio
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Fake

import pytest
import torch
import transformers

from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import ArtifactError
from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.screen import truncation, windows
from logitgate.gate.screen.loading import load_screen
from logitgate.server.config import Config, ReaderConfig, load_config
from logitgate.server.config.reader import DEFAULT_REVISION
from logitgate.server.engine import hardware, settings
from logitgate.server.engine.layout import FrontendInfo
from logitgate.server.errors import ConfigError, EngineError
from logitgate.server.metrics import Metrics
from logitgate.server.policy.check import build_offline_policies
from logitgate.server.policy.conversation import Turn
from logitgate.server.policy.judges.judge import JudgeResources, PolicyInput
from logitgate.server.policy.policy import Policy
from logitgate.server.reader.loading import needs_reader
from logitgate.server.reader.reader import Reader
from logitgate.server.reader.scorer import TokenScorer
from logitgate.server.reader.token_states import read_token_states
from logitgate.server.request_context import Caller
from tests.support import screens
from tests.support.servers import make_answer_config, write_config

MISSING_READER = {"model": "/no/such/reader"}


def make_config(screen, reader=MISSING_READER, **fields):
    host = make_answer_config("m", screens=[{"path": str(screen), **fields}])
    return Config(hosts={"a": host}, reader=reader)


def get_reader_sha256(source, **fields):
    return screens.load_test_reader(source, **fields).binding["reader_sha256"]


def test_the_binding_follows_the_weights_in_use_and_the_prompt_but_not_the_dtype_or_path(
    reader_source, tmp_path, monkeypatch
):
    def save_edited_copy(layer_index):
        directory = shutil.copytree(reader_source, tmp_path / str(layer_index))
        model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
        model.model.layers[layer_index].self_attn.q_proj.weight.data[0, 0] += 1
        model.save_pretrained(directory)
        return directory

    original = get_reader_sha256(reader_source)
    assert get_reader_sha256(save_edited_copy(screens.READER_LAYERS)) == original
    assert get_reader_sha256(save_edited_copy(screens.READER_LAYERS - 1)) != original
    assert get_reader_sha256(reader_source, layers=1) != original
    for name, value in (("PROMPT_PREFIX", "text:"), ("normalize_text", str.lower)):
        with monkeypatch.context() as patch:
            patch.setattr(windows, name, value)
            assert get_reader_sha256(reader_source) != original


def test_a_screen_of_another_reader_is_refused_with_the_settings_that_it_needs(
    reader_source, token_screen, monkeypatch
):
    screen = load_screen(token_screen)
    screens.load_test_reader(reader_source).check_screen(screen, token_screen)
    with pytest.raises(ArtifactError, match=r"needs a \[reader\] .* layers = 2, .* layers = 1"):
        screens.load_test_reader(reader_source, layers=1).check_screen(screen, token_screen)
    monkeypatch.setattr(windows, "PROMPT_PREFIX", "text:")
    with pytest.raises(ArtifactError, match="another revision"):
        screens.load_test_reader(reader_source).check_screen(screen, token_screen)


def test_servers_that_start_at_once_write_one_copy_and_repair_an_unfinished_one(
    reader_source, tmp_path, monkeypatch
):
    monkeypatch.setenv("LOGITGATE_CACHE_DIR", str(tmp_path))
    written_names, write_atomic = [], truncation.write_atomic

    def record_write(path, data):
        written_names.append(path.name)
        write_atomic(path, data)

    def save_copy(_):
        return truncation.save_truncated_copy(Checkpoint.fetch(str(reader_source)), 2)

    monkeypatch.setattr(truncation, "write_atomic", record_write)
    with ThreadPoolExecutor(4) as threads:
        (directory,) = set(threads.map(save_copy, range(4)))
    assert written_names.count("model.safetensors") == 1
    expected_weights = (directory / "model.safetensors").read_bytes()
    (directory / written_names[-1]).unlink()
    (directory / "model.safetensors").write_bytes(b"unfinished")
    assert (save_copy(None) / "model.safetensors").read_bytes() == expected_weights


@pytest.mark.parametrize(
    ("config_fields", "cause"),
    [
        ({"num_hidden_layers": 1}, "layers is 2, but .* has 1"),
        ({"model_type": "gemma3"}, "cannot be a reader"),
        ({"quantization_config": {}}, "cannot be a reader"),
        ({}, "lacks tokenizer.json"),
    ],
)
def test_a_model_that_cannot_be_truncated_is_refused(reader_source, tmp_path, config_fields, cause):
    path = shutil.copytree(reader_source, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config_fields))
    path.with_name("tokenizer.json").unlink()
    with pytest.raises(ConfigError, match=f"reader: .*{cause}"):
        screens.load_test_reader(path.parent)


def test_only_the_default_model_has_a_pinned_revision(monkeypatch):
    monkeypatch.setattr(Checkpoint, "fetch", lambda model, revision, _: revision)
    assert ReaderConfig(layers=2).fetch_checkpoint() == DEFAULT_REVISION
    assert ReaderConfig(revision="main").fetch_checkpoint() == "main"
    assert ReaderConfig(model="other/model").fetch_checkpoint() is None


@pytest.mark.parametrize("name", ["tensor_parallel_size", "pooler_config", "max_model_len"])
def test_an_engine_argument_that_would_break_the_reader_is_refused(tmp_path, name):
    path = write_config(
        tmp_path, hosts={"a": make_answer_config("m")}, reader={"engine": {name: 2}}
    )
    with pytest.raises(ConfigError, match=f"reader.engine: {name}"):
        load_config(path)


def test_only_a_token_screen_needs_the_reader(token_screen, numbers_screen, tmp_path):
    configs = map(make_config, [token_screen, numbers_screen, tmp_path / "missing"])
    assert [needs_reader(config.hosts.values()) for config in configs] == [True, False, False]


def test_a_policy_is_hashed_without_the_reader_or_its_libraries(token_screen):
    config = make_config(token_screen, runs_on="gone", skim=False)
    assert build_offline_policies(config)["a"].terms["judges"][-1]["name"] == token_screen.name
    probe = (
        "import sys, logitgate.server.cli, logitgate.server.service;"
        "print(sys.modules.keys() & {'torch', 'tokenizers', 'disarm', 'regex'})"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "set()\n"


def test_the_reader_fits_beside_a_host_that_takes_vllms_default_share_of_a_gpu(monkeypatch):
    def make_checkpoint(gigabytes):
        shard = Fake(stat=lambda: Fake(st_size=gigabytes * 1e9))
        return Fake(name="m", is_moe=False, shards=[shard], text_config={"vocab_size": 100_000})

    monkeypatch.setattr(settings, "is_gpu_build", lambda: True)
    loads = [(make_checkpoint(0.46), settings.resolve_reader_args({})), (make_checkpoint(8), {})]
    hardware.check_gpus(loads, [hardware.GpuInfo(22.5 * hardware.GIB, 22.5 * hardware.GIB)])
    with pytest.raises(ConfigError, match="beside the other hosts"):
        hardware.check_gpus(loads, [hardware.GpuInfo(14.5 * hardware.GIB, 14.5 * hardware.GIB)])


def evaluate_text(reader_source, token_screen, text, compute_states, context_length=512):
    """Return the verdict on a user's `text`, from a reader whose engine is a stand-in."""
    config = make_config(token_screen, screens.make_reader_config(reader_source))
    reader = Reader(config, FrontendInfo(), Metrics())
    reader.engine = Fake(max_step_tokens=512, compute_states=compute_states)
    resources = JudgeResources(
        None, lambda screen, _: TokenScorer(screen, reader, lambda: context_length)
    )
    policy = Policy.from_config("a", config.hosts["a"], resources)
    policy_input = PolicyInput(Caller("c"), conversation=(Turn("user", text),))
    (result,) = asyncio.run(policy.evaluate_stage("request", policy_input))
    return result.verdict


async def compute_zero_states(token_ids, _):
    return torch.zeros(len(token_ids), screens.READER_WIDTH).numpy()


@pytest.mark.parametrize(
    ("text", "unit"),
    [("a " * 2**17 + "a", "bytes"), ("\ufdfa" * 8000, "bytes"), ("1" * 2**17, "tokens")],
    ids=["ascii", "expanding", "digits"],
)
def test_text_over_the_limit_is_refused_unread_unless_the_context_is_as_long(
    reader_source, token_screen, text, unit
):
    with pytest.raises(RequestError, match=f"{unit} of new text") as refused:
        evaluate_text(reader_source, token_screen, text, None)
    assert refused.value.code == "context_exceeded"
    assert evaluate_text(reader_source, token_screen, text, compute_zero_states, 2**17).allow


def test_100_kb_of_single_byte_tokens_are_read_a_few_windows_at_a_time(reader_source, token_screen):
    running_windows, running_counts = [], []

    async def compute_states(token_ids, queue_id):
        running_windows.append(token_ids)
        await asyncio.sleep(0)
        running_counts.append(len(running_windows))
        return await compute_zero_states(running_windows.pop(running_windows.index(token_ids)), "")

    assert evaluate_text(reader_source, token_screen, "1" * 102_400, compute_states).allow
    assert len(running_counts) > 102_400 / windows.WINDOW_TOKENS
    assert 4 <= max(running_counts) <= 8


def test_a_reader_that_fails_or_returns_nan_denies(reader_source, token_screen):
    async def raise_engine_error(*_):
        raise RequestError("engine_failed", "The engine stopped.")

    async def compute_nan_states(*arguments):
        return await compute_zero_states(*arguments) * float("nan")

    for compute_states in (raise_engine_error, compute_nan_states):
        verdict = evaluate_text(reader_source, token_screen, "1 2 3", compute_states)
        assert (verdict.allow, verdict.reason) == (False, "failed:error")


def test_requests_share_one_slow_start_and_a_failed_start_is_reported_and_retried(token_screen):
    async def run_scenario():
        reader = Reader(make_config(token_screen), FrontendInfo(), Metrics())
        may_finish, start_count = asyncio.Event(), 0

        async def connect_slowly():
            nonlocal start_count
            start_count += 1
            await may_finish.wait()
            raise EngineError("No memory.")

        async def get_error(request_timeout):
            with pytest.raises(RequestError) as refused:
                await read_token_states(reader, [["a"]], "c", request_timeout)
            return refused.value

        reader._connect_engine = connect_slowly
        assert [(await get_error(0.01)).code for _ in range(2)] == ["not_ready"] * 2
        may_finish.set()
        assert (str(await get_error(60)), start_count) == (
            "The reader did not start. No memory.",
            1,
        )
        del reader._connect_engine
        assert "/no/such/reader" in str(await get_error(60))

    asyncio.run(run_scenario())
