"""`rule check` and `config check`, which need no server and no model."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter, ValidationError

from logitgate.clients.commands.common import ConfigOption, console, error_console, exit_with_status
from logitgate.clients.reports.terminal import escape_text
from logitgate.gate.errors import DataError
from logitgate.server.cli.policy_cases import build_request_facts
from logitgate.server.config import AnswerConfig, load_policy_file
from logitgate.server.errors import format_validation_errors
from logitgate.server.policy.calls import STRICT_JSON_DECODER
from logitgate.server.policy.conversation import ToolCall
from logitgate.server.policy.rules import Rule
from logitgate.server.policy.tool_rules import CallContext, ToolRule
from logitgate.server.policy.user_text import UserText

rule_app = typer.Typer(help="Try rules.", no_args_is_help=True)
config_app = typer.Typer(help="Check a config.", no_args_is_help=True)


@rule_app.command("check")
def check_rule(
    expression: Annotated[str, typer.Argument(help="CEL, as in a host's `rule` or `tools`.")],
    claims: Annotated[str, typer.Option(help="A JSON object.")] = "{}",
    caller: Annotated[
        str | None, typer.Option(help="Take a caller's claims from the config.")
    ] = None,
    request: Annotated[str, typer.Option(help='Such as {"max_tokens": 600}.')] = "{}",
    args: Annotated[
        str | None, typer.Option(help="A call's arguments. Makes it a tool's rule.")
    ] = None,
    called: Annotated[
        str, typer.Option(help='Earlier calls: [{"name": ..., "args": ...}].')
    ] = "[]",
    user_said: Annotated[list[str] | None, typer.Option(help="A user's turn.")] = None,
    tool_name: Annotated[
        str | None, typer.Option(help="The call's name. Makes it a tool's rule.")
    ] = None,
    config: ConfigOption = "cpu",
    host: Annotated[
        str | None, typer.Option(help="Take max_tokens, context and unread from this host.")
    ] = None,
) -> None:
    """Say whether a rule allows these values, and if not, why. Fails if it denies."""
    claim_values = _parse_json_option("--claims", claims, dict[str, Any])
    if caller is not None:
        if claim_values:
            raise typer.BadParameter("Give either --claims or --caller.")
        callers = load_policy_file(config).callers
        if caller not in callers:
            raise DataError(f"{config} has no caller {caller}.")
        claim_values = callers[caller].claims
    request_values = _parse_json_option("--request", request, dict[str, Any])
    reads_max_tokens = "max_tokens" in expression
    host_config = _find_host(config, host) if host or reads_max_tokens else None
    try:
        facts = build_request_facts(request_values, host_config)
    except DataError as error:
        raise DataError(f"--{error}") from error
    if reads_max_tokens and "max_tokens" not in request_values:
        error_console.print(
            "--request has no max_tokens, so it is the host's `max_tokens`, or else the rest of "
            "the context, as on a server.",
            soft_wrap=True,
        )
    if args is None and tool_name is None and called == "[]" and not user_said:
        denial = Rule(expression).evaluate({"claims": claim_values, "request": vars(facts)})
    else:
        call_args = _parse_json_option("--args", args or "{}", dict[str, Any], STRICT_JSON_DECODER)
        earlier_calls = _parse_json_option("--called", called, list[ToolCall])
        user_text = UserText(user_said or (), host_config.unread if host_config else ())
        context = CallContext(claim_values, facts, earlier_calls, user_text)
        denial = ToolRule(expression).evaluate(ToolCall(tool_name or "", call_args), context)
    verdict = f"deny: {denial.detail} ({denial.reason})" if denial else "allow"
    console.print(escape_text(verdict), soft_wrap=True)
    exit_with_status(passed=denial is None)


@config_app.command("check")
def check_config(
    file: Annotated[str, typer.Argument(help="A TOML file, or the preset cpu or gpu.")],
    secrets: Annotated[
        bool, typer.Option(help="Also read the keys that it names. A CI job may not have them.")
    ] = True,
    tool_parser: Annotated[
        str | None, typer.Option(help="With --drop-in: the command line's --tool-call-parser.")
    ] = None,
    drop_in: Annotated[
        bool,
        typer.Option("--drop-in", help="It is for `logitgate serve MODEL`, which adds a model."),
    ] = False,
) -> None:
    """Check a whole config with no model, and print each host's policy_sha256."""
    from logitgate.gate.protocol import keys
    from logitgate.server.api.tool_syntaxes import check_tool_parser
    from logitgate.server.audit.encryption import read_encryption_keys
    from logitgate.server.auth.secrets import read_keys
    from logitgate.server.config import CommandLine, load_config
    from logitgate.server.policy.check import build_offline_policies
    from logitgate.server.snapshot import Snapshot

    host = {"model": "MODEL"} | ({"tool_parser": tool_parser} if tool_parser else {})
    config = load_config(file, CommandLine(host) if drop_in else None)
    for name, host_config in config.hosts.items():
        check_tool_parser(name, host_config)
    policies = build_offline_policies(config, reads_keys=secrets)
    if secrets:
        # A server would make its own keys in its state_dir, which a check leaves alone.
        with tempfile.TemporaryDirectory() as directory:
            Snapshot.from_config(config.model_copy(update={"state_dir": Path(directory)}), b"")
        read_encryption_keys(config)
        if config.signing_key_file:
            keys.load_private(config.signing_key_file)
        if config.ledger_file:
            read_keys(config.ledger_file)
    for name, policy in policies.items():
        console.print(f"{name}: policy_sha256 {policy.sha256}")
    console.print("It is valid. Models, and the screens and editors on them, are checked at start.")


def _find_host(config: str, name: str | None) -> AnswerConfig | None:
    """Return the answer host `name`, or else the first one of a config that the user chose."""
    if name is None and config == "cpu":
        return None
    hosts = load_policy_file(config).hosts
    answer_hosts = {key: host for key, host in hosts.items() if isinstance(host, AnswerConfig)}
    if name is None:
        return next(iter(answer_hosts.values()), None)
    if name not in answer_hosts:
        raise DataError(f"{config} has no answer host {name}.")
    return answer_hosts[name]


def _parse_json_option(
    option: str, text: str, kind: Any, decoder: json.JSONDecoder | None = None
) -> Any:
    try:
        value = decoder.decode(text) if decoder else json.loads(text)
        return TypeAdapter(kind).validate_python(value, extra="forbid")
    except ValidationError as error:
        raise DataError(f"{option}: {format_validation_errors(error.errors())}.") from error
    except ValueError as error:
        raise DataError(f"{option} must be JSON: {error}") from error
