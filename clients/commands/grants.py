"""The commands `keygen`, `grant`, `revoke` and `receipt`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from logitgate.clients.client import Client
from logitgate.clients.commands.common import (
    KeyOption,
    UrlOption,
    console,
    create_auditor_client,
    find_key,
)
from logitgate.clients.reports.terminal import escape_text
from logitgate.gate.errors import DataError
from logitgate.gate.protocol import keys
from logitgate.gate.protocol.grants import issue_grant
from logitgate.gate.protocol.wire import DEFAULT_URL

app = typer.Typer()


@app.command("keygen")
def generate_key_pair(
    path: Annotated[Path, typer.Argument(help="The private key's file, such as issuer.pem.")],
) -> None:
    """Make an Ed25519 key pair, for grants or for receipts."""
    public_key_path = keys.create_key_pair(path)
    console.print(
        escape_text(f"Private key: {path}\nPublic key: {public_key_path}"), soft_wrap=True
    )


@app.command("grant")
def print_grant(
    condition: str,
    private_key: Annotated[Path, typer.Option(help="The issuer's key.")],
    question: Annotated[
        str | None, typer.Option(help='For the body {"question": ...} and no other field.')
    ] = None,
    body: Annotated[Path | None, typer.Option(help="A file with the exact JSON body.")] = None,
    audience: Annotated[
        str | None, typer.Option(help="Default: the server's, from GET /info.")
    ] = None,
    ttl: Annotated[int, typer.Option(min=1, help="Seconds until it expires.")] = 300,
    grant_id: Annotated[str | None, typer.Option("--id", help="The name to revoke it by.")] = None,
    subject: Annotated[str | None, typer.Option(help="The subject that the log records.")] = None,
    route: Annotated[
        str | None, typer.Option(help="Default: inferred from the body. Required for /v1/messages.")
    ] = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """Print a single-use grant for one exact request."""
    if (question is None) == (body is None):
        raise typer.BadParameter("Give either --question or --body.")
    try:
        request = dict(json.loads(body.read_bytes())) if body else {"question": question}
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"Cannot read a JSON object from {body}: {error}") from error
    if audience is None:
        with Client(url, find_key(url, key, audit=False)) as client:
            audience = client.info().audience
    issuer = keys.load_private(private_key)
    options = {"grant_id": grant_id, "subject": subject, "route": route}
    typer.echo(issue_grant(issuer, condition, request, audience=audience, ttl=ttl, **options))


@app.command("revoke")
def revoke_grant(
    grant: Annotated[str, typer.Argument(help="The grant's id, or the grant itself.")],
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """Revoke a grant. Needs the audit key."""
    import jwt

    try:
        grant_id = jwt.decode(grant, options={"verify_signature": False})["jti"]
    except (jwt.InvalidTokenError, KeyError):
        grant_id = grant
    with create_auditor_client(url, key) as client:
        client.revoke(grant_id)
    console.print(escape_text(f"Revoked {grant_id}."))


@app.command("receipt")
def print_receipt(
    receipt_id: Annotated[str, typer.Argument(metavar="ID")],
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """Print a full receipt from the server's log. Needs the audit key."""
    with create_auditor_client(url, key) as client:
        typer.echo(json.dumps(client.receipt(receipt_id).model_dump(), indent=2))
