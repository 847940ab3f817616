"""The frame: the fixed prompt around the text that a screen scores. Callers cannot change it."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Protocol

from pydantic import BaseModel, ConfigDict, Field

from logitgate.gate.files import hash_json


class FrameConfig(BaseModel):
    """The text of a frame, stored with each screen. The defaults are those of format version 1."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    system: str = Field(
        "You sort the messages that people send to an assistant. Name the topics of the message, "
        "and say what it asks for.",
        max_length=2000,
    )
    opening: str = Field("", max_length=2000, description="The start of the user's turn.")
    closed: bool = Field(True, description="Whether `lead_in` is in the assistant's turn.")
    lead_in: str = Field("The message is about", max_length=200)


class FrameTokenizer(Protocol):
    """The methods of `ChatTokenizer` that a frame requires."""

    def render(self, messages: Sequence[Mapping[str, str]]) -> str: ...

    def encode(self, rendered: str) -> list[int]: ...

    def encode_text(self, text: str) -> list[int]: ...


class Frame:
    """A frame tokenized for one model, which wraps a text into the prompt of a screen's pass."""

    def __init__(self, chat: FrameTokenizer, frame_config: FrameConfig) -> None:
        self._chat = chat
        placeholder = secrets.token_hex(16)
        turns = [
            {"role": "system", "content": frame_config.system},
            {"role": "user", "content": frame_config.opening + placeholder},
        ]
        prefix, suffix = chat.render(turns).split(placeholder)
        self._prefix_ids = chat.encode(prefix)
        if not frame_config.closed:
            suffix = ""
        self._suffix_ids = chat.encode(suffix + frame_config.lead_in)

    def build_prompt(self, text: str) -> list[int]:
        return self._prefix_ids + self._chat.encode_text(text) + self._suffix_ids

    @property
    def sha256(self) -> str:
        """A hash that changes with the chat template, the tokenizer or the `FrameConfig`."""
        return hash_json(self.build_prompt("where is my café card? 42"))
