"""Loading, verification and merging of a frozen editor."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import filelock
import safetensors.torch
from torch import Tensor

from logitgate.gate import artifact
from logitgate.gate.adapter import CONFIG_FILE, WEIGHTS_FILE
from logitgate.gate.checkpoint import Checkpoint, get_cache_directory
from logitgate.gate.errors import ArtifactError
from logitgate.gate.files import hash_file, hash_json, write_json
from logitgate.gate.revise.codec import EditCodec
from logitgate.gate.revise.fault import StoredGate

SHIPPED_EDITOR = artifact.SHIPPED_WEIGHTS_DIRECTORY / "granite"
Arm = Literal["aligned", "swapped", "hidden"]

_MANIFEST_FILE = "editor.json"


@dataclass(frozen=True)
class Editor:
    """A directory with a LoRA adapter, its gates, and a manifest that binds them to a host."""

    directory: Path
    manifest: dict[str, Any]

    @classmethod
    def freeze(
        cls, directory: Path, host: Checkpoint, codec: EditCodec, training: dict[str, Any]
    ) -> None:
        """Write the manifest that binds the adapter in `directory` to `host` and its prompt."""
        binding = {
            "host_sha256": host.sha256,
            "prompt_sha256": codec.sha256,
            "editor_sha256": _hash_adapter(directory),
        }
        metadata = {
            "model": host.name,
            "revision": host.commit,
            "binding": binding,
            "training": training,
        }
        write_json(directory / _MANIFEST_FILE, artifact.build_header("editor") | metadata)

    @classmethod
    def exists(cls, directory: Path) -> bool:
        return (directory / _MANIFEST_FILE).exists()

    @classmethod
    def open(cls, directory: Path) -> Self:
        editor = cls(directory, artifact.read_json(directory / _MANIFEST_FILE, "editor"))
        if _hash_adapter(directory) != editor.sha256:
            raise ArtifactError(f"The adapter in {directory} was altered after it was frozen.")
        if not any(a.any() and b.any() for _, a, b in editor.iter_lora_factors()):
            raise ArtifactError(
                f"The adapter in {directory} changes nothing: its updates are all zero."
            )
        return editor

    @property
    def binding(self) -> dict[str, str]:
        """The hashes of the host, prompt and adapter. Cached states and gates must match them."""
        return dict(self.manifest["binding"])

    @property
    def sha256(self) -> str:
        return self.binding["editor_sha256"]

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(json.loads((self.directory / CONFIG_FILE).read_bytes()))

    def check_binding(self, host: Checkpoint, codec: EditCodec) -> None:
        """Raise `ArtifactError` unless the editor was trained on `host` with `codec`'s prompt."""
        if self.binding["host_sha256"] != host.sha256:
            raise ArtifactError(
                f"The editor in {self.directory} was trained on {self.manifest['model']}, and "
                f"{host.name} has other weights. Train one with `logitgate train revise`."
            )
        if self.binding["prompt_sha256"] != codec.sha256:
            raise ArtifactError(
                f"The editor in {self.directory} was trained on another prompt: the chat template "
                f"or tokenizer of {host.name} has changed."
            )

    def get_gate_path(self, arm: Arm) -> Path:
        return self.directory / f"gate-{arm}.safetensors"

    def load_gate(self, arm: Arm) -> StoredGate:
        path = self.get_gate_path(arm)
        stored = StoredGate.load(path)
        if stored.provenance.get("binding") != self.binding:
            raise ArtifactError(f"The gate {path} was trained for another editor, host or prompt.")
        if stored.provenance.get("arm") != arm:
            raise ArtifactError(f"{path} holds the {stored.provenance.get('arm')} arm's gate.")
        return stored

    @property
    def adapter(self) -> dict[str, Tensor]:
        return safetensors.torch.load_file(self.directory / WEIGHTS_FILE)

    def iter_lora_factors(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield the name of each adapted weight, with its LoRA factors A and scaled B."""
        adapter = self.adapter
        scale = self.config["lora_alpha"] / self.config["r"]
        for key, a in adapter.items():
            if key.endswith(".lora_A.weight"):
                b = adapter[key.replace(".lora_A.", ".lora_B.")]
                name = key.removeprefix("base_model.model.").replace(".lora_A.", ".")
                yield name, a.float(), b.float() * scale

    def get_merged_checkpoint(self, host: Checkpoint) -> Path:
        """Return the directory of a cached copy of `host` with the adapter merged in."""
        name = hash_json(self.binding)[:32]
        if host.trust_remote_code:
            # This copy also has the host's Python files.
            name += "-remote-code"
        directory = get_cache_directory() / "merged" / name
        directory.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(directory.with_suffix(".lock")):
            if not directory.exists():
                with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
                    staging_directory = Path(temporary_directory) / "model"
                    self._write_merged_checkpoint(host, staging_directory)
                    staging_directory.rename(directory)
        return directory

    def _write_merged_checkpoint(self, host: Checkpoint, output_directory: Path) -> None:
        output_directory.mkdir()
        for pattern in host.metadata_patterns:
            for path in host.directory.glob(pattern):
                shutil.copyfile(path, output_directory / path.name)
        pending = {name: (a, b) for name, a, b in self.iter_lora_factors()}
        for shard_name in host.shard_names:
            weights = safetensors.torch.load_file(host.directory / shard_name)
            for name in weights.keys() & pending.keys():
                a, b = pending.pop(name)
                # Store float32, because BF16 rounding would lose much of a small update.
                weights[name] = weights[name].float() + b @ a
            shard_path = output_directory / shard_name
            shard_path.parent.mkdir(parents=True, exist_ok=True)
            safetensors.torch.save_file(weights, shard_path, {"format": "pt"})
        if pending:
            raise ArtifactError(f"The adapter names weights that the host lacks: {min(pending)}.")


def _hash_adapter(directory: Path) -> str:
    try:
        return hash_json([hash_file(directory / name) for name in (CONFIG_FILE, WEIGHTS_FILE)])
    except OSError as error:
        raise ArtifactError(f"Cannot read the adapter in {directory}: {error}") from error
