"""The case files of `logitgate policy test`: a tool call, its context, and the expected verdict."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from logitgate.clients.evaluation.messages import get_message_text
from logitgate.clients.evaluation.rows import read_rows
from logitgate.gate.errors import DataError
from logitgate.server.config import AnswerConfig
from logitgate.server.errors import format_validation_errors
from logitgate.server.policy.calls import parse_tool_call
from logitgate.server.policy.conversation import OfferedTool, ToolCall
from logitgate.server.policy.retained_call import RetainedCall
from logitgate.server.policy.rules import RequestFacts
from logitgate.server.policy.tool_rules import CallAction, CallContext
from logitgate.server.policy.user_text import UserText

UNKNOWN_CONTEXT_LENGTH = 2**31 - 1
_REQUEST_ADAPTER = TypeAdapter(RequestFacts)


class CaseCall(BaseModel):
    """A call. `arguments` is an object, or the JSON text that a model would write."""

    model_config = ConfigDict(extra="forbid")

    name: str
    arguments: dict[str, Any] | str = {}

    def to_tool_call(self) -> ToolCall:
        text = self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)
        return parse_tool_call(self.name, text)


class CaseHistoryCall(BaseModel):
    function: CaseCall


class CaseMessage(BaseModel):
    """A turn in the form of the chat API."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[CaseHistoryCall] | None = None
    function_call: CaseCall | None = None

    def list_calls(self) -> list[ToolCall]:
        calls = [call.function for call in self.tool_calls or ()] + [self.function_call]
        return [call.to_tool_call() for call in calls if call]


class CaseTool(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None
    input_schema: dict[str, Any] | None = None


class PolicyTestCase(BaseModel):
    """One row of a case file."""

    model_config = ConfigDict(extra="forbid")

    call: CaseCall
    expected: Literal["allow", "require_approval", "deny"]
    host: str | None = None
    claims: dict[str, Any] = {}
    request: dict[str, Any] = {}
    messages: list[CaseMessage] = []
    tools: list[CaseTool] | None = Field(None, description="Default: the called tool, untyped.")
    released: list[CaseCall] = Field([], description="Earlier calls that count toward `limits`.")
    retry_message: str | None = Field(None, description="The one that is expected, if any.")
    id: str | int | None = None
    note: str = ""

    @field_validator("call", "claims", "request", "messages", "released", mode="before")
    @classmethod
    def _parse_table_cell(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    @field_validator("tools", mode="before")
    @classmethod
    def _unwrap_tools(cls, value: Any) -> Any:
        """Take a name, or a tool in the form of the chat, Responses or Messages API."""
        tools = json.loads(value) if isinstance(value, str) else value
        if not isinstance(tools, list):
            return tools
        return [t.get("function", t) if isinstance(t, dict) else {"name": t} for t in tools]

    def build_context(self, host: AnswerConfig) -> CallContext:
        tools = self.tools
        if tools is None:
            names = dict.fromkeys(call.name for call in (self.call, *self.released))
            tools = [CaseTool(name=name) for name in names]
        request = {"tools": [tool.name for tool in tools]} | self.request
        user_turns = [get_message_text(vars(turn)) for turn in self.messages if turn.role == "user"]
        return CallContext(
            self.claims,
            build_request_facts(request, host),
            [call for turn in self.messages for call in turn.list_calls()],
            UserText(user_turns, host.unread),
            [OfferedTool(tool.name, tool.parameters or tool.input_schema) for tool in tools],
        )


def build_request_facts(values: Mapping[str, Any], host: AnswerConfig | None) -> RequestFacts:
    """Return `values` as `request`, with the `max_tokens` that a server applies if there is none.

    That is the host's `max_tokens`, or else the rest of the context.
    """
    try:
        facts = _REQUEST_ADAPTER.validate_python(values, extra="forbid")
    except ValidationError as error:
        raise DataError(f"request: {format_validation_errors(error.errors())}.") from error
    room = ((host and host.context) or UNKNOWN_CONTEXT_LENGTH) - facts.prompt_tokens
    if "max_tokens" not in values:
        facts = replace(facts, max_tokens=(host and host.max_tokens) or room)
    return replace(facts, max_tokens=min(facts.max_tokens, room))


def read_test_cases(path: Path) -> Iterator[tuple[int, PolicyTestCase]]:
    """Yield each case of `path` with its line number."""
    for row in read_rows(path, PolicyTestCase.model_fields, ["call"]):
        if row.error_message:
            raise DataError(f"{path}:{row.line}: {row.error_message}")
        fields = {name: value for name, value in row.fields.items() if value not in ("", None)}
        try:
            yield row.line, PolicyTestCase.model_validate(fields)
        except ValidationError as error:
            problems = format_validation_errors(error.errors())
            raise DataError(f"{path}:{row.line}: {problems}.") from error


def format_test_case(record: RetainedCall, host: str, expected: CallAction, note: str) -> str:
    """Return `record` as a line of a case file."""
    messages: list[dict[str, object]] = [
        {"role": "user", "content": text} for text in record.user_said or ()
    ]
    if record.called:
        calls = [
            {"function": {"name": call.name, "arguments": call.args}} for call in record.called
        ]
        messages.append({"role": "assistant", "tool_calls": calls})
    case = {
        "call": {"name": record.name, "arguments": record.arguments},
        "expected": expected,
        "host": host,
        "claims": record.claims,
        "request": vars(record.request),
        "messages": messages,
        "tools": [vars(tool) for tool in record.tools],
        "note": note,
    }
    return json.dumps(case) + "\n"
