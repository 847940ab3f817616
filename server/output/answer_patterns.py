"""Run a policy's answer patterns over every choice of one attempt."""

from logitgate.server.output.masking import MaskOptions, SegmentMasker
from logitgate.server.output.segments import ReasoningSegment, Segment, TextSegment
from logitgate.server.policy.judges.judge import JudgeResult
from logitgate.server.policy.judges.pattern import AnswerPatternJudge, offload_if_long
from logitgate.server.policy.policy import Policy


class AnswerPatterns:
    """Enforced patterns mask each choice as it streams. Shadow patterns read it at its end."""

    def __init__(self, policy: Policy, choice_count: int, options: MaskOptions) -> None:
        self._policy = policy
        judges_by_mode = {judge.denial.enforced: judge for judge in policy.answer_pattern_judges}
        self._enforced, self._shadow = judges_by_mode.get(True), judges_by_mode.get(False)
        self._maskers: list[SegmentMasker] = []
        if self._enforced:
            patterns, is_screened = self._enforced.patterns, bool(policy.sentence_judges)
            self._maskers = [
                SegmentMasker(patterns, options, is_screened) for _ in range(choice_count)
            ]
        self._keeps_text = bool(self._shadow or policy.keep_denied_days)
        self._pieces: dict[tuple[int, type[Segment]], list[str]] = {}
        """By choice and kind of segment, the text before it is masked."""
        self._final_results: list[JudgeResult] | None = None
        self.is_denied = False

    @property
    def results(self) -> list[JudgeResult]:
        """Before `finish`, those for the text so far, which an interrupted request records."""
        if self._final_results is None:
            return self._build_enforced_results("")
        return self._final_results

    def add_segments(self, segments: list[Segment]) -> list[Segment]:
        """Take one choice's next segments, and return those that are decided, with their masks."""
        choice_index = segments[0].choice_index
        if self._keeps_text:
            for segment in segments:
                if isinstance(segment, TextSegment | ReasoningSegment):
                    self._pieces.setdefault((choice_index, type(segment)), []).append(segment.text)
        if not self._maskers:
            return segments
        masker = self._maskers[choice_index]
        released = masker.add_segments(segments)
        self.is_denied |= masker.is_denied
        return released

    async def finish(self) -> None:
        texts = ["".join(pieces) for pieces in self._pieces.values()]
        results = self._build_enforced_results("\n".join(texts))
        if shadow := self._shadow:
            length = sum(map(len, texts))
            results += await offload_if_long(length, lambda: _evaluate_texts(shadow, texts))
        self._final_results = [await self._policy.prepare_retention(result) for result in results]

    def _build_enforced_results(self, text: str) -> list[JudgeResult]:
        matches = [match for masker in self._maskers for match in masker.matches]
        return self._enforced.build_results(matches, text) if self._enforced else []


def _evaluate_texts(judge: AnswerPatternJudge, texts: list[str]) -> list[JudgeResult]:
    matches = [match for text in texts for match in judge.patterns.find_matches(text)]
    return judge.build_results(matches, "\n".join(texts))
