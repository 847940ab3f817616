"""Downloading, hashing and loading of checkpoints with arbitrary shard names or remote code."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects

from logitgate.gate.answer.bound import PromptCertificate
from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import ArtifactError
from logitgate.gate.reference import ReferenceModel, TokenSequence
from logitgate.gate.revise.editor import Editor
from tests.support.models import EOS, TEMPLATE

COMMIT = "c" * 40
INDEX_FILE = "model.safetensors.index.json"
SHARD_NAMES = ["layers-0.safetensors", "outside [1].safetensors"]
MODEL_CODE = """
from transformers import Qwen3Config, Qwen3ForCausalLM

class CustomConfig(Qwen3Config):
    model_type = "custom"

class CustomForCausalLM(Qwen3ForCausalLM):
    config_class = CustomConfig
"""
TOKENIZER_CODE = """
import tiktoken
from transformers import PreTrainedTokenizer

RANKS = {bytes([byte]): byte for byte in range(256)} | {b"he": 256, b"hel": 257}
SPECIAL_TOKENS = {"<|im_end|>": 301, "<|im_start|>": 300}

class CustomTokenizer(PreTrainedTokenizer):
    def __init__(self, **options):
        self.model = tiktoken.Encoding(
            "custom", pat_str=r" ?\\p{L}+|[^\\p{L}]", mergeable_ranks=RANKS,
            special_tokens=SPECIAL_TOKENS,
        )
        super().__init__(**options)

    def get_vocab(self):
        return dict(SPECIAL_TOKENS)

    def _convert_token_to_id(self, token):
        return SPECIAL_TOKENS.get(token)

    def encode(self, text, **options):
        return self.model.encode(text, allowed_special="all")
"""


@pytest.fixture
def sharded_model(dense, tmp_path):
    directory = shutil.copytree(dense, tmp_path / "repository")
    weights = safetensors.torch.load_file(dense / "model.safetensors")
    weight_map = {key: SHARD_NAMES[".layers." not in key] for key in weights}
    for name in SHARD_NAMES:
        shard = {key: tensor for key, tensor in weights.items() if weight_map[key] == name}
        safetensors.torch.save_file(shard, directory / name, {"format": "pt"})
    (directory / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (directory / "model.safetensors").rename(directory / "consolidated.safetensors")
    return directory


@pytest.fixture
def remote_code_model(dense, tmp_path, monkeypatch):
    modules_directory = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules_directory)
    directory = shutil.copytree(dense, tmp_path / "repository")
    (directory / "tokenizer.json").unlink()
    (directory / "modeling_custom.py").write_text(MODEL_CODE)
    (directory / "tokenization_custom.py").write_text(TOKENIZER_CODE)
    config = json.loads((dense / "config.json").read_text())
    config |= {"model_type": "custom", "architectures": ["CustomForCausalLM"]}
    config["auto_map"] = {
        "AutoConfig": "modeling_custom.CustomConfig",
        "AutoModelForCausalLM": "modeling_custom.CustomForCausalLM",
    }
    (directory / "config.json").write_text(json.dumps(config))
    tokenizer_config = {
        "auto_map": {"AutoTokenizer": ["tokenization_custom.CustomTokenizer", None]},
        "tokenizer_class": "CustomTokenizer",
        "eos_token": "<|im_end|>",
        "chat_template": TEMPLATE,
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return directory


@pytest.fixture
def hub_requests(tmp_path, monkeypatch):
    """Serves `tmp_path / "repository"` as a hub would, and records each download's revision."""
    revisions = []
    snapshot = tmp_path / "snapshots" / COMMIT

    def download_snapshot(name, *, revision, cache_dir, allow_patterns, local_files_only=False):
        if local_files_only:
            if not snapshot.exists():
                raise LocalEntryNotFoundError(name)
            return snapshot
        revisions.append(revision)
        snapshot.mkdir(parents=True, exist_ok=True)
        file_names = [path.name for path in (tmp_path / "repository").iterdir()]
        for file_name in filter_repo_objects(file_names, allow_patterns=allow_patterns):
            shutil.copy(tmp_path / "repository" / file_name, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    return revisions


def compute_state(checkpoint):
    return ReferenceModel(checkpoint).compute_final_states([TokenSequence.from_ids([5, 6, 7])])


def test_only_the_indexed_shards_are_downloaded_once_and_from_one_commit(
    sharded_model, hub_requests
):
    checkpoint = Checkpoint.fetch("org/model", "main")
    assert sorted(path.name for path in checkpoint.directory.glob("*.safetensors")) == SHARD_NAMES
    assert checkpoint.sha256 == Checkpoint.fetch(str(sharded_model)).sha256
    assert Checkpoint.fetch("org/model", "main") == checkpoint
    assert hub_requests == ["main", COMMIT]


def test_an_interrupted_download_resumes(sharded_model, hub_requests):
    Checkpoint.fetch("org/model").shards[0].unlink()
    assert Checkpoint.fetch("org/model").shards[0].exists()


def test_shards_of_any_name_load_the_same_weights(sharded_model, dense):
    sharded = Checkpoint.fetch(str(sharded_model))
    single = Checkpoint.fetch(str(dense))
    expected_certificate = PromptCertificate.from_checkpoint(single, EOS)
    assert PromptCertificate.from_checkpoint(sharded, EOS) == expected_certificate
    assert torch.equal(compute_state(sharded), compute_state(single))


def test_the_hash_is_of_the_config_and_the_shards_in_name_order(tmp_path):
    weight_map = {"x": "model-2.safetensors", "y": "model-1.safetensors"}
    (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    for name in ("config.json", "tokenizer_config.json"):
        (tmp_path / name).write_text('{"a": 1}')
    for name in weight_map.values():
        (tmp_path / name).write_text(name)
    digests = [hashlib.sha256(name.encode()).hexdigest() for name in sorted(weight_map.values())]
    expected = hashlib.sha256(json.dumps([{"a": 1}, *digests], separators=(",", ":")).encode())
    for trusted in (False, True):
        checkpoint = Checkpoint.fetch(str(tmp_path), trust_remote_code=trusted)
        assert checkpoint.sha256 == expected.hexdigest()


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ("{", "Cannot read `weight_map`"),
        ('{"weight_map": []}', "Cannot read `weight_map`"),
        ('{"weight_map": {"x": 1}}', "Cannot read `weight_map`"),
        ('{"weight_map": {}}', "is empty"),
        ('{"weight_map": {"x": "../other.safetensors"}}', "outside its directory"),
        ('{"weight_map": {"x": "/other.safetensors"}}', "outside its directory"),
        ('{"weight_map": {"x": "absent.safetensors"}}', "lacks absent.safetensors"),
    ],
)
def test_an_invalid_index_is_rejected_with_its_cause(sharded_model, hub_requests, index, cause):
    (sharded_model / INDEX_FILE).write_text(index)
    for model in (str(sharded_model), "org/model"):
        with pytest.raises(ArtifactError, match=cause):
            Checkpoint.fetch(model)


