"""The format of `/generate`."""

from logitgate.gate.protocol import wire
from logitgate.server.api.encoders.base import ChoiceState, Event, ResponseEncoder
from logitgate.server.output.segments import DENIED, ChoiceEnd, Segment, TextSegment

_FINISH_REASONS = {DENIED: "gate", "stop": "stop"}


class GenerateEncoder(ResponseEncoder):
    path = wire.GenerateRequest.path

    def get_event_name(self, event: Event) -> str:
        if "error" in event:
            return "error"
        return "done" if "id" in event else "token"

    def build_reply(self) -> Event:
        (choice,) = self._choices
        finish_reason = choice.end.finish_reason if choice.end else ""
        return {
            "id": self._options.request_id,
            "model": self._options.model,
            "text": (choice.join_text() or "") + self._append_denial_text(choice),
            "tokens": [token for segment in choice.segments for token in _format_tokens(segment)],
            "finish_reason": _FINISH_REASONS.get(finish_reason, "length"),
        }

    def _encode_segment(self, segment: Segment, choice: ChoiceState) -> list[Event]:
        if isinstance(segment, TextSegment):
            return [{"text": segment.text, "tokens": _format_tokens(segment)}]
        if not isinstance(segment, ChoiceEnd):
            return []
        self.carrier = self.build_reply()
        if text := self._append_denial_text(choice):
            return [{"text": text, "tokens": []}, self.carrier]
        return [self.carrier]


def _format_tokens(segment: Segment) -> list[Event]:
    """On this route the engine reports each token's logit as its log-probability."""
    tokens = []
    for token_id, alternatives in zip(segment.token_ids, segment.logprobs, strict=True):
        sampled = alternatives[token_id]
        tokens.append(
            {"id": token_id, "text": sampled.decoded_token or "", "logit": sampled.logprob}
        )
    return tokens
