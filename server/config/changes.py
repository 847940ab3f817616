"""Traversals of a config by dotted key, such as `hosts.support.tools.refund`."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel


def find_changed_keys(previous: object, loaded: object, key: str = "") -> Iterator[str]:
    """Yield the key of each setting or table entry that was added, removed or changed."""
    old_table, new_table = _get_table(previous), _get_table(loaded)
    if old_table is None or new_table is None or type(previous) is not type(loaded):
        if previous != loaded:
            yield key
        return
    for name in {**old_table, **new_table}:
        yield from find_changed_keys(old_table.get(name), new_table.get(name), _join_key(key, name))


def find_paths(value: object, key: str = "") -> Iterator[tuple[str, Path]]:
    """Yield each path in `value` with its key. The entries of a list have the list's key."""
    if isinstance(value, Path):
        yield key, value
    elif isinstance(value, list):
        for entry in value:
            yield from find_paths(entry, key)
    else:
        for name, entry in (_get_table(value) or {}).items():
            yield from find_paths(entry, _join_key(key, name))


def _get_table(value: object) -> Mapping[str, object] | None:
    if isinstance(value, BaseModel):
        return dict(value)
    return value if isinstance(value, Mapping) else None


def _join_key(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name
