"""Canonical JSON, SHA-256 hashing and atomic file writes."""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False)


def encode_canonical_json(value: Any) -> bytes:
    """Serialize `value` for hashing or signing: sorted keys, no whitespace, ASCII only."""
    return _ENCODER.encode(_normalize_floats(value)).encode()


def _normalize_floats(value: Any) -> Any:
    """Convert integral floats to int, so that re-serializing in JavaScript or jq keeps the hash."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, dict):
        return {key: _normalize_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_normalize_floats(item) for item in value]
    return value


def hash_json(value: Any) -> str:
    return hashlib.sha256(encode_canonical_json(value)).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomic(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Replace `path` so that a crash leaves either the old bytes or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(
        dir=path.parent, prefix=f".{path.name}.", delete=False
    ) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).chmod(mode)
    Path(file.name).replace(path)


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")
