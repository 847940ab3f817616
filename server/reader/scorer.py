"""Scores turns and sentences with a token screen, from the reader's states."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from logitgate.gate.screen.sentences import Sentence
from logitgate.gate.screen.token_screen import TokenScreen, compute_token_logits
from logitgate.server.policy.judges.judge import PolicyInput, Score
from logitgate.server.reader.reader import Reader
from logitgate.server.reader.text_limit import TextLimit

if TYPE_CHECKING:
    from logitgate.gate.screen.windows import Window

MIN_TEXT_LIMIT_BYTES = 2**18
TEXT_BYTES_PER_CONTEXT_TOKEN = 8
"""A conversation that fits the host's context must be readable when no score is cached."""


@dataclass(frozen=True)
class TokenScorer:
    """The `Scorer` of one token screen on one host."""

    screen: TokenScreen
    reader: Reader
    get_context_length: Callable[[], int]
    """The host's, which is known only once its engine runs."""

    async def score_turns(self, texts: Sequence[str], policy_input: PolicyInput) -> list[Score]:
        async def compute_scores(new_texts: list[str]) -> list[Score]:
            token_lists = await self._encode_texts(new_texts)
            split_windows = self.reader.model.tokenizer.split_windows
            return await self._score_windows(list(map(split_windows, token_lists)), policy_input)

        namespace = f"{self.screen.sha256}{policy_input.cache_salt}"
        return await self.reader.score_cache.get_scores(namespace, texts, compute_scores)

    async def score_sentences(
        self, sentences: Sequence[Sentence], policy_input: PolicyInput
    ) -> list[Score]:
        parts = [part for sentence in sentences for part in (sentence.lead_in, sentence.text)]
        token_lists = await self._encode_texts(parts)
        split_windows = self.reader.model.tokenizer.split_windows
        windows_by_text = [
            split_windows(lead_in_ids + text_ids, len(lead_in_ids))
            for lead_in_ids, text_ids in zip(token_lists[::2], token_lists[1::2], strict=True)
        ]
        return await self._score_windows(windows_by_text, policy_input)

    async def _encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        context_bytes = TEXT_BYTES_PER_CONTEXT_TOKEN * self.get_context_length()
        max_bytes = max(MIN_TEXT_LIMIT_BYTES, context_bytes)
        limit = TextLimit(max_bytes, max_tokens=max_bytes // 2)
        return await limit.encode_texts(self.reader.model.tokenizer, texts)

    async def _score_windows(
        self, windows_by_text: "list[list[Window]]", policy_input: PolicyInput
    ) -> list[Score]:
        window_logits = await self.reader.map_windows(
            list(itertools.chain.from_iterable(windows_by_text)),
            policy_input.caller.identity,
            partial(compute_token_logits, self.screen.weights),
        )
        remaining_logits = iter(window_logits)
        scores: list[Score] = []
        for windows in windows_by_text:
            logits = list(itertools.islice(remaining_logits, len(windows)))
            scores.append(self.screen.compute_score(np.concatenate(logits)) if logits else None)
        return scores
