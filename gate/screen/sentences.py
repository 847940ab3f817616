"""Splits a streamed answer into the sentences that a screen scores."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

CONTEXT_BYTES = 600
MAX_SENTENCE_TOKENS = 48
LEAD_IN_WORDS = 6
MAX_LEAD_IN_CHARACTERS = 48

_SENTENCE_END = re.compile(r"""[.!?]["'”’)*]{0,2}\Z""")
_HARD_BREAK = re.compile(r"[\n。！？]")
# Approximates a tokenizer, with a similar number of tokens.
_PSEUDO_TOKEN = re.compile(r"\s?(?:[^\W\d]{1,8}|\S)|\s")


@dataclass(frozen=True)
class Sentence:
    """One sentence of an answer, with the text that precedes it."""

    text: str
    context: str
    """The answer through the end of this sentence, truncated to its last `CONTEXT_BYTES`."""

    @property
    def lead_in(self) -> str:
        """The words before the sentence, which a token screen reads but does not score again."""
        preceding_text = self.context.removesuffix(self.text)[-MAX_LEAD_IN_CHARACTERS:]
        return " ".join(preceding_text.split()[-LEAD_IN_WORDS:])


class SentenceSplitter:
    """Incrementally splits an answer into sentences, one token at a time."""

    def __init__(self) -> None:
        self._tokens: list[str] = []
        self._context = ""

    def add_token(self, token: str) -> tuple[Sentence | None, Sentence | None]:
        """Return the sentence that ended before `token` and the one that ends with it, if any."""
        previous_sentence = None
        if (
            token[:1].isspace()
            and _SENTENCE_END.search("".join(self._tokens[-3:]))
            and self._has_words()
        ):
            previous_sentence = self.flush()
        self._tokens.append(token)
        ended = len(self._tokens) >= MAX_SENTENCE_TOKENS or (
            _HARD_BREAK.search(token) and self._has_words()
        )
        return previous_sentence, self.flush() if ended else None

    def flush(self) -> Sentence:
        """Return the buffered tokens as a sentence, and clear the buffer."""
        text = "".join(self._tokens)
        self._tokens = []
        window_bytes = max(CONTEXT_BYTES, len(text.encode()))
        window = (self._context + text).encode()[-window_bytes:]
        self._context = window.decode(errors="ignore")
        return Sentence(text, self._context)

    def _has_words(self) -> bool:
        """Return whether the buffer has a letter. A list number such as `1.` is not a sentence."""
        return any(map(str.isalpha, "".join(self._tokens)))


def split_pseudo_tokens(text: str) -> Iterable[str]:
    """Split `text` into approximate tokens, for use where its real tokens are unavailable."""
    return _PSEUDO_TOKEN.findall(text)


def split_sentences(answer: str) -> list[Sentence]:
    splitter = SentenceSplitter()
    sentences = [
        sentence
        for token in split_pseudo_tokens(answer)
        for sentence in splitter.add_token(token)
        if sentence
    ]
    return [sentence for sentence in (*sentences, splitter.flush()) if sentence.text.strip()]
