"""The `logitgate` command. Only the commands that run a model import torch or vLLM."""

import sys

import typer

from logitgate.clients.commands import approvals, ask, evaluate, grants, log, qualify, review
from logitgate.clients.commands.common import error_console
from logitgate.clients.reports.terminal import escape_text
from logitgate.gate.errors import LogitgateError
from logitgate.server.cli import check, operate, policy, reload, train, verify

app = typer.Typer(
    help="A vLLM server in which a small learned gate owns the first generated token.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (operate, ask, evaluate, grants, verify):
    app.add_typer(module.app)
log.app.command()(operate.copy)
log.app.command()(operate.upgrade)
policy.app.command("reload")(reload.reload_policy)
groups = {
    "log": log.app,
    "review": review.app,
    "approvals": approvals.app,
    "policy": policy.app,
    "rule": check.rule_app,
    "config": check.config_app,
    "qualify": qualify.app,
    "train": train.app,
}
for name, group in groups.items():
    app.add_typer(group, name=name)


def main() -> None:
    """Exit with 0 for success, 1 for a check that failed, and 2 for an error."""
    try:
        app(prog_name="logitgate")
    except LogitgateError as error:
        message = str(error)
    except ModuleNotFoundError as error:
        message = f"This command needs {error.name}. Install the `cpu` or `gpu` extra."
    else:
        return
    error_console.print(escape_text(f"Error: {message}", "red"), soft_wrap=True)
    sys.exit(2)