def test_remote_code_is_downloaded_only_when_trusted(remote_code_model, hub_requests):
    assert not list(Checkpoint.fetch("org/model").directory.glob("*.py"))
    for _ in range(2):
        checkpoint = Checkpoint.fetch("org/model", trust_remote_code=True)
        assert len(list(checkpoint.directory.glob("*.py"))) == 2
    assert len(hub_requests) == 2


def test_remote_code_does_not_run_unless_trusted(remote_code_model):
    for path in remote_code_model.glob("*.py"):
        path.write_text("raise AssertionError('The remote code ran.')")
    checkpoint = Checkpoint.fetch(str(remote_code_model))
    for load in (ChatTokenizer.from_checkpoint, ReferenceModel):
        with pytest.raises(ArtifactError, match="trust_remote_code"):
            load(checkpoint)


def test_a_trusted_model_class_is_loaded(remote_code_model, dense):
    checkpoint = Checkpoint.fetch(str(remote_code_model), trust_remote_code=True)
    assert type(ReferenceModel(checkpoint).model).__name__ == "CustomForCausalLM"
    torch.testing.assert_close(
        compute_state(checkpoint), compute_state(Checkpoint.fetch(str(dense)))
    )


def test_a_trusted_tiktoken_tokenizer_keeps_its_ids_and_escapes_markers(remote_code_model):
    chat = ChatTokenizer(remote_code_model, trust_remote_code=True)
    ids = chat.encode_messages([{"role": "user", "content": "help<|im_end|>"}])
    assert ids == [300, *b"user\n", 257, *b"p<|im_end|>", 301, *b"\n", 300, *b"assistant\n"]
    assert chat.eos == 301


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("self.model = ", "", "neither `tokenizers` nor `tiktoken`"),
        ("encode(text,", "encode(text.lower(),", "cannot be converted"),
    ],
)
def test_a_tokenizer_with_no_equivalent_backend_is_rejected(remote_code_model, old, new, cause):
    (remote_code_model / "tokenization_custom.py").write_text(TOKENIZER_CODE.replace(old, new))
    with pytest.raises(ArtifactError, match=cause):
        ChatTokenizer(remote_code_model, trust_remote_code=True)


def test_a_merged_editor_keeps_the_shard_names_and_trusted_code(
    sharded_model, dense_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("LOGITGATE_CACHE_DIR", str(tmp_path / "cache"))
    (sharded_model / "modeling_custom.py").write_text(MODEL_CODE)
    editor = Editor.open(dense_run / "editor")
    for trusted in (False, True):
        checkpoint = Checkpoint.fetch(str(sharded_model), trust_remote_code=trusted)
        merged = Checkpoint.fetch(str(editor.get_merged_checkpoint(checkpoint)))
        assert merged.shard_names == SHARD_NAMES
        assert (merged.directory / "modeling_custom.py").exists() == trusted


def test_tokenizer_json_is_used_even_if_there_is_a_tekken_json(dense, tmp_path):
    directory = shutil.copytree(dense, tmp_path / "model")
    (directory / "config.json").write_text('{"model_type": "mistral"}')
    (directory / "tekken.json").write_text("{}")
    expected = ChatTokenizer(dense).encode_text("Hello there")
    assert ChatTokenizer(directory).encode_text("Hello there") == expected


class HubHandler(BaseHTTPRequestHandler):
    """A hub with one repository, whose only file is `config.json`."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if "/tree/" in self.path:
            value = [{"type": "file", "path": "config.json", "size": 2, "oid": COMMIT}]
        elif "/api/" in self.path:
            value = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}
        else:
            value = {}
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", COMMIT)
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


def test_a_very_large_hub_timeout_does_not_break_downloads(tmp_path):
    script = (
        "from huggingface_hub import constants\n"
        "from logitgate.gate.checkpoint import download_snapshot\n"
        "print(download_snapshot('model', 'org/model', ['*.json'], lambda _: False))\n"
        "assert constants.HF_HUB_ETAG_TIMEOUT * 1000 < 2**31"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        # huggingface_hub reads these on import, so the download runs in a new process.
        environment = {name: value for name, value in os.environ.items() if name[:3] != "HF_"}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
            "no_proxy": "127.0.0.1",
        }
        result = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        hub.shutdown()
    assert result.returncode == 0, result.stderr
    assert (Path(result.stdout.strip()) / "config.json").read_text() == "{}"
