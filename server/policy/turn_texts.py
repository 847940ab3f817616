"""The texts of a conversation that a screen, a guard or a pattern reads, and edits of them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from logitgate.server.policy.conversation import (
    Conversation,
    find_unread_spans,
    group_exchanges,
    strip_unread_blocks,
)

WITHHELD = "[withheld]"
"""What the model reads in place of a tool result that a screen or a guard has masked."""


class TurnText(NamedTuple):
    """A turn's whole text, or one `unread` block of it."""

    turn: int
    text: str
    start: int = 0


class TurnTexts:
    """Divides a conversation into its last exchange, which is denied, and earlier ones."""

    def __init__(self, conversation: Conversation, unread_tags: Sequence[str]) -> None:
        self._conversation, self._unread_tags = conversation, unread_tags
        self.without_unread = strip_unread_blocks(conversation, unread_tags)
        *self._earlier_exchanges, self.last_turns = group_exchanges(self.without_unread)
        self.earlier_turns = [turn for exchange in self._earlier_exchanges for turn in exchange]

    def collect_texts(self, turns: Iterable[int], targets: Collection[str]) -> list[TurnText]:
        """Return the texts of `turns` that `targets` names, except blank ones.

        `user` is a whole turn, with its `unread` blocks. Those also count as `tool-results`.
        """
        texts = []
        for index in turns:
            turn = self._conversation[index]
            is_from_user = turn.role in ("user", "prompt")
            if is_from_user and "user" in targets:
                texts.append(TurnText(index, turn.text))
            elif is_from_user and "tool-results" in targets:
                spans = find_unread_spans(turn.text, self._unread_tags)
                texts += (TurnText(index, turn.text[start:stop], start) for start, stop in spans)
            elif turn.role == "tool" and "tool-results" in targets:
                texts.append(TurnText(index, turn.text))
        return [text for text in texts if text.text.strip()]

    def find_dropped_turns(self, denied_turns: Collection[int]) -> frozenset[int]:
        """Return the turns of each earlier exchange that has one of `denied_turns`."""
        return frozenset(
            turn
            for exchange in self._earlier_exchanges
            if any(turn in denied_turns for turn in exchange)
            for turn in exchange
        )

    def withhold_texts(self, texts: Iterable[TurnText]) -> dict[int, str]:
        """Return the new text of each turn that has one of `texts`."""
        texts_by_turn = defaultdict(list)
        for text in texts:
            texts_by_turn[text.turn].append(text)
        replacements = {}
        for index, turn_texts in texts_by_turn.items():
            edited = self._conversation[index].text
            is_tool_turn = self._conversation[index].role == "tool"
            for _, original, start in sorted(turn_texts, key=lambda text: -text.start):
                mask = WITHHELD if is_tool_turn else _withhold_block(original)
                edited = edited[:start] + mask + edited[start + len(original) :]
            replacements[index] = edited
        return replacements


def _withhold_block(block: str) -> str:
    """The tag stays, so that the mask does not count as the user's own text."""
    tag = re.split(r"[\s>]", block, maxsplit=1)[0].removeprefix("<")
    return f"<{tag}>{WITHHELD}</{tag}>"
