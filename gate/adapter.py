"""Validation and hashing of a LoRA adapter that vLLM will apply."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors

from logitgate.gate.checkpoint import download_snapshot
from logitgate.gate.errors import ArtifactError
from logitgate.gate.files import hash_file, hash_json

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_LAYER_WEIGHT_PATTERN = re.compile(r".*\.layers\.\d+\.(?:.*\.)?(\w+)\.lora_[AB]\.weight")


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter on disk that modifies only the model's decoder layers."""

    directory: Path
    rank: int
    modules: frozenset[str]
    sha256: str

    @classmethod
    def fetch(cls, name: str, cache_directory: str | None = None) -> Self:
        """Open `name`, which is a local directory or a Hugging Face repository id."""
        if Path(name).is_dir():
            return cls.open(Path(name))
        patterns = [CONFIG_FILE, WEIGHTS_FILE]
        directory = download_snapshot(
            "adapter", name, patterns, _has_adapter_files, cache_directory=cache_directory
        )
        return cls.open(directory)

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Read the adapter in `directory`, and reject weights outside the decoder layers."""
        try:
            config = json.loads((directory / CONFIG_FILE).read_bytes())
            rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
            with safetensors.safe_open(directory / WEIGHTS_FILE, "numpy") as file:
                matches = {name: _LAYER_WEIGHT_PATTERN.fullmatch(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise ArtifactError(f"{directory} holds no LoRA adapter: {error!r}") from error
        unsupported_names = [name for name, match in matches.items() if not match]
        if unsupported_names:
            raise ArtifactError(
                f"The adapter in {directory} has {unsupported_names[0]}, and may only have LoRA "
                "weights of the model's layers, because the certificate covers the unmodified "
                "output head. Merge the adapter into the model, and serve the merged model."
            )
        modules = frozenset(match[1] for match in matches.values() if match)
        return cls(
            directory, rank, modules, hash_json([config, hash_file(directory / WEIGHTS_FILE)])
        )


def _has_adapter_files(directory: Path) -> bool:
    return (directory / CONFIG_FILE).exists() and (directory / WEIGHTS_FILE).exists()
