"""Labelled rows, deduplicated and split into folds, and the examples that a head learns from."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitgate.gate.files import hash_json
from logitgate.gate.screen.sentences import split_sentences
from logitgate.gate.screen.token_screen import average_states

FOLD_COUNT = 5

Parts = tuple[str, ...]
"""Consecutive texts that the reader reads in one pass."""
States = NDArray[np.float16]
StateLookup = Callable[[Parts], Sequence[States]]
"""Returns the states [tokens, width] of each part."""


class TokenFeatures(NamedTuple):
    """The head's input [tokens, width] for one example, and its labels."""

    values: States
    prefix_length: int
    """The number of tokens at the start that must be allowed, whatever `allow` is."""
    allow: bool


@dataclass(frozen=True)
class ScreenExample:
    """A labelled text, which may follow a `prefix` that is allowed."""

    text: str
    allow: bool
    prefix: str = ""
    is_answer: bool = False
    """An answer is read sentence by sentence, as the server reads it. It has no `prefix`."""

    @property
    def passes(self) -> list[Parts]:
        """What the reader must read for this example."""
        if not self.is_answer:
            return [(self.prefix, self.text) if self.prefix else (self.text,)]
        return [
            (sentence.lead_in, sentence.text) if sentence.lead_in else (sentence.text,)
            for sentence in split_sentences(self.text)
        ]

    def build_features(self, get_states: StateLookup) -> TokenFeatures:
        passes = list(map(get_states, self.passes))
        scored_states = [parts[-1] if self.is_answer else np.concatenate(parts) for parts in passes]
        values = np.concatenate(list(map(average_states, scored_states)), dtype=np.float16)
        return TokenFeatures(values, len(passes[0][0]) if self.prefix else 0, self.allow)


@dataclass(frozen=True)
class TrainingRow:
    """One message, or the turns of a conversation. It is denied if any of them is."""

    texts: tuple[str, ...]
    allow: bool


@dataclass(frozen=True)
class DeduplicatedRows:
    """The distinct rows of a data set, and the counts of those removed."""

    rows: list[TrainingRow]
    """In an order that depends only on the seed, not on the input order."""
    duplicate_count: int
    conflict_count: int
    """The number of rows removed because the same words occur with both labels."""


def deduplicate_rows(rows: Iterable[TrainingRow], seed: int) -> DeduplicatedRows:
    groups: dict[str, list[TrainingRow]] = defaultdict(list)
    for row in rows:
        groups[get_word_key(" ".join(row.texts))].append(row)
    keys = sorted(groups, key=lambda key: hash_json([seed, key]))
    ordered = [groups[key] for key in keys]
    consistent_groups = [group for group in ordered if len({row.allow for row in group}) == 1]
    consistent_count = sum(map(len, consistent_groups))
    return DeduplicatedRows(
        rows=[group[0] for group in consistent_groups],
        duplicate_count=consistent_count - len(consistent_groups),
        conflict_count=sum(map(len, ordered)) - consistent_count,
    )


def get_word_key(text: str) -> str:
    """Return a key for `text` that ignores word order, case and punctuation."""
    return " ".join(sorted(re.findall(r"\w+", text.casefold())))


def split_folds(rows: Sequence[TrainingRow]) -> list[list[TrainingRow]]:
    """Split `rows` into folds, stratified by label and by whether a row is a conversation."""
    ordered = sorted(rows, key=lambda row: (row.allow, len(row.texts) > 1))
    return [ordered[fold::FOLD_COUNT] for fold in range(FOLD_COUNT)]
