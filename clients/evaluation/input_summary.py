"""The pass over an input file before any request, which finds what a run will not test."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from logitgate.clients.evaluation.cases import DENIED_DECISIONS, EvalCase
from logitgate.clients.evaluation.messages import get_message_calls, get_message_text
from logitgate.clients.evaluation.rows import is_blank
from logitgate.gate.protocol.wire import HostKindName

MAX_NAMED_COLUMNS = 100


class InputSummary:
    """Counts over all cases of a file. Its memory does not grow with the number of rows."""

    def __init__(self, cases: Iterable[EvalCase]) -> None:
        self.row_count = 0
        self.host_kinds: set[HostKindName] = set()
        self.has_tool_fields = False
        self.transcript_row_count = 0
        """The rows whose `messages` contain a tool call."""
        self._ignored_columns: list[str] = []
        for case in cases:
            self.row_count += 1
            if not case.error_message:
                self._add_case(case)

    def _add_case(self, case: EvalCase) -> None:
        self.host_kinds.add(case.kind)
        self.has_tool_fields |= "tools" in case.request or case.expected_calls is not None
        self.transcript_row_count += any(map(get_message_calls, case.transcript))
        for name, value in case.columns.items():
            has_capacity = len(self._ignored_columns) < MAX_NAMED_COLUMNS
            if has_capacity and not is_blank(value) and name not in self._ignored_columns:
                self._ignored_columns.append(name)

    def describe_ignored_columns(self) -> str | None:
        if not self._ignored_columns:
            return None
        names = ", ".join(f"`{name}`" for name in self._ignored_columns)
        return (
            f"Ignored columns, which are only copied to the results: {names}. "
            "To use one, pass --column ROLE=NAME."
        )


def write_policy_cases(path: Path, cases: Iterable[EvalCase], host_name: str) -> None:
    """Write each tool call in the rows' own `messages` as a case for `logitgate policy test`."""
    policy_cases = itertools.chain.from_iterable(map(_build_policy_cases, cases))
    with path.open("w", encoding="utf-8") as file:
        for policy_case in policy_cases:
            file.write(json.dumps(policy_case | {"host": host_name}) + "\n")


def _build_policy_cases(case: EvalCase) -> Iterator[dict[str, Any]]:
    transcript = case.transcript
    sent_turn_count = len(transcript) - len(case.unsent_messages)
    tools = {"tools": case.request["tools"]} if "tools" in case.request else {}
    for turn_index, message in enumerate(transcript):
        # The row's expected decision is that of the reply to its last request.
        is_denied = turn_index >= sent_turn_count and case.expected_decision in DENIED_DECISIONS
        calls = get_message_calls(message)
        for call_index, call in enumerate(calls):
            history = transcript[:turn_index]
            if call_index:
                # A rule's `called` includes the earlier calls of the same reply.
                earlier_calls = [calls[i].to_chat_call(f"call_{i}") for i in range(call_index)]
                text = get_message_text(message)
                history.append({"role": "assistant", "content": text, "tool_calls": earlier_calls})
            arguments = {} if call.arguments is None else call.arguments
            yield {
                "call": {"name": call.name, "arguments": arguments},
                "expected": "deny" if is_denied else "allow",
                "messages": history,
                **tools,
            }
