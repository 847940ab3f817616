"""Splits a message into the passages that a screen scores: overlapping windows, and clauses.

Clauses are scored separately because the state of a whole message can hide an off-topic request
that accompanies an on-topic one.
"""

import math
import re
import unicodedata
from dataclasses import dataclass

from logitgate.gate.screen.sentences import Sentence

WINDOW_BYTES = 600
MIN_CLAUSE_WORDS = 3
# A shorter sentence of an answer does not identify a topic without its context.
MIN_INFORMATIVE_WORDS = 6
# Text without punctuation may join two requests, so a clause of this many words is also halved.
LONG_CLAUSE_WORDS = 13

_CLAUSE_BOUNDARY = re.compile(
    r"(?<=[.!?;。！？])\s+|(?<=[。！？])|(?<=[a-z][!?])(?=[a-z])|\n\s*|,\s+"
    r"|(?<!\s)\s++(?=(?:and|also|but|plus|then|btw|by the way)\b)"
)
_LEADING_CONJUNCTIONS = re.compile(r"^(?:(?:and|also|but|plus|then|btw|by the way|oh)\b[ ,]*+)++")
# NFKC sorts a run of combining marks in quadratic time, so text is normalized in bounded chunks. A
# chunk ends at an ASCII character where possible, since that ends any such run.
_NORMALIZATION_CHUNK = re.compile(r".{1,1000}[^\0-\x7f]{0,1000}", re.DOTALL)


@dataclass(frozen=True)
class Passage:
    """A normalized span of text that a screen scores as one unit."""

    text: str
    is_window: bool
    """True for a window of the message, and False for a single clause or sentence."""
    is_context: bool = False
    """True for a window that only concatenates sentences that are also scored separately."""


def split_passages(message: str) -> list[Passage]:
    """Return the distinct windows and clauses of `message`, ignoring case and whitespace."""
    text = _normalize_text(message)
    windows = _split_windows(" ".join(text.split()))
    passages = [Passage(_strip_punctuation(window), True) for window in windows]
    for clause in _split_clauses(text):
        parts = [clause]
        words = clause.split()
        if len(words) >= LONG_CLAUSE_WORDS:
            middle = len(words) // 2
            parts += [" ".join(words[:middle]), " ".join(words[middle:])]
        # The windows already cover a part that is longer than `WINDOW_BYTES`.
        passages += [Passage(part, False) for part in parts if len(part.encode()) <= WINDOW_BYTES]
    # Deduplicate by text and keep the first, so that a one-clause message is scored once.
    passages_by_text = {passage.text: passage for passage in reversed(passages)}
    return list(reversed(passages_by_text.values()))


def split_sentence_passages(sentence: Sentence) -> list[Passage]:
    """Return the sentence itself, preceded by its context window if it is not informative."""
    window, text = _normalize_passage(sentence.context), _normalize_passage(sentence.text)
    if text == window:
        return [Passage(text, True)]
    if len(sentence.text.split()) >= MIN_INFORMATIVE_WORDS:
        return [Passage(text, False)]
    return [Passage(window, True, is_context=True), Passage(text, False)]


def _normalize_passage(text: str) -> str:
    """Normalize `text` as a single passage, without splitting it."""
    return _strip_punctuation(" ".join(_normalize_text(text).split()))


def _normalize_text(text: str) -> str:
    chunks = _NORMALIZATION_CHUNK.findall(text)
    return "".join(unicodedata.normalize("NFKC", chunk) for chunk in chunks).lower()


def _split_clauses(text: str) -> list[str]:
    clauses = []
    for part in _CLAUSE_BOUNDARY.split(text):
        clause = " ".join(part.split())
        clause = _LEADING_CONJUNCTIONS.sub("", clause)
        clause = _strip_punctuation(clause)
        if len(clause.split()) >= MIN_CLAUSE_WORDS or len(clause.encode()) > 24:
            clauses.append(clause)
    return clauses


def _split_windows(text: str) -> list[str]:
    """Split `text` into overlapping windows of equal size, so that each phrase is whole in one."""
    data = text.encode()
    min_overlap = WINDOW_BYTES // 4
    count = math.ceil(max(len(data) - min_overlap, 1) / (WINDOW_BYTES - min_overlap))
    stride = max(len(data) - WINDOW_BYTES, 0) / max(count - 1, 1)
    starts = [round(index * stride) for index in range(count)]
    return [data[start : start + WINDOW_BYTES].decode(errors="ignore") for start in starts]


def _strip_punctuation(text: str) -> str:
    return text.strip(" .,!?;:") or text
