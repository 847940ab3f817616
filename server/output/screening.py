"""Run the answer screens and guards over one choice, in parts, while it is generated."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from logitgate.gate.screen.sentences import Sentence, SentenceSplitter
from logitgate.server.policy.judges.judge import JudgeResult, PolicyInput
from logitgate.server.policy.policy import Policy


class AnswerScreening:
    """The output judge for one choice's text. Offsets count the pieces of its screen input."""

    def __init__(self, policy: Policy, policy_input: PolicyInput) -> None:
        self._policy, self._policy_input = policy, policy_input
        self._splitter = SentenceSplitter()
        self._queue: list[tuple[Sentence, int]] = []
        """The sentences that no screen has read yet, each with its end offset."""
        self._task: asyncio.Task[None] | None = None
        self._answer = ""
        """The text of the sentences that have left the queue."""
        self.input_offset = 0
        self.allowed_offset = 0
        """The text up to this offset may be released."""
        self.results: list[JudgeResult] = []
        self.is_denied = False

    def add_input(self, pieces: Sequence[str]) -> None:
        for piece in pieces:
            previous_sentence, sentence = self._splitter.add_token(piece)
            if previous_sentence:
                self._queue.append((previous_sentence, self.input_offset))
            self.input_offset += 1
            if sentence:
                self._queue.append((sentence, self.input_offset))
        self._start_task()

    def end_input(self) -> None:
        self._queue.append((self._splitter.flush(), self.input_offset))
        self._start_task()

    async def wait_for_verdicts(self) -> None:
        if self._task:
            await self._task

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def _start_task(self) -> None:
        if self._queue and not self.is_denied and (not self._task or self._task.done()):
            self._task = asyncio.create_task(self._evaluate_queue())

    async def _evaluate_queue(self) -> None:
        while self._queue:
            batch, self._queue = self._queue, []
            new_text, judged_length = "".join(s.text for s, _ in batch), len(self._answer)
            self._answer += new_text
            if new_text.strip():
                policy_input = replace(
                    self._policy_input,
                    sentences=[sentence for sentence, _ in batch if sentence.text.strip()],
                    answer=self._answer,
                    judged_length=judged_length,
                )
                results = await self._policy.evaluate_stage("answer", policy_input)
                self.results = select_worst_results([*self.results, *results])
            if any(result.verdict.denies for result in self.results):
                self.is_denied = True
                return
            self.allowed_offset = batch[-1][1]


def select_worst_results(results: Sequence[JudgeResult]) -> list[JudgeResult]:
    """Return each judge's least favourable result."""
    worst: dict[tuple[str, str], JudgeResult] = {}
    for result in results:
        key = result.verdict.judge, result.verdict.name
        worst[key] = min(worst.get(key, result), result, key=_get_rank)
    return list(worst.values())


def _get_rank(result: JudgeResult) -> tuple[bool, float]:
    return result.verdict.allow, result.verdict.score or 0.0
