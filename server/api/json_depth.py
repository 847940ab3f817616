"""The limit on nesting, for a request's body and for JSON inside its strings."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

MAX_DEPTH = 64


def iter_levels(value: Any) -> Iterator[list[Any]]:
    """Yield `[value]`, then its children, then theirs."""
    level = [value]
    while level:
        yield level
        children: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                children += item.values()
            elif isinstance(item, list):
                children += item
        level = children


def is_nested_too_deeply(text: str) -> bool:
    """Whether `text` is JSON with more than `MAX_DEPTH` levels."""
    if text.count("[") + text.count("{") < MAX_DEPTH:
        return False
    try:
        value = json.loads(text)
    except RecursionError:
        return True
    except ValueError:
        return False
    return any(itertools.islice(iter_levels(value), MAX_DEPTH, None))
