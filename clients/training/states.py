"""The reader's states from a running server, cached on disk so that a run resumes."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.gate import artifact
from logitgate.gate.errors import DataError
from logitgate.gate.files import hash_json
from logitgate.gate.progress import show_progress
from logitgate.gate.training.screen.examples import Parts, States

MAX_SHARD_TEXTS = 256
MAX_SHARD_CHARACTERS = 12_000


class StateCache:
    """Maps texts to their tokens' states. `binding` identifies the reader that they are from."""

    def __init__(self, directory: Path, binding: dict[str, str]) -> None:
        self.binding = binding
        # States from another reader stay in their own directory, and are never mixed with these.
        self._directory = directory / binding["reader_sha256"][:16]
        self._states: dict[Parts, list[States]] = {}
        for path in sorted(self._directory.glob("*.safetensors")):
            shard = artifact.load_artifact(path, "token-states")
            self._add_shard(shard.tensors["states"], **shard.provenance)

    @classmethod
    async def open(cls, runner: CaseRunner, directory: Path) -> Self:
        probe = await runner.call_with_retries(lambda: runner.client.token_states([["hello"]]))
        return cls(directory, probe.binding)

    def __call__(self, parts: Parts) -> list[States]:
        return self._states[parts]

    async def fetch_missing(
        self, runner: CaseRunner, passes: Iterable[Parts], *, progress: bool
    ) -> None:
        unique_passes = list(dict.fromkeys(passes))
        missing_passes = [parts for parts in unique_passes if parts not in self._states]
        cached_count = len(unique_passes) - len(missing_passes)
        with show_progress("States", len(unique_passes), cached_count, show=progress) as advance:

            async def process_shard(shard: list[Parts]) -> None:
                await self._fetch_shard(runner, list(map(list, shard)))
                for _ in shard:
                    advance()

            await runner.run_concurrently(_split_shards(missing_passes), process_shard)

    async def _fetch_shard(self, runner: CaseRunner, texts: list[list[str]]) -> None:
        response = await runner.call_with_retries(lambda: runner.client.token_states(texts))
        if response.binding != self.binding:
            raise DataError("The server's reader changed. Restore it, and run this again.")
        states = np.concatenate(response.arrays)
        path = self._directory / f"{hash_json(texts)[:16]}.safetensors"
        provenance = {"texts": texts, "token_counts": response.token_counts}
        artifact.save_artifact(path, "token-states", {"states": states}, provenance)
        self._add_shard(states, texts, response.token_counts)

    def _add_shard(
        self, states: States, texts: Sequence[Sequence[str]], token_counts: Sequence[Sequence[int]]
    ) -> None:
        ends = np.cumsum([count for counts in token_counts for count in counts])
        part_states = iter(np.split(states, ends))
        for parts in texts:
            self._states[tuple(parts)] = [next(part_states) for _ in parts]


def _split_shards(passes: Iterable[Parts]) -> Iterator[list[Parts]]:
    shard: list[Parts] = []
    character_count = 0
    for parts in passes:
        length = sum(map(len, parts))
        is_full = len(shard) == MAX_SHARD_TEXTS or character_count + length > MAX_SHARD_CHARACTERS
        if shard and is_full:
            yield shard
            shard, character_count = [], 0
        shard.append(parts)
        character_count += length
    if shard:
        yield shard
