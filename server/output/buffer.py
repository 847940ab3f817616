"""The only place where output waits for a verdict."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from logitgate.server.output.answer_patterns import AnswerPatterns
from logitgate.server.output.masking import MaskOptions
from logitgate.server.output.screening import AnswerScreening, select_worst_results
from logitgate.server.output.segments import ChoiceEnd, Segment
from logitgate.server.policy.judges.judge import JudgeResult, PolicyInput
from logitgate.server.policy.policy import Policy


class OutputBuffer:
    """Releases, masks or withholds the segments of one attempt. Generation never waits for it."""

    def __init__(
        self,
        policy: Policy,
        policy_input: PolicyInput,
        choice_count: int,
        mask_options: MaskOptions,
    ) -> None:
        self._policy, self._policy_input = policy, policy_input
        self._open_choice_count = choice_count
        self._screenings: list[AnswerScreening] = []
        if policy.sentence_judges:
            self._screenings = [AnswerScreening(policy, policy_input) for _ in range(choice_count)]
        self._enforces_screens = any(judge.denial.enforced for judge in policy.sentence_judges)
        self._patterns: AnswerPatterns | None = None
        if policy.answer_pattern_judges:
            self._patterns = AnswerPatterns(policy, choice_count, mask_options)
        self._buffers_calls = bool(policy.enforced_stages - {"request"})
        self._unscreened: list[deque[tuple[Segment, int]]] = [deque() for _ in self._screenings]
        """By choice, each segment with the offset that its screens must reach."""
        self._final_segments: list[Segment] = []
        """Those that wait for every choice's end, for every verdict and for the commit."""
        self._ends: list[ChoiceEnd] = []
        self.call_results: list[JudgeResult] = []
        """The commit replaces those that a limit or an approval changes."""
        self.is_text_allowed = False
        """Whether `finish` has judged all the text, and none of it is denied."""
        self._is_truncated = False

    @property
    def results(self) -> list[JudgeResult]:
        screened = [result for screening in self._screenings for result in screening.results]
        matched = self._patterns.results if self._patterns else []
        return [*matched, *select_worst_results(screened), *self.call_results]

    @property
    def ends(self) -> Sequence[ChoiceEnd]:
        return self._ends

    @property
    def is_screen_denied(self) -> bool:
        """Whether a pattern, a screen or a guard has denied the text of a choice."""
        if self._patterns and self._patterns.is_denied:
            return True
        return self._enforces_screens and any(screen.is_denied for screen in self._screenings)

    def add_segments(self, segments: list[Segment]) -> list[Segment]:
        """Take one choice's next segments, and return all that may be released now."""
        if segments and self._patterns:
            segments = self._patterns.add_segments(segments)
        if not segments:
            return segments
        first, last = segments[0], segments[-1]
        if self._screenings:
            pieces = [piece for segment in segments for piece in segment.screen_input]
            self._screenings[first.choice_index].add_input(pieces)
        if isinstance(last, ChoiceEnd) and self._add_end(last):
            self._final_segments += segments
            segments = []
        if not self._enforces_screens:
            return segments
        offset = self._screenings[first.choice_index].input_offset
        self._unscreened[first.choice_index] += ((segment, offset) for segment in segments)
        return [] if self.is_screen_denied else self._take_screened()

    async def finish(self) -> None:
        """Judge the calls and the rest of the text."""
        if self._patterns:
            await self._patterns.finish()
        if self.is_screen_denied:
            return
        for end in sorted(self._ends, key=lambda end: end.choice_index):
            if end.calls:
                policy_input = replace(self._policy_input, calls=end.calls)
                self.call_results += await self._policy.evaluate_stage("tool_call", policy_input)
        reasons = {result.verdict.reason for result in self.call_results if result.is_final_denial}
        self._is_truncated = reasons == {"cut_short"}
        if reasons - {"cut_short"} and not self._policy.max_tool_retries:
            return
        for screening in self._screenings:
            await screening.wait_for_verdicts()
            if self.is_screen_denied:
                return
        self.is_text_allowed = True

    def take_remaining(self) -> list[Segment] | None:
        """After `finish` and the commit, return the rest, or None if the attempt is denied."""
        if not self.is_text_allowed:
            return None
        if self._is_truncated:
            return self._remove_calls([*self._take_screened(), *self._final_segments])
        if any(result.verdict.denies for result in self.call_results):
            return None
        return [*self._take_screened(), *self._final_segments]

    def take_prose(self) -> list[Segment]:
        """Return what is released of an attempt that is retried: no call, and no `ChoiceEnd`."""
        segments = [*self._take_screened(), *self._final_segments] if self.is_text_allowed else []
        return [s for s in segments if not (s.contains_call or isinstance(s, ChoiceEnd))]

    def close(self) -> None:
        for screening in self._screenings:
            screening.cancel()

    def _add_end(self, end: ChoiceEnd) -> bool:
        """Return whether the segments that came with `end` must wait for `finish`."""
        self._ends.append(end)
        self._open_choice_count -= 1
        if self._screenings:
            self._screenings[end.choice_index].end_input()
        # The last choice's end carries the receipt.
        return not self._open_choice_count or (self._buffers_calls and bool(end.calls))

    def _take_screened(self) -> list[Segment]:
        released = []
        for queue, screening in zip(self._unscreened, self._screenings, strict=True):
            while queue and queue[0][1] <= screening.allowed_offset:
                released.append(queue.popleft()[0])
        return released

    def _remove_calls(self, segments: Sequence[Segment]) -> list[Segment]:
        """One truncated call withholds all, and each choice with calls ends as its choice did."""
        truncated = next(end for end in self._ends if end.has_truncated_call)
        for end in self._ends:
            if end.calls:
                end.finish_reason, end.stop_reason = truncated.finish_reason, truncated.stop_reason
        return [segment for segment in segments if not segment.contains_call]
