"""The `approvals` commands, with which a person decides the tool calls that wait for one."""

import json
from typing import Annotated

import typer

from logitgate.clients.commands.common import UrlOption, console, create_auditor_client
from logitgate.clients.reports.approvals import format_approval
from logitgate.gate.protocol.wire import DEFAULT_URL

app = typer.Typer(
    help="List, approve and reject the tool calls that wait for a person.", no_args_is_help=True
)
ApprovalIdArgument = Annotated[str, typer.Argument(metavar="ID", help="From `approvals list`.")]
ApproverKeyOption = Annotated[
    str | None,
    typer.Option(
        help="An approver's key or token. Default: the audit key, or else LOGITGATE_API_KEY."
    ),
]


@app.command("list")
def list_approvals(
    host: Annotated[str | None, typer.Option(help="Only the calls of this host.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object to a line.")] = False,
    url: UrlOption = DEFAULT_URL,
    key: ApproverKeyOption = None,
) -> None:
    """List the pending calls, oldest first."""
    with create_auditor_client(url, key) as client:
        approvals = [item for item in client.list_approvals() if host in (None, item.host)]
    for approval in approvals:
        if as_json:
            # Unlike `model_dump_json`, this escapes every invisible character.
            typer.echo(json.dumps(approval.model_dump()))
        else:
            console.print(format_approval(approval), end="\n\n", soft_wrap=True)
    if not as_json:
        console.print(f"Pending calls: {len(approvals):,}.")


@app.command("approve")
def approve_call(
    approval_id: ApprovalIdArgument,
    note: Annotated[str | None, typer.Option(help="Stored with the approval.")] = None,
    url: UrlOption = DEFAULT_URL,
    key: ApproverKeyOption = None,
) -> None:
    """Let a pending call through, once."""
    with create_auditor_client(url, key) as client:
        approval = client.approve_call(approval_id, note)
    console.print(format_approval(approval), "Approved.", sep="\n", soft_wrap=True)


@app.command("reject")
def reject_call(
    approval_id: ApprovalIdArgument,
    note: Annotated[
        str | None, typer.Option(help="The model reads it, if its host has max_tool_retries.")
    ] = None,
    url: UrlOption = DEFAULT_URL,
    key: ApproverKeyOption = None,
) -> None:
    """Deny a pending call."""
    with create_auditor_client(url, key) as client:
        approval = client.reject_call(approval_id, note)
    console.print(format_approval(approval), "Rejected.", sep="\n", soft_wrap=True)
