"""A linear classifier on hashed n-grams. It needs no model pass, and takes microseconds."""

import itertools
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from logitgate.gate.screen.passage.passages import Passage

BUCKET_COUNT = 2**16
_WORD = re.compile(r"\w+|\S")
_NUMBER = re.compile(r"\d+")

Buckets = NDArray[np.int64]
Values = NDArray[np.float32]


def split_words(text: str) -> list[bytes]:
    """Split `text` into words and punctuation marks, with every number replaced by 0."""
    return [word.encode() for word in _WORD.findall(_NUMBER.sub("0", text))]


def hash_words(text: str) -> set[int]:
    return set(map(zlib.crc32, split_words(text)))


def compute_buckets(text: str) -> Buckets:
    """Return the hash buckets of the word bigrams and the 3- to 5-byte n-grams of `text`."""
    spaced = [b" %s " % word for word in split_words(text)]
    bigrams = map(b"".join, itertools.pairwise([b"", *spaced, b"\n"]))
    ngrams = (
        word[offset : offset + length]
        for word in spaced
        for length in (3, 4, 5)
        for offset in range(len(word) - length + 1)
    )
    hashes = map(zlib.crc32, itertools.chain(bigrams, ngrams))
    return np.unique(np.fromiter(hashes, np.int64) % BUCKET_COUNT)


def compute_feature_values(idf: Values, buckets: Buckets) -> Values:
    """Return the `idf` values of `buckets`, scaled to unit L2 norm."""
    values: Values = idf[buckets] / np.linalg.norm(idf[buckets])
    return values


@dataclass(frozen=True)
class LexicalModel:
    """The weights of a screen's linear classifier, and its vocabulary of known words."""

    idf: Values
    """The inverse document frequency of each bucket."""
    weights: Values
    """The weight of each bucket, followed by the bias."""
    known_words: frozenset[int]
    """The `hash_words` values of the words that are common in the allowed training rows."""

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, NDArray[Any]]) -> Self:
        return cls(tensors["rarity"], tensors["words"], frozenset(tensors["familiar"].tolist()))

    def compute_logit(self, passage: Passage) -> float:
        buckets = compute_buckets(passage.text)
        values = compute_feature_values(self.idf, buckets)
        return float(self.weights[buckets] @ values + self.weights[-1])

    def has_only_known_words(self, passage: Passage) -> bool:
        """Return whether `passage` has no unknown word, which could be its only off-topic one."""
        return passage.is_context or hash_words(passage.text) <= self.known_words
