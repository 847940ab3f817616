"""Which differences between two configs may be reloaded without a signal.

A truncated file can be valid TOML. So a setting or an entry that is missing from the new config
needs a signal, unless its field is annotated with one of the classes below:

    keep_denied_days: Annotated[float, SafeToRemove()] = 0
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from logitgate.server.config.section import ConfigSection


@dataclass(frozen=True)
class SafeToRemove:
    """Removing this setting, or a whole entry of its list or table, never loosens the policy."""

    compare_entries: bool = True
    """False if nothing that is removed inside a remaining entry can loosen the policy either."""


@dataclass(frozen=True)
class SafeToRemoveEntry:
    """Removing an entry does not loosen the policy if `predicate(entry, remaining)` is true.

    For a table, `entry` is the removed key. `remaining` is the new list or table. Removing the
    whole of an optional setting still needs a signal.
    """

    predicate: Callable[[Any, Any], bool]


@dataclass(frozen=True)
class StrictnessOrder:
    """The setting's values, from loosest to strictest. A change to a looser one needs a signal."""

    values: tuple[str, ...]


def find_unsafe_removals(previous: BaseModel, loaded: BaseModel) -> list[str]:
    """Return the dotted path of each part of `previous` whose absence from `loaded` needs a signal.

    The paths hold no secret, because every list of keys is `SafeToRemove`.
    """
    return list(_compare_sections(previous, loaded, ""))


def _compare_sections(previous: BaseModel, loaded: BaseModel, prefix: str) -> Iterator[str]:
    for name, field in type(previous).model_fields.items():
        old, new = getattr(previous, name), getattr(loaded, name)
        if old != new:
            is_removed = name in previous.model_fields_set - loaded.model_fields_set
            yield from _compare_fields(field, old, new, prefix + name, is_removed=is_removed)


def _compare_fields(
    field: FieldInfo, old: object, new: object, path: str, *, is_removed: bool
) -> Iterator[str]:
    if order := _get_annotation(field, StrictnessOrder):
        if order.values.index(str(new)) < order.values.index(str(old)):
            yield f'{path} = "{old}"'
    elif safe := _get_annotation(field, SafeToRemove):
        if safe.compare_entries and not is_removed:
            yield from _compare_values(old, new, path, lambda *_: True)
    elif (safe_entry := _get_annotation(field, SafeToRemoveEntry)) and new is not None:
        yield from _compare_values(old, new, path, safe_entry.predicate)
    elif is_removed:
        yield path
    else:
        yield from _compare_values(old, new, path)


def _compare_values(
    old: object, new: object, path: str, is_safe: Callable[[Any, Any], bool] = lambda *_: False
) -> Iterator[str]:
    if isinstance(old, BaseModel) and isinstance(new, BaseModel):
        if type(old) is type(new):
            yield from _compare_sections(old, new, f"{path}.")
        else:
            yield path
    elif isinstance(old, Mapping) and isinstance(new, Mapping):
        for key, entry in old.items():
            if key in new:
                yield from _compare_values(entry, new[key], f"{path}.{key}")
            elif not is_safe(key, new):
                yield f"{path}.{key}"
    elif isinstance(old, list | tuple) and isinstance(new, list | tuple):
        for index, edited in _match_entries(old, new):
            if edited is not None:
                yield from _compare_values(old[index], edited, f"{path}[{index}]")
            elif not is_safe(old[index], new):
                yield f"{path}[{index}]"


def _match_entries(old: Sequence[object], new: Sequence[object]) -> Iterator[tuple[int, object]]:
    """Yield the index of each entry that `new` lacks, with its edited version or None."""
    unmatched = [entry for entry in new if entry not in old]
    for index, entry in enumerate(old):
        if entry in new:
            continue
        edited = next((other for other in unmatched if _has_same_identity(entry, other)), None)
        if edited is not None:
            unmatched.remove(edited)
        yield index, edited


def _has_same_identity(old: object, new: object) -> bool:
    if isinstance(old, ConfigSection) and isinstance(new, ConfigSection):
        return old.identity == new.identity
    return False


def _get_annotation[T](field: FieldInfo, annotation_type: type[T]) -> T | None:
    return next((item for item in field.metadata if isinstance(item, annotation_type)), None)
