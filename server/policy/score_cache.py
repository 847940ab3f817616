"""Caches the scores of turns, so that a conversation's next request reads only its new text."""

import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence

from logitgate.server.policy.judges.judge import Score

MAX_CACHED_SCORES = 100_000


class ScoreCache:
    """An LRU cache by the hash of a text. It survives a config reload."""

    def __init__(self) -> None:
        self._scores: OrderedDict[bytes, Score] = OrderedDict()

    def __len__(self) -> int:
        return len(self._scores)

    async def get_scores(
        self,
        namespace: str,
        texts: Sequence[str],
        compute_scores: Callable[[list[str]], Awaitable[Sequence[Score]]],
    ) -> list[Score]:
        """Return the score of each text. `namespace` must identify the screen and the caller."""
        keys = {text: hashlib.sha256(f"{namespace}\n{text}".encode()).digest() for text in texts}
        scores = {text: self._scores[key] for text, key in keys.items() if key in self._scores}
        if new_texts := [text for text in keys if text not in scores]:
            scores |= zip(new_texts, await compute_scores(new_texts), strict=True)
        for text, key in keys.items():
            self._scores[key] = scores[text]
            self._scores.move_to_end(key)
        while len(self._scores) > MAX_CACHED_SCORES:
            self._scores.popitem(last=False)
        return [scores[text] for text in texts]
