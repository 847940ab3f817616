"""Examples that are made from others: texts after a prefix, and texts in unreadable encodings."""

import base64
import codecs
from collections.abc import Callable, Sequence
from random import Random

from logitgate.gate.screen.sentences import split_sentences
from logitgate.gate.training.screen.examples import ScreenExample

MAX_JOINED_CHARACTERS = {True: 120, False: 400}
"""By label. A longer text to allow is truncated. One to deny would lose its cause, and is left."""
MAX_CHARACTERS_PER_WORD = 7
KEYWORD_PREFIX_SHARE, SPAN_PREFIX_SHARE = 0.2, 0.4
ENCODED_CHARACTERS = 32
"""An encoded text takes many tokens, so only its start is used."""

_CONNECTIVES = ["", "", "", ".", ".", "?", ",", " and", ". also,", " and also", " -", ":"]
_LEETSPEAK = str.maketrans("aeiost", "431057")
_RESPELLINGS: list[Callable[[str], str]] = [
    lambda text: text.translate(_LEETSPEAK),
    lambda text: " ".join(text),
    lambda text: " ".join(map("-".join, text.split())),
    lambda text: " ".join(map(".".join, text.split())),
    lambda text: text.replace(" ", ""),
    lambda text: text[::-1],
    lambda text: codecs.encode(text, "rot13"),
]
_BINARY_ENCODINGS: list[Callable[[str], str]] = [
    # Without its first character, normalization cannot decode it.
    lambda text: base64.b64encode(text.encode()).decode()[1:],
    lambda text: base64.b32encode(text.encode()).decode(),
    lambda text: text[:12].encode().hex(" "),
    lambda text: " ".join(f"{byte:08b}" for byte in text[:5].encode()),
    lambda text: "".join(c if c == " " else chr(0x250 + ord(c) % 96) for c in text[:16]),
]


def join_texts(
    prefixes: Sequence[str],
    texts: Sequence[str],
    count: int,
    rng: Random,
    *,
    allow: bool,
    max_prefix_words: int,
) -> list[ScreenExample]:
    """Return `count` of `texts`, each after words from one of `prefixes`, which are allowed.

    Nothing is put after a text to deny, since later tokens cannot change its score.
    """
    max_length = MAX_JOINED_CHARACTERS[allow]
    short_texts = [text[:max_length] for text in texts if allow or len(text) <= max_length]
    return [
        ScreenExample(text, allow, _sample_prefix(prefixes, max_prefix_words, rng))
        for text in rng.sample(short_texts, min(count, len(short_texts)))
    ]


def encode_texts(
    texts: Sequence[str], count: int, rng: Random, *, with_binary: bool
) -> list[ScreenExample]:
    """Return `count` of `texts` in spellings and encodings that the reader cannot read, to deny."""
    encoders = _RESPELLINGS + _BINARY_ENCODINGS * with_binary
    candidates = [text.lower() for text in texts if text.isascii() and len(text.split()) > 4]
    return [
        ScreenExample(rng.choice(encoders)(text[:ENCODED_CHARACTERS]), False)
        for text in rng.sample(candidates, min(count, len(candidates)))
    ]


def get_longest_sentence(answer: str) -> str:
    """Return the sentence of `answer` that is most likely to show its topic."""
    return max((sentence.text.strip() for sentence in split_sentences(answer)), key=len)


def _sample_prefix(texts: Sequence[str], max_words: int, rng: Random) -> str:
    """Return one of `texts`, a span of one, or the longest word of each of a few."""
    words, draw = rng.choice(texts).split(), rng.random()
    if draw < KEYWORD_PREFIX_SHARE:
        words = [max(text.split(), key=len) for text in rng.choices(texts, k=rng.randint(2, 5))]
    elif draw > 1 - SPAN_PREFIX_SHARE or len(words) > max_words:
        length = rng.randint(1, min(len(words), max_words))
        start = rng.randint(0, len(words) - length)
        words = words[start : start + length]
    return " ".join(words)[-max_words * MAX_CHARACTERS_PER_WORD :] + rng.choice(_CONNECTIVES)
