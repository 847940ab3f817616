"""The command `logitgate policy reload`."""

import typer

from logitgate.clients.client import Client
from logitgate.clients.commands.common import KeyOption, UrlOption, console, error_console, find_key
from logitgate.clients.errors import APIError
from logitgate.clients.reports.terminal import escape_text
from logitgate.gate.protocol.wire import DEFAULT_URL


def reload_policy(url: UrlOption = DEFAULT_URL, key: KeyOption = None) -> None:
    """Make a running server reload its config, and print what changed. Fails if it is refused."""
    try:
        with Client(url, find_key(url, key, audit=True)) as client:
            result = client.reload()
    except APIError as error:
        if error.code != "reload_rejected":
            raise
        error_console.print(escape_text(str(error), "red"), soft_wrap=True)
        raise typer.Exit(1) from error
    lines = [f"Changed: {name}" for name in result.changed]
    lines += [f"Not applied until a restart: {name}" for name in result.needs_restart]
    lines = lines or ["No change. The config on disk was already in force."]
    lines += [f"{host}: policy_sha256 {sha256}" for host, sha256 in result.policies.items()]
    for line in lines:
        console.print(escape_text(line), soft_wrap=True)
