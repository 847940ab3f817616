"""Makes the segments of a retry continue the reply that earlier attempts began."""

from collections.abc import Iterable

from logitgate.server.output.segments import ChoiceStart, ReasoningSegment, Segment, TextSegment


class ReplyContinuation:
    """Removes a retry's `ChoiceStart`, which has its prompt, and starts its text as a paragraph."""

    def __init__(self, earlier_segments: Iterable[Segment]) -> None:
        last_texts = {
            type(segment): segment.text
            for segment in earlier_segments
            if isinstance(segment, TextSegment | ReasoningSegment) and segment.text
        }
        self._open_kinds = {kind for kind, text in last_texts.items() if not text.endswith("\n")}
        """The kinds of text whose last line has not ended."""

    def adapt_segments(self, segments: Iterable[Segment]) -> list[Segment]:
        adapted: list[Segment] = []
        for segment in segments:
            if isinstance(segment, TextSegment | ReasoningSegment) and segment.text:
                if (kind := type(segment)) in self._open_kinds:
                    self._open_kinds.remove(kind)
                    adapted.append(kind(segment.choice_index, text="\n\n"))
            elif isinstance(segment, ChoiceStart):
                continue
            adapted.append(segment)
        return adapted
