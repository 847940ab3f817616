"""Saves the first layers of a causal model as a model of their own, which stock vLLM can run."""

import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch
import torch

from logitgate.gate.checkpoint import Checkpoint, get_cache_directory
from logitgate.gate.errors import ArtifactError
from logitgate.gate.files import encode_canonical_json, hash_file, hash_json, write_atomic

TOKENIZER_FILE = "tokenizer.json"
DIGEST_FILE = "contents.sha256"
"""Holds the hash of a copy's weights and vocabulary. It is written last, and marks it complete."""
MODEL_TYPES = ("granite", "granitemoehybrid", "llama", "qwen2", "qwen3")
"""Their final norm is an RMSNorm, which weights of 1 reduce to `h / sqrt(mean(h**2) + eps)`."""

_COPY_VERSION = 1
_EMBEDDING, _FINAL_NORM = "model.embed_tokens.weight", "model.norm.weight"
_LAYER_INDEX = re.compile(r"model\.layers\.(\d+)\.")


def save_truncated_copy(source: Checkpoint, layer_count: int) -> Path:
    """Return the cache directory with the first `layer_count` layers, which is written once."""
    _check_source(source, layer_count)
    tokenizer_path = source.directory / TOKENIZER_FILE
    key = hash_json([_COPY_VERSION, source.sha256, hash_file(tokenizer_path), layer_count])
    directory = get_cache_directory() / "readers" / key
    if (directory / DIGEST_FILE).exists():
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory.with_suffix(".lock")):
        if not (directory / DIGEST_FILE).exists():
            # A process that was killed may have left temporary files.
            shutil.rmtree(directory, ignore_errors=True)
            tensors = _load_first_layers(source, layer_count)
            tokenizer_json = tokenizer_path.read_bytes()
            files = {
                "model.safetensors": safetensors.torch.save(tensors, {"format": "pt"}),
                "config.json": json.dumps(_truncate_config(source.config, layer_count)).encode(),
                TOKENIZER_FILE: tokenizer_json,
                DIGEST_FILE: _hash_contents(tensors, tokenizer_json).encode(),
            }
            for name, data in files.items():
                write_atomic(directory / name, data)
    return directory


def _check_source(source: Checkpoint, layer_count: int) -> None:
    config = source.config
    if config.get("model_type") not in MODEL_TYPES or "quantization_config" in config:
        raise ArtifactError(
            f"{source.name} cannot be a reader, which must be an unquantized model with one of "
            f"these values of model_type: {', '.join(MODEL_TYPES)}."
        )
    if layer_count > config["num_hidden_layers"]:
        raise ArtifactError(
            f"layers is {layer_count}, but {source.name} has {config['num_hidden_layers']}."
        )
    if not (source.directory / TOKENIZER_FILE).is_file():
        raise ArtifactError(f"{source.name} lacks {TOKENIZER_FILE}.")


def _load_first_layers(source: Checkpoint, layer_count: int) -> dict[str, torch.Tensor]:
    tensors = {}
    for shard in source.shards:
        with safetensors.safe_open(shard, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                layer = _LAYER_INDEX.match(name)
                if name == _EMBEDDING or (layer and int(layer[1]) < layer_count):
                    tensors[name] = file.get_tensor(name)
    if _EMBEDDING not in tensors:
        raise ArtifactError(f"{source.name} has no tensor {_EMBEDDING}.")
    return tensors | {_FINAL_NORM: torch.ones_like(tensors[_EMBEDDING][0])}


def _truncate_config(config: dict[str, Any], layer_count: int) -> dict[str, Any]:
    # The copy has no output head, which a tied config does not expect.
    truncated = config | {"num_hidden_layers": layer_count, "tie_word_embeddings": True}
    if config.get("layer_types"):
        truncated["layer_types"] = config["layer_types"][:layer_count]
    return truncated


def _hash_contents(tensors: dict[str, torch.Tensor], tokenizer_json: bytes) -> str:
    """Return a hash that is the same for a model saved in float32, or by another library."""
    bpe = json.loads(tokenizer_json)["model"]
    # A merge is stored as "a b" or as ["a", "b"], depending on the version of `tokenizers`.
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in bpe.get("merges", [])]
    digest = hashlib.sha256(encode_canonical_json([bpe["vocab"], merges]))
    for name, tensor in sorted(tensors.items()):
        digest.update(encode_canonical_json([name, list(tensor.shape)]))
        digest.update(tensor.bfloat16().view(torch.uint8).numpy().data)
    return digest.hexdigest()
