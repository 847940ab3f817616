"""A conversation as judges read it, in the same form for every API."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

ToolCallFault = Literal["cut_short", "malformed"]
TurnRole = Literal["system", "user", "assistant", "tool", "prompt"]
"""`prompt` is one prompt of a completion request. Prompts are independent of each other."""


@dataclass(frozen=True)
class ToolCall:
    """One call to a tool, by the model in this reply or in an earlier turn."""

    name: str
    """A tool in a namespace is spelled `namespace.name` or `namespace__name`."""
    args: Mapping[str, Any]
    fault: ToolCallFault | None = None
    """Why the call is denied without evaluating a rule."""
    raw_text: str = field(default="", compare=False)
    """The text that the model wrote, which is what is retained of a call with a `fault`."""
    is_dropped: bool = field(default=False, compare=False)
    """The client gets only the first call, because the request has `parallel_tool_calls` false."""


@dataclass(frozen=True)
class OfferedTool:
    """A tool that the request declares. `name` is spelled as in `ToolCall`."""

    name: str
    parameters: Mapping[str, object] | None = None
    """The JSON Schema of its arguments."""


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: TurnRole
    text: str
    calls: tuple[ToolCall, ...] = ()


Conversation = tuple[Turn, ...]


def group_exchanges(conversation: Conversation) -> list[list[int]]:
    """Return the turn indices of each exchange: a user turn and the replies to it.

    The first group has the turns before any user turn. A user turn with only tool results continues
    the current exchange. System turns are in no group.
    """
    groups: list[list[int]] = [[]]
    for index, turn in enumerate(conversation):
        after_results = index > 0 and conversation[index - 1].role == "tool"
        if turn.role == "user" and (turn.text.strip() or not after_results):
            groups.append([])
        if turn.role != "system":
            groups[-1].append(index)
    return groups


def strip_unread_blocks(conversation: Conversation, tags: Sequence[str]) -> Conversation:
    """Return `conversation` with the blocks of `tags` removed from user turns and prompts."""
    if not tags:
        return conversation
    return tuple(
        replace(turn, text=_remove_spans(turn.text, _find_tag_spans(turn.text, tags)))
        if turn.role in ("user", "prompt")
        else turn
        for turn in conversation
    )


def find_unread_spans(text: str, tags: Sequence[str]) -> list[tuple[int, int]]:
    """Return the spans of the blocks of `tags` in `text`, in order. Overlapping ones are joined."""
    spans: list[tuple[int, int]] = []
    for start, stop in sorted(_find_tag_spans(text, tags)):
        if spans and start < spans[-1][1]:
            spans[-1] = spans[-1][0], max(stop, spans[-1][1])
        else:
            spans.append((start, stop))
    return spans


def extract_user_text(text: str, tags: Sequence[str]) -> str:
    """Return `text` without the blocks of `tags`. A block that never closes runs to the end."""
    text = _remove_spans(text, _find_tag_spans(text, tags))
    openings = [_find_opening_tag(text, tag) for tag in tags]
    return text[: min((opening.start() for opening in openings if opening), default=None)]


def _find_opening_tag(text: str, tag: str) -> re.Match[str] | None:
    return re.search(rf"<{re.escape(tag)}[\s>]", text)


def _remove_spans(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Return `text` with a newline in place of each span."""
    pieces, position = [], 0
    for start, stop in sorted(spans):
        pieces.append(text[position:start])
        position = max(position, stop)
    return "\n".join([*pieces, text[position:]])


def _find_tag_spans(text: str, tags: Sequence[str]) -> Iterable[tuple[int, int]]:
    """Yield each tag's span from first opening to last closing, so its content cannot close it."""
    for tag in tags:
        opening = _find_opening_tag(text, tag)
        closing = text.rfind(f"</{tag}>")
        if opening and opening.start() < closing:
            yield opening.start(), closing + len(f"</{tag}>")
