"""`policy test` and `policy replay`: a policy's tool rules, evaluated with no model."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from logitgate.clients.client import Client
from logitgate.clients.commands.common import (
    KeyOption,
    UrlOption,
    console,
    exit_with_status,
    find_key,
)
from logitgate.clients.commands.log import TimeOption, parse_time
from logitgate.clients.reports.terminal import escape_text
from logitgate.gate.errors import DataError
from logitgate.gate.files import write_atomic
from logitgate.gate.protocol.wire import DEFAULT_URL, RetainedText
from logitgate.server.cli.policy_cases import PolicyTestCase, format_test_case, read_test_cases
from logitgate.server.config import AnswerConfig, load_policy_file
from logitgate.server.errors import ConfigError
from logitgate.server.policy.conversation import ToolCall
from logitgate.server.policy.judges.pattern import list_call_texts, select_patterns
from logitgate.server.policy.patterns.matcher import PatternSet
from logitgate.server.policy.retained_call import RetainedCall
from logitgate.server.policy.rules import RuleDenial
from logitgate.server.policy.tool_rules import (
    CallContext,
    CallDecision,
    CompiledToolTable,
    collect_variable_names,
)

MAX_PRINTED_ARGUMENTS = 200

app = typer.Typer(help="Test, replay and reload a policy.", no_args_is_help=True)
PolicyArgument = Annotated[str, typer.Argument(help="A TOML file. It need not name a model.")]
ShadowOption = Annotated[
    bool, typer.Option("--shadow", help="Use `shadow_tools`, even where a host has `tools`.")
]


class OfflineToolPolicy:
    """The tool table of each host of a policy file: `tools`, or else `shadow_tools`."""

    def __init__(self, file: str, *, prefer_shadow: bool) -> None:
        self.hosts: dict[str, AnswerConfig] = {}
        self.tables: dict[str, CompiledToolTable] = {}
        self._patterns: dict[str, PatternSet] = {}
        keys = ("shadow_tools", "tools") if prefer_shadow else ("tools", "shadow_tools")
        for name, host in load_policy_file(file).hosts.items():
            if not isinstance(host, AnswerConfig):
                continue
            self.hosts[name] = host
            enforced = [entry for entry in host.patterns if entry.mode == "enforce"]
            self._patterns[name] = PatternSet(select_patterns(enforced, "tool-calls"))
            if key := next((key for key in keys if getattr(host, key) is not None), None):
                self.tables[name] = CompiledToolTable(f"hosts.{name}.{key}", getattr(host, key))
        if not self.tables:
            raise ConfigError(f"No host of {file} has a `tools` or `shadow_tools` table.")

    def evaluate_case(self, case: PolicyTestCase, host: str | None) -> tuple[str, CallDecision]:
        """Return the host that judges `case`, which is `host` by default, and its decision."""
        host = case.host or host or (next(iter(self.tables)) if len(self.tables) == 1 else None)
        if host is None or host not in self.tables:
            raise DataError(f"`host` must be a host with a tool table: {', '.join(self.tables)}.")
        context = case.build_context(self.hosts[host])
        calls = [call.to_tool_call() for call in (*case.released, case.call)]
        *released, decision = [self._evaluate_call(host, call, context) for call in calls]
        for index, earlier in enumerate(released):
            if earlier.denial:
                raise DataError(f"released[{index}] gets {_format_decision(earlier)}.")
        return host, _apply_limits(decision, released)

    def replay_call(self, host: str, record: RetainedCall) -> CallDecision | set[str]:
        """Return the decision, or else the variables that its rules read and `record` omits."""
        if host not in self.tables:
            return CallDecision("no table")
        table = self.tables[host]
        omitted = collect_variable_names(table.find_entries(record.name)) & record.omitted_variables
        return omitted or table.evaluate_call(record.call, record.context)

    def _evaluate_call(self, host: str, call: ToolCall, context: CallContext) -> CallDecision:
        decision = self.tables[host].evaluate_call(call, context)
        if names := self._patterns[host].find_names(list_call_texts(call)):
            denial = RuleDenial("match", "the pattern matches the call")
            return CallDecision(names[0], denial, decision.evaluated_entries)
        return decision


@app.command("test")
def run_policy_tests(
    policy: PolicyArgument,
    cases: Annotated[Path, typer.Argument(help="JSONL rows with `call` and `expected`.")],
    host: Annotated[str | None, typer.Option(help="The host of rows that name none.")] = None,
    shadow: ShadowOption = False,
) -> None:
    """Judge each case's call, with no server or model. Fails if a verdict is not as expected."""
    tool_policy = OfflineToolPolicy(policy, prefer_shadow=shadow)
    unreached = {name: dict(table.entries) for name, table in tool_policy.tables.items()}
    case_count = difference_count = 0
    for line, case in read_test_cases(cases):
        try:
            host_name, decision = tool_policy.evaluate_case(case, host)
        except DataError as error:
            raise DataError(f"{cases}:{line}: {error}") from error
        case_count += 1
        for entry_name in decision.evaluated_entries:
            unreached[host_name].pop(entry_name, None)
        if decision.action != case.expected:
            difference_count += 1
            _print_line(f"{cases}:{line}: {_format_call(case.call.to_tool_call())}")
            _print_line(f"  expected {case.expected}, got {_format_decision(decision)}")
        elif case.retry_message not in (None, decision.retry_message):
            difference_count += 1
            _print_line(f"{cases}:{line}: {_format_call(case.call.to_tool_call())}")
            _print_line(f"  expected retry_message {case.retry_message!r}")
            _print_line(f"  got {decision.retry_message!r}")
    if not case_count:
        raise DataError(f"{cases} has no case.")
    for host_name, entries in unreached.items():
        if entries:
            _print_line(f"No case reached these rules of {host_name}: {', '.join(entries)}")
    _print_line(f"{case_count - difference_count:,} of {case_count:,} cases passed.")
    exit_with_status(passed=not difference_count)


