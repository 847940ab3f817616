"""The canonical JSON that is hashed and signed, and what each of a receipt's hashes covers."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import rfc8785

from logitgate.gate import files

VERSION = 3
"""The version of the canonical form, which receipts of versions 3 and 4 and grants use.

It is RFC 8785, except that an integer beyond 2^53 keeps every digit. Version 2 rounded such an
integer to a double, and version 1 used the canonical form of stored files.
"""

_SAFE_INTEGER = 2**53 - 1
_NATIVE_TYPES = frozenset({str, int, bool, type(None)})
"""The types that msgspec encodes as the RFC requires."""
_SORTING_ENCODER = msgspec.json.Encoder(order="sorted")


def encode_canonical(value: Any, version: int = VERSION) -> bytes:
    if version == 1:
        return files.encode_canonical_json(value)
    if version == 2:
        return rfc8785.dumps(_convert_to_doubles(value))
    return _SORTING_ENCODER.encode(_normalize_value(value))


def has_large_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_large_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _SAFE_INTEGER


def hash_canonical(value: Any, version: int = VERSION) -> str:
    return hashlib.sha256(encode_canonical(value, version)).hexdigest()


def hash_request(path: str, body: Any, version: int = VERSION) -> str:
    """Return the `request_sha256` of a grant or a receipt."""
    return hash_canonical({"path": path, "body": body}, version)


def hash_output(carrier: Mapping[str, Any], version: int = VERSION) -> str:
    """Return the `output_sha256` of the response or event that carries the receipt."""
    output = {name: value for name, value in carrier.items() if name not in ("receipt", "state")}
    return hash_canonical(output, version)


def hash_tool_call(name: str, arguments: Any) -> str:
    """Return an approval's `call_sha256`. `arguments` is the parsed JSON value."""
    return hash_canonical({"name": name, "arguments": arguments})


class StreamHasher:
    """Computes the hash of the canonical array of a stream's events, without storing them."""

    def __init__(self) -> None:
        self._hash, self._separator = hashlib.sha256(b"["), b""

    def add_events(self, events: Iterable[Mapping[str, Any]]) -> None:
        for event in events:
            self.add_canonical(encode_canonical(event))

    def add_canonical(self, event_bytes: bytes) -> None:
        """Add one event, as the bytes that `encode_canonical` returns for it."""
        self._hash.update(self._separator + event_bytes)
        self._separator = b","

    @property
    def sha256(self) -> str:
        closed = self._hash.copy()
        closed.update(b"]")
        return closed.hexdigest()


def _normalize_value(value: Any) -> Any:
    """Prepare `value` for msgspec. `rfc8785.dumps` is much slower, and rejects a large integer."""
    if isinstance(value, dict):
        if not "".join(value).isascii():
            return _encode_in_utf16_order(value)
        normalized = value.copy()
        for name, item in value.items():
            if type(item) not in _NATIVE_TYPES:
                normalized[name] = _normalize_value(item)
        return normalized
    if isinstance(value, list | tuple):
        return [item if type(item) in _NATIVE_TYPES else _normalize_value(item) for item in value]
    if not isinstance(value, float):
        return value
    # From 1e21 on, the RFC writes a double with an exponent.
    if value.is_integer() and abs(value) < 1e21:
        return int(value)
    return float(value) if 1e-4 <= abs(value) < 1e16 else msgspec.Raw(rfc8785.dumps(value))


def _convert_to_doubles(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _convert_to_doubles(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_convert_to_doubles, value))
    return float(value) if type(value) is int else value


def _encode_in_utf16_order(value: dict[str, Any]) -> msgspec.Raw:
    """The RFC sorts keys by their UTF-16 code units, and msgspec by their code points."""
    names = sorted(value, key=lambda name: name.encode("utf-16be"))
    members = {name: msgspec.Raw(encode_canonical(value[name])) for name in names}
    return msgspec.Raw(msgspec.json.encode(members))
