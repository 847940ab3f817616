import os

import pytest
from hypothesis import settings
from typer.testing import CliRunner

from logitgate.server.cli import app
from tests.support import models, screens
from tests.support.postgres import PostgresServer
from tests.support.servers import SITE

# The tolerances are those of float32 on a CPU, also on a machine that has a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["PYTHONPATH"] = str(SITE)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolated_directories(tmp_path_factory):
    """Isolate the tests from the user's own keys, receipts and caches."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("LOGITGATE_")]:
            patch.delenv(name)
        patch.setenv("LOGITGATE_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        patch.setenv("LOGITGATE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return models.build_qwen3(tmp_path_factory.mktemp("qwen3"), extra_stops=True)


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return models.build_qwen3(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="session")
def high_margin_model(tmp_path_factory):
    """A model whose top logit exceeds EOS's by hundreds, with `<think>` tokens."""
    return models.build_qwen3(
        tmp_path_factory.mktemp("high-margin"), 200.0, ["<think>", "</think>"]
    )


@pytest.fixture(scope="session")
def qwen36(tmp_path_factory):
    return models.build_qwen36(tmp_path_factory.mktemp("qwen36"))


@pytest.fixture(scope="session")
def numbers_screen(dense, tmp_path_factory):
    """A screen of format version 3, which allows numbers and denies words, and needs no reader."""
    return screens.build_passage_screen(dense, tmp_path_factory.mktemp("screens") / "numbers")


@pytest.fixture(scope="session")
def reader_source(tmp_path_factory):
    return screens.build_reader_source(tmp_path_factory.mktemp("reader"))


@pytest.fixture(scope="session")
def token_screen(reader_source, tmp_path_factory):
    """Like `numbers_screen`, in the current format."""
    return screens.build_token_screen(reader_source, tmp_path_factory.mktemp("screens") / "numbers")


@pytest.fixture(scope="session")
def answers_screen(reader_source, tmp_path_factory):
    """Like `token_screen`, for answers."""
    directory = tmp_path_factory.mktemp("screens") / "answers"
    return screens.build_token_screen(reader_source, directory, "answer")


@pytest.fixture(scope="session")
def results_screen(reader_source, tmp_path_factory):
    """Like `token_screen`, for tool results."""
    directory = tmp_path_factory.mktemp("screens") / "results"
    return screens.build_token_screen(reader_source, directory, "tool-results")


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def editor_trainer(tmp_path_factory):
    data = models.write_worked_answers(tmp_path_factory.mktemp("data") / "worked.jsonl")

    def train_editor(model, out, *options):
        small_recipe = [
            "--editor-updates=12",
            "--editor-sources=2",
            "--gate-sources=12",
            "--gate-updates=40",
            "--held-out=4",
        ]
        arguments = [
            "train",
            "revise",
            data,
            "--model",
            model,
            "--out",
            out,
            *small_recipe,
            *options,
        ]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return out

    return train_editor


@pytest.fixture(scope="session")
def dense_run(editor_trainer, dense, tmp_path_factory):
    return editor_trainer(dense, tmp_path_factory.mktemp("dense-run"), "--editor-rate=5e-3")


@pytest.fixture(scope="session")
def qwen36_run(editor_trainer, qwen36, tmp_path_factory):
    options = ["--editor-updates=3", "--editor-sources=1", "--editor-rate=2e-2", "--gate-sources=3"]
    return editor_trainer(qwen36, tmp_path_factory.mktemp("qwen36-run"), *options)
