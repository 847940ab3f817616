"""Runs screens of format versions 1 to 3, with one-token requests to a host's own engine."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakValueDictionary

import numpy as np

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.screen.passage.frame import Frame, FrameConfig
from logitgate.gate.screen.passage.head import PassageScreen, SkimResult, get_unsettled_texts
from logitgate.gate.screen.passage.passages import (
    WINDOW_BYTES,
    Passage,
    split_passages,
    split_sentence_passages,
)
from logitgate.gate.screen.passage.states import HiddenStateResult
from logitgate.gate.screen.sentences import Sentence
from logitgate.gate.screen.token_screen import Array
from logitgate.server.engine.context import offload_if_large
from logitgate.server.engine.messages import ONE_TOKEN, EngineRequest, HiddenStateParams
from logitgate.server.hosts.host import Host
from logitgate.server.policy.judges.judge import PolicyInput, Score
from logitgate.server.policy.score_cache import ScoreCache

MIN_PASSAGE_LIMIT = 256
INITIAL_CONCURRENCY = 8
"""How many texts of one request are submitted at once. The rest share a per-caller semaphore."""


class StateReader:
    """Computes the final hidden states of texts on the engine of one host."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._get_frame = lru_cache(16)(lambda frame_config: Frame(host.chat, frame_config))
        self._semaphores: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self.score_cache = ScoreCache()

    def get_binding(self, frame_config: FrameConfig) -> dict[str, str]:
        """Return the hashes that a screen must match. The first call hashes the weights."""
        frame = self._get_frame(frame_config)
        return {"host_sha256": self._host.checkpoint.sha256, "frame_sha256": frame.sha256}

    async def read_states(
        self,
        frame_config: FrameConfig,
        texts: Sequence[str],
        caller_id: str,
        salt: str,
        initial_concurrency: int = INITIAL_CONCURRENCY,
    ) -> Array:
        """Return the states of `texts`, with shape [len(texts), hidden_size]."""
        engine = self._host.engine
        max_concurrency = max(2, engine.max_sequences // 32)
        semaphore = self._semaphores.setdefault(caller_id, asyncio.Semaphore(max_concurrency))
        frame = self._get_frame(frame_config)
        pause_tasks = [asyncio.create_task(engine.pause_for_batch())] if len(texts) > 1 else []
        read_tasks = []
        for index, text in enumerate(texts):
            limiter = nullcontext() if index < initial_concurrency else semaphore
            coroutine = self._read_state(frame, text, caller_id, salt, limiter)
            read_tasks.append(asyncio.create_task(coroutine))
        try:
            return np.stack(await asyncio.gather(*read_tasks))
        finally:
            for task in read_tasks:
                task.cancel()
            # Cancelling a pause task could leave the engine paused.
            await asyncio.shield(asyncio.gather(*pause_tasks))

    async def _read_state(
        self,
        frame: Frame,
        text: str,
        caller_id: str,
        salt: str,
        limiter: AbstractAsyncContextManager[None],
    ) -> Array:
        async with limiter:
            prompt = frame.build_prompt(text)
            self._host.context_limit.check_prompt_length(prompt, 1)
            request = EngineRequest(
                prompt, HiddenStateParams(), ONE_TOKEN, caller_id, f"screen-{salt}"
            )
            async with aclosing(self._host.run_request(request)) as stream:
                (output,) = [output async for output in stream]
        if not isinstance(output.gate_result, HiddenStateResult):
            raise RequestError("engine_failed", "The engine sent no state.", 5)
        return np.frombuffer(output.gate_result.state, np.float32)


@dataclass(frozen=True)
class PassageScorer:
    """Scores turns and sentences with one screen, from the states that `reader` computes."""

    screen: PassageScreen
    reader: StateReader
    host: Host
    """The host whose requests are judged. With `runs_on`, `reader` belongs to another host."""
    skim: bool

    @property
    def max_passages(self) -> int:
        """The limit on uncached passages in one request."""
        return max(MIN_PASSAGE_LIMIT, self.host.context_limit.max_tokens // 8)

    async def score_turns(self, texts: Sequence[str], policy_input: PolicyInput) -> list[Score]:
        async def compute_scores(new_texts: list[str]) -> list[Score]:
            return await self._score_passages(await self._split_passages(new_texts), policy_input)

        namespace = f"{self.screen.sha256}{self.skim}{policy_input.cache_salt}"
        return await self.reader.score_cache.get_scores(namespace, texts, compute_scores)

    async def score_sentences(
        self, sentences: Sequence[Sentence], policy_input: PolicyInput
    ) -> list[Score]:
        groups = list(map(split_sentence_passages, sentences))
        return await self._score_passages(groups, policy_input)

    async def _split_passages(self, texts: list[str]) -> list[list[Passage]]:
        """Split `texts` into passages, or refuse more than `max_passages`. Never truncate."""
        character_count = sum(map(len, texts))
        if character_count <= self.max_passages * WINDOW_BYTES:
            passages = await offload_if_large(
                character_count, lambda: list(map(split_passages, texts))
            )
            if sum(map(len, passages)) <= self.max_passages:
                return passages
        raise RequestError(
            "context_exceeded",
            f"A screen reads {self.max_passages:,} clauses and windows of new text in one "
            "request, and this has more. Send less.",
        )

    async def _score_passages(
        self, groups: list[list[Passage]], policy_input: PolicyInput
    ) -> list[Score]:
        def skim_groups() -> list[list[SkimResult]]:
            return [
                [self.screen.skim_passage(passage, settle=self.skim) for passage in group]
                for group in groups
            ]

        character_count = sum(len(passage.text) for group in groups for passage in group)
        skimmed_groups = await offload_if_large(character_count, skim_groups)
        states: dict[str, Array] = {}
        if texts := get_unsettled_texts([result for group in skimmed_groups for result in group]):
            caller_id, salt = policy_input.caller.identity, policy_input.cache_salt
            rows = await self.reader.read_states(self.screen.frame_config, texts, caller_id, salt)
            states |= zip(texts, rows, strict=True)

        def get_states(passage_texts: Sequence[str]) -> Array:
            return np.stack([states[text] for text in passage_texts])

        return [self.screen.compute_score(group, get_states) for group in skimmed_groups]
