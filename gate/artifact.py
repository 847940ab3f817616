"""Stored file formats: each has a kind and a version, and tensor files have a checksum."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from logitgate.gate.errors import ArtifactError
from logitgate.gate.files import encode_canonical_json, hash_file, write_atomic

SHIPPED_WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
_VERSIONS = {"screen": 4, "results": 3}
"""The current version of each format that is past version 1. Earlier versions are readable."""

Tensors = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Artifact:
    """The verified contents of a safetensors file, with the SHA-256 of the whole file."""

    tensors: Tensors
    provenance: dict[str, Any]
    sha256: str
    version: int


def build_header(kind: str) -> dict[str, Any]:
    """Return the `format` and `version` fields for a new file of `kind`."""
    return {"format": f"logitgate.{kind}", "version": _VERSIONS.get(kind, 1)}


def check_header(header: Any, kind: str, path: Path) -> None:
    """Raise `ArtifactError` unless `header` is of `kind` and has a supported version."""
    if not isinstance(header, dict) or header.get("format") != build_header(kind)["format"]:
        raise ArtifactError(f"{path} is not a logitgate {kind} file.")
    latest_version = build_header(kind)["version"]
    if header.get("version") not in range(1, latest_version + 1):
        raise ArtifactError(
            f"{path} has format version {header.get('version')}, and this release reads "
            f"up to version {latest_version}. Upgrade logitgate."
        )


def read_json(path: Path, kind: str) -> dict[str, Any]:
    try:
        value: dict[str, Any] = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ArtifactError(f"Cannot read the {kind} file {path}: {error}") from error
    check_header(value, kind, path)
    return value


def save_artifact(path: Path, kind: str, tensors: Tensors, provenance: dict[str, Any]) -> None:
    checksum = _compute_checksum(tensors, provenance)
    header = build_header(kind) | {"provenance": provenance, "checksum": checksum}
    # Use a single metadata key, because safetensors does not order several deterministically.
    metadata = {"logitgate": encode_canonical_json(header).decode()}
    write_atomic(path, safetensors.numpy.save(dict(tensors), metadata))


def load_artifact(path: Path, kind: str) -> Artifact:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get("logitgate", "null"))
            check_header(header, kind, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise ArtifactError(f"{path} is missing, truncated or damaged: {error}") from error
    if header.get("checksum") != _compute_checksum(tensors, header.get("provenance")):
        raise ArtifactError(f"{path} was altered: its contents do not match its checksum.")
    return Artifact(tensors, header["provenance"], hash_file(path), header["version"])


def _compute_checksum(tensors: Tensors, provenance: Any) -> str:
    digest = hashlib.sha256(encode_canonical_json(provenance))
    for name, tensor in sorted(tensors.items()):
        digest.update(encode_canonical_json([name, tensor.dtype.str, tensor.shape]))
        digest.update(tensor.tobytes())
    return digest.hexdigest()
