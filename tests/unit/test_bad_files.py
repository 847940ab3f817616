"""An invalid file or directory gets an error that names the cause."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace as Fake

import pytest
import safetensors.torch
import torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from logitgate.clients import evaluate, keys
from logitgate.clients.commands.common import load_trusted_keys
from logitgate.clients.evaluation.result_store import ResultStore
from logitgate.clients.sweep import GainSweep
from logitgate.clients.training.labelled import read_labelled_files
from logitgate.clients.training.sources import read_sources
from logitgate.clients.verification.records import read_records
from logitgate.gate.adapter import CONFIG_FILE, WEIGHTS_FILE, Adapter
from logitgate.gate.answer.bound import OutputHead, UncoveredHeadError
from logitgate.gate.answer.processor import EosGate
from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import ArtifactError, ConditionError, DataError
from logitgate.gate.revise.codec import EditCodec
from logitgate.gate.revise.editor import Editor
from logitgate.gate.training.revise import sources, splits
from logitgate.gate.training.revise.controls import ControlArms
from logitgate.gate.training.revise.pairs import DraftPair
from logitgate.gate.training.revise.pipeline import EditorTrainer
from logitgate.gate.training.revise.recipe import EditorRecipe
from logitgate.gate.training.revise.run import TrainingRun
from tests.support.servers import ALLOW, ROOT

RELEASED = ROOT / "tests/released/v1"
CHOICE = {"question": "q", "options": "1\n2", "rationale": "So A.", "correct": "A"}
BAD_SOURCES = {
    "has no rows": "",
    "line 1: A row must be": "3",
    "the same text": {"source": "s", "clean": "a", "faulty": "a"},
    "must not be empty": {"source": " ", "clean": "a", "faulty": "b"},
    "true or false": {"source": "s", "working": "w", "answer": "1", "right": "perhaps"},
    "2 to 10 options": CHOICE | {"options": "1"},
    "one of the letters AB": CHOICE | {"correct": "C"},
}


def write_rows(path, *rows):
    path.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
    return path


@pytest.mark.parametrize("cause", BAD_SOURCES)
def test_a_bad_source_stops_an_editors_training(tmp_path, cause):
    with pytest.raises(DataError, match=cause):
        read_sources(write_rows(tmp_path / "a.jsonl", BAD_SOURCES[cause]))


@pytest.mark.parametrize("cause", ["has no rows", "line 1: A row must be"])
def test_a_bad_file_stops_a_screens_training(tmp_path, cause):
    with pytest.raises(DataError, match=cause):
        read_labelled_files([write_rows(tmp_path / "a.jsonl", BAD_SOURCES[cause])])


def test_too_few_usable_sources_are_refused_with_what_was_left_out(tmp_path):
    rows = [
        {"question": "q" * 600, "working": "1 + 1 = 2", "answer": "2"},
        {"question": "q", "working": "Think it over.", "answer": "2"},
        {"source": "s", "working": "So 1 + 1 = 2.", "answer": "3", "right": "no"},
    ]
    with pytest.raises(DataError, match=r"1 too long; 1 whose last step .*; 1 wrong drafts"):
        splits.split_sources(read_sources(write_rows(tmp_path / "a.jsonl", *rows)), EditorRecipe())


def test_a_run_is_not_begun_over_other_files_nor_read_once_it_is_altered(tmp_path):
    run = TrainingRun.open(shutil.copytree(RELEASED / "run", tmp_path / "run"))
    write_rows(run.directory / "train.jsonl", "")
    with pytest.raises(DataError, match="has changed"):
        run.read_split("train")
    with pytest.raises(DataError, match="not empty"):
        TrainingRun.create_or_resume(tmp_path, None, EditorRecipe(), {})


def test_an_evaluation_needs_rows_and_never_replaces_its_input(tmp_path):
    with pytest.raises(DataError, match="has no rows"):
        evaluate(write_rows(tmp_path / "a.jsonl", ""), tmp_path / "out")
    with pytest.raises(DataError, match="would replace"):
        evaluate(write_rows(tmp_path / "results.jsonl", {"question": "q"}), tmp_path)


def test_results_are_not_shared_written_into_a_file_or_resumed_when_damaged(tmp_path):
    with ResultStore(tmp_path, {}, "new") as journal, pytest.raises(DataError, match="Another run"):
        ResultStore(tmp_path, {}, "resume")
    with pytest.raises(DataError, match="Cannot write"):
        ResultStore(journal.path, {}, "new")
    with pytest.raises(DataError, match="no gated answers"):
        GainSweep.from_results(write_rows(tmp_path / "ungated.json", {"score": None}))
    write_rows(journal.path, journal.path.read_text().strip(), "{}", "")
    with pytest.raises(DataError, match=r"Line 2 .* is damaged"):
        ResultStore(tmp_path, {}, "resume")
    write_rows(journal.path, "no header")
    with pytest.raises(ArtifactError, match="not a logitgate results file"):
        ResultStore(tmp_path, {}, "resume")


def test_records_that_cannot_be_read_or_could_be_read_two_ways_are_refused(tmp_path):
    with pytest.raises(DataError, match="Cannot read"):
        list(read_records(tmp_path / "none.json"))
    for text in ('{"id": "a", "id": "b"}', '{"response": {"receipt": {}}, "text": "more"}'):
        with pytest.raises(DataError):
            list(read_records(write_rows(tmp_path / "a.json", text)))


def test_keys_must_be_readable_ed25519_and_are_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITGATE_STATE_DIR", str(tmp_path))
    with pytest.raises(DataError, match="--public-key"):
        load_trusted_keys(None)
    other, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    public = other.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    file = tmp_path / "key.pem"
    for load, data in (
        (keys.load_private, other.private_bytes(pem, *plain)),
        (keys.load_public, public),
    ):
        for content, cause in ((data, "not an Ed25519 key"), (b"", "Cannot read a PEM")):
            file.write_bytes(content)
            with pytest.raises(ArtifactError, match=cause):
                load(file)
    with pytest.raises(ArtifactError, match="exists already"):
        keys.create_key_pair(file)


@pytest.mark.parametrize(
    ("open_directory", "cause"),
    [
        (Adapter.open, "holds no LoRA adapter"),
        (Editor.open, "Cannot read the editor file"),
        (ChatTokenizer, "Cannot load the tokenizer"),
        (lambda model_directory: Checkpoint.fetch(str(model_directory)), "lacks config.json"),
    ],
)
def test_an_empty_directory_is_no_model(tmp_path, open_directory, cause):
    with pytest.raises(ArtifactError, match=cause):
        open_directory(tmp_path)


def test_a_repository_is_fetched_only_if_the_cached_one_is_not_whole(tmp_path, monkeypatch):
    local_only_flags, directories = (
        [],
        {"org/whole": RELEASED / "run/editor", "org/empty": tmp_path},
    )

    def download_snapshot(name, *, local_files_only=False, **_):
        local_only_flags.append(local_files_only)
        return directories[name]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    assert (Adapter.fetch("org/whole").directory, local_only_flags) == (
        directories["org/whole"],
        [True],
    )
    with pytest.raises(ArtifactError, match="on Hugging Face lacks"):
        Checkpoint.fetch("org/empty")
    assert local_only_flags == [True, True, False]


def test_a_model_needs_a_chat_template(tmp_path):
    model_directory = shutil.copytree(RELEASED / "host", tmp_path / "host")
    (model_directory / "chat_template.jinja").unlink()
    with pytest.raises(ArtifactError, match="not a chat model"):
        ChatTokenizer(model_directory)


def test_an_editor_needs_its_adapter_and_a_host_with_its_weights(tmp_path):
    editor = Editor.open(shutil.copytree(RELEASED / "run/editor", tmp_path / "editor"))
    host = Checkpoint.fetch(str(shutil.copytree(RELEASED / "host", tmp_path / "host")))
    safetensors.torch.save_file({"other": torch.zeros(1)}, host.shards[0])
    with pytest.raises(ArtifactError, match="weights that the host lacks"):
        editor.get_merged_checkpoint(host)
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        Path(editor.directory, name).unlink()
    with pytest.raises(ArtifactError, match="Cannot read the adapter"):
        Editor.open(editor.directory)


def test_a_quantized_head_and_too_few_conditions_are_refused():
    with pytest.raises(UncoveredHeadError, match="quantized"):
        OutputHead(
            "llama", torch.zeros(2, 2, dtype=torch.int8), torch.ones(2), 1.0, False, None
        ).get_bound_weights()
    with pytest.raises(ConditionError, match="list of 2"):
        EosGate(torch.zeros(2, 1), [ALLOW], eos=0, gain=32)


def test_pairs_that_were_met_or_do_not_fit_make_no_run_and_a_broken_script_no_text():
    pairs = [DraftPair("custom", f"Source {n}", "a " * 99, "b " * 99) for n in range(12)]
    with pytest.raises(DataError, match="12 that the starting editor may have met"):
        splits.split_sources(
            pairs, EditorRecipe(), [sources.get_question_key(pair) for pair in pairs]
        )
    codec = EditCodec(ChatTokenizer(RELEASED / "host"))
    with pytest.raises(DataError, match="No pair's edit fits"):
        EditorTrainer(None, EditorRecipe(), None, print)._filter_by_edit_budget([pairs], codec)
    assert codec.encode_script("", "a") is None
    assert ControlArms._apply_script(Fake(_codec=codec), "a", [codec.keep]) == ("REPLACE", None)