@app.command("replay")
def replay_retained_calls(
    policy: PolicyArgument,
    since: TimeOption = None,
    host: Annotated[str | None, typer.Option(help="Replay only this host's calls.")] = None,
    write_cases: Annotated[
        Path | None, typer.Option(help="Write the changed calls to this new case file.")
    ] = None,
    shadow: ShadowOption = False,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """List the retained calls whose verdict would change under a policy. Needs the audit key."""
    tool_policy = OfflineToolPolicy(policy, prefer_shadow=shadow)
    if write_cases and write_cases.exists():
        raise DataError(f"--write-cases: {write_cases} already exists.")
    skipped: Counter[str] = Counter()
    case_lines, replayed_count = [], 0
    with Client(url, find_key(url, key, audit=True)) as client:
        for text, record in _fetch_calls(client, host, since):
            if text.host not in tool_policy.hosts:
                skipped[f"{policy} has no host {text.host}"] += 1
                continue
            decision = tool_policy.replay_call(text.host, record)
            if isinstance(decision, set):
                skipped[f"their rules read {' and '.join(sorted(decision))}, not retained"] += 1
                continue
            replayed_count += 1
            if decision.action != record.action and not record.fault:
                created = datetime.fromtimestamp(text.created, UTC).isoformat(timespec="seconds")
                _print_line(f"{text.id} {created} {text.host}: {_format_call(record.call)}")
                _print_line(f"  was {record.action}, would be {_format_decision(decision)}")
                note = f"{text.id} was {record.action}"
                case_lines.append(format_test_case(record, text.host, decision.action, note))
    for cause, count in skipped.items():
        _print_line(f"Calls that cannot be replayed, because {cause}: {count:,}")
    _print_line(f"{len(case_lines):,} of {replayed_count:,} verdicts would change.")
    if not replayed_count and not skipped:
        _print_line("A host retains its calls only with keep_tool_calls_days.")
    if write_cases:
        write_atomic(write_cases, "".join(case_lines).encode(), mode=0o600)


def _apply_limits(decision: CallDecision, released: Sequence[CallDecision]) -> CallDecision:
    """Return what a server decides if the calls of `released` are inside every window."""
    counted = [limit for earlier in released for limit in earlier.limits]
    exceeded = [limit for limit in decision.limits if limit.is_exceeded_after(counted)]
    for limit in exceeded:
        if not limit.is_approvable:
            denial = RuleDenial("limit_exceeded", f"the call exceeds limits[{limit.index}]")
            return replace(decision, entry_name=limit.entry_name, denial=denial)
    return replace(decision, needs_approval=True) if exceeded else decision


def _fetch_calls(
    client: Client, host: str | None, since: str | None
) -> Iterator[tuple[RetainedText, RetainedCall]]:
    """Yield the calls that were retained with their rules' input, newest first."""
    for text in client.kept(host=host, kind="denied_call,allowed_call", since=parse_time(since)):
        if record := RetainedCall.parse_text(text.text):
            yield text, record


def _format_call(call: ToolCall) -> str:
    arguments = call.raw_text if call.fault else json.dumps(call.args, ensure_ascii=False)
    if len(arguments) > MAX_PRINTED_ARGUMENTS:
        arguments = arguments[:MAX_PRINTED_ARGUMENTS] + "..."
    return f"{call.name} {arguments}".encode(errors="backslashreplace").decode()


def _format_decision(decision: CallDecision) -> str:
    summary = f"{decision.action} by `{decision.entry_name}`"
    if decision.denial:
        return f"{summary}: {decision.denial.detail} ({decision.denial.reason})"
    return summary


def _print_line(text: str) -> None:
    console.print(escape_text(text), soft_wrap=True)
