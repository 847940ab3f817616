"""The output of gpt-oss: messages, each with a header that names its channel and its recipient."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import JsonValue

from logitgate.server.output.syntax import RawCall, ToolCallSyntax
from logitgate.server.policy.calls import STRICT_JSON_DECODER
from logitgate.server.policy.conversation import OfferedTool

_MESSAGE = re.compile(r"(?P<text>.+?)(?:(?P<end><\|(?:end|call|return)\|>)|\Z)", re.DOTALL)
_HEADER = re.compile(
    r"(?:<\|start\|>assistant)?(?: ?to=(?P<first_recipient>[^\s<]++))?"
    r"<\|channel\|>(?P<channel>analysis|commentary|final)(?: to=(?P<recipient>[^\s<]++))?"
    r" ?(?:<\|constrain\|> ?\w++|json)?"
)


class HarmonyMessage(NamedTuple):
    """One message of an output. If it has a recipient or its header is invalid, it is a `call`."""

    channel: str | None
    body: str
    call: RawCall | None


class HarmonySyntax(ToolCallSyntax):
    """Any message with a recipient is a call, on any channel."""

    def __init__(self) -> None:
        # Harmony takes any further word of a header as the recipient, also without `to=`.
        headers = ["<|channel|>commentary", "<|channel|>analysis ", "<|channel|>final f"]
        super().__init__([" to=", "<|start|>assistant ", *headers])

    def read_calls(self, content: str, tools: Sequence[OfferedTool]) -> Iterator[RawCall]:
        return (message.call for message in split_messages(content) if message.call)


def split_messages(output: str) -> Iterator[HarmonyMessage]:
    """Split the whole `output`, decoded with its special tokens."""
    for match in _MESSAGE.finditer(output):
        header_text, separator, body = match["text"].partition("<|message|>")
        header = _HEADER.fullmatch(header_text)
        recipient = header and (header["recipient"] or header["first_recipient"])
        if header and not recipient:
            yield HarmonyMessage(header["channel"], body, None)
        elif recipient and separator and match["end"]:
            name = recipient.removeprefix("functions.")
            yield HarmonyMessage(None, body, RawCall(name, _read_arguments(body), match[0]))
        elif separator or re.search(r"\bto=|<\|channel\|>\w++ \w", header_text):
            yield HarmonyMessage(None, body, RawCall(None, None, match[0]))


def _read_arguments(body: str) -> dict[str, JsonValue] | None:
    try:
        arguments = STRICT_JSON_DECODER.decode(body)
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None
