"""Renders self-contained HTML pages from the templates."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import jinja2

from logitgate.clients.evaluation.messages import get_message_calls, get_message_text
from logitgate.clients.evaluation.tool_calls import format_calls
from logitgate.clients.reports.report import BINS_PER_LOGIT
from logitgate.gate.files import write_atomic

_BAR_COUNT = 40
_CONTEXT_LENGTH = 120
_MAX_DIFFERENCE_LENGTH = 600


def write_page(path: Path, template: str, **values: object) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    # StrictUndefined, so that a renamed attribute raises an error and does not render as blank.
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    for function in (split_difference, get_message_text, get_message_calls, format_calls):
        environment.globals[function.__name__] = function
    write_atomic(path, environment.get_template(template).render(values).encode())


def split_difference(text: str, other: str) -> tuple[str, str, str]:
    """Split `text` into what precedes, differs from, and follows `other`, each truncated."""
    start = len(os.path.commonprefix([text, other]))  # noqa: RUF071
    reversed_remainders = [text[start:][::-1], other[start:][::-1]]
    end = len(text) - len(os.path.commonprefix(reversed_remainders))  # noqa: RUF071
    prefix = text[:start]
    difference = text[start:end]
    suffix = text[end:]
    if len(prefix) > _CONTEXT_LENGTH:
        prefix = f"…{prefix[-_CONTEXT_LENGTH:]}"
    if len(difference) > _MAX_DIFFERENCE_LENGTH:
        difference = f"{difference[:_MAX_DIFFERENCE_LENGTH]}…"
    if len(suffix) > _CONTEXT_LENGTH:
        suffix = f"{suffix[:_CONTEXT_LENGTH]}…"
    return prefix, difference, suffix


@dataclass(frozen=True)
class MarginHistogram:
    """A histogram of margins or scores, with `_BAR_COUNT` bars of equal width."""

    name: str
    axis_min: float
    bar_width: float
    counts: list[int]

    @classmethod
    def from_bins(cls, name: str, bins: Mapping[float, int]) -> Self:
        """Merge `bins` into bars. The axis includes zero, where a decision changes."""
        min_margin = min(0.0, *bins)
        max_margin = max(0.0, *bins) + 1 / BINS_PER_LOGIT
        bins_per_bar = math.ceil((max_margin - min_margin) * BINS_PER_LOGIT / (_BAR_COUNT - 1))
        bar_width = bins_per_bar / BINS_PER_LOGIT
        axis_min = math.floor(min_margin / bar_width) * bar_width
        counts: Counter[int] = Counter()
        for margin, count in bins.items():
            counts[int((margin - axis_min) // bar_width)] += count
        return cls(name, axis_min, bar_width, [counts[index] for index in range(_BAR_COUNT)])
