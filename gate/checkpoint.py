"""A frozen model on disk: its download, its hash and its raw tensors."""

import glob
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import filelock
import platformdirs
import safetensors

from logitgate.gate.errors import ArtifactError
from logitgate.gate.files import hash_file, hash_json, write_atomic

if TYPE_CHECKING:
    import torch

_INDEX_FILE = "model.safetensors.index.json"
_CONFIG_FILES = ("config.json", "tokenizer_config.json")
_METADATA_PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model")
_REMOTE_CODE_PATTERNS = ("*.py", "*.tiktoken")
_MAX_ETAG_TIMEOUT_SECONDS = 24 * 60 * 60


def get_cache_directory() -> Path:
    return Path(os.environ.get("LOGITGATE_CACHE_DIR") or platformdirs.user_cache_dir("logitgate"))


def download_snapshot(
    artifact_kind: str,
    name: str,
    patterns: list[str],
    is_complete: Callable[[Path], bool],
    revision: str | None = None,
    cache_directory: str | None = None,
) -> Path:
    """Return the local directory of the Hugging Face repository `name`.

    The files that match `patterns` are downloaded unless the cached snapshot `is_complete`.
    """
    from huggingface_hub import constants, snapshot_download

    # poll() overflows above 2**31 ms, and this constant overrides the `etag_timeout` argument.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_SECONDS)

    get_snapshot = partial(
        snapshot_download,
        name,
        revision=revision,
        cache_dir=cache_directory,
        allow_patterns=patterns,
    )
    with suppress(OSError, ValueError, ArtifactError):
        cached_directory = Path(str(get_snapshot(local_files_only=True)))
        if is_complete(cached_directory):
            return cached_directory
    try:
        return Path(str(get_snapshot()))
    except Exception as error:  # The hub does not wrap its HTTP library's exceptions.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ArtifactError(
            f"The {artifact_kind} {name!r} is not a directory and cannot be fetched from Hugging "
            f"Face: {reason}"
        ) from error


@dataclass(frozen=True)
class Checkpoint:
    """A directory with a model's config, tokenizer and safetensors weights."""

    name: str
    directory: Path
    commit: str | None = None
    trust_remote_code: bool = False
    """Whether the operator allows the checkpoint's own Python files to be downloaded and run."""

    @classmethod
    def fetch(
        cls,
        model: str,
        revision: str | None = None,
        cache_directory: str | None = None,
        *,
        trust_remote_code: bool = False,
    ) -> Self:
        """Open `model`, which is a local directory or a Hugging Face repository id."""
        checkpoint = cls(model, Path(model).resolve(), trust_remote_code=trust_remote_code)
        if checkpoint.directory.is_dir():
            location = model
        else:
            checkpoint = checkpoint._download(revision, cache_directory)
            location = f"{model} on Hugging Face"
        if missing_files := checkpoint.missing_files:
            raise ArtifactError(
                f"{location} lacks {missing_files[0]}. A model needs config.json, a tokenizer and "
                "safetensors weights."
            )
        return checkpoint

    def _download(self, revision: str | None, cache_directory: str | None) -> Self:
        """Download the metadata, then the shards that its index names."""

        def is_cached(directory: Path) -> bool:
            cached = replace(self, directory=directory)
            return not cached.missing_files and cached._has_remote_code()

        download = partial(download_snapshot, "model", self.name, cache_directory=cache_directory)
        patterns = [*self.metadata_patterns, "model.safetensors"]
        directory = download(patterns, is_cached, revision)
        # A snapshot's directory is named after its commit.
        snapshot = replace(self, directory=directory, commit=directory.name)
        if (directory / _INDEX_FILE).exists() and snapshot.missing_files:
            # Pin the commit, in case the branch has moved since the index was downloaded.
            download(list(map(glob.escape, snapshot.shard_names)), is_cached, snapshot.commit)
        return snapshot

    def _has_remote_code(self) -> bool:
        """Return whether the modules named in `auto_map` exist, or are not needed."""
        if not self.trust_remote_code:
            return True
        for file_name in _CONFIG_FILES:
            auto_map = json.loads((self.directory / file_name).read_bytes()).get("auto_map", {})
            entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
            for entry in entries:
                # A tokenizer's entry is a list of two classes, either of which may be null.
                class_names = entry if isinstance(entry, list) else [entry]
                for class_name in filter(None, class_names):
                    module = class_name.rpartition(".")[0]
                    # `repository--module` is in another repository, which Transformers downloads.
                    if "--" not in module and not (self.directory / f"{module}.py").exists():
                        return False
        return True

    @property
    def metadata_patterns(self) -> tuple[str, ...]:
        """Glob patterns for the files, other than the weights, that loading the model needs."""
        if self.trust_remote_code:
            return _METADATA_PATTERNS + _REMOTE_CODE_PATTERNS
        return _METADATA_PATTERNS

    @property
    def shard_names(self) -> list[str]:
        """The sorted paths of the weight files, relative to `directory`."""
        index_path = self.directory / _INDEX_FILE
        if not index_path.exists():
            return ["model.safetensors"]
        try:
            names = sorted(set(json.loads(index_path.read_bytes())["weight_map"].values()))
            paths = list(map(Path, names))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ArtifactError(f"Cannot read `weight_map` from {index_path}: {error!r}") from error
        if not names:
            raise ArtifactError(f"`weight_map` in {index_path} is empty.")
        for path in paths:
            if path.is_absolute() or ".." in path.parts:
                raise ArtifactError(
                    f"{index_path} names the shard '{path}', which is outside its directory."
                )
        return names

    @property
    def shards(self) -> list[Path]:
        return [self.directory / name for name in self.shard_names]

    @property
    def missing_files(self) -> list[str]:
        required_files = [*_CONFIG_FILES, *self.shard_names]
        return [name for name in required_files if not (self.directory / name).is_file()]

    @cached_property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = json.loads((self.directory / "config.json").read_bytes())
        return config

    @property
    def text_config(self) -> dict[str, Any]:
        return {**self.config, **self.config.get("text_config", {})}

    @property
    def is_moe(self) -> bool:
        keys = ("num_experts", "num_local_experts", "n_routed_experts")
        return any(self.text_config.get(key) for key in keys)

    @cached_property
    def sha256(self) -> str:
        """A hash of `config` and of every shard's contents."""
        return hash_json([self.config, *map(_hash_file_cached, self.shards)])

    @property
    def revision(self) -> str:
        return self.commit or f"sha256:{self.sha256}"

    def load_tensor(self, *names: str) -> "torch.Tensor | None":
        """Return the tensor of the first of `names` that the checkpoint contains, or None."""
        for name in names:
            for shard in self.shards:
                with safetensors.safe_open(shard, "pt") as file:
                    if name in file.keys():  # noqa: SIM118
                        tensor: torch.Tensor = file.get_tensor(name)
                        return tensor
        return None


def hash_model_files(model: Path, other_paths: Iterable[str]) -> str:
    """Hash `model` and `other_paths` for comparison between nodes. A missing file counts too."""
    file_hashes = [hash_file(path) if path.is_file() else None for path in map(Path, other_paths)]
    return hash_json([Checkpoint(model.name, model).sha256, file_hashes])


def _hash_file_cached(path: Path) -> str:
    """Return the SHA-256 of `path`, cached on disk until its size or timestamps change."""
    stat = path.stat()
    key = hash_json([str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    digest_path = get_cache_directory() / "digests" / key
    digest_path.parent.mkdir(parents=True, exist_ok=True)
    # All workers of a node request the hash at the same time, and only one should compute it.
    with filelock.FileLock(digest_path.with_suffix(".lock")):
        if not digest_path.exists():
            write_atomic(digest_path, hash_file(path).encode())
    return digest_path.read_text()
