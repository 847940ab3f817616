"""The `verify` command. It is in `server` because `--replay` reads a server's config."""

from pathlib import Path
from typing import Annotated

import typer

from logitgate.clients.commands.common import (
    ConfigOption,
    PublicKeysOption,
    console,
    exit_with_status,
    load_trusted_keys,
)
from logitgate.clients.reports.terminal import escape_text
from logitgate.clients.verification.records import read_records
from logitgate.clients.verification.verifier import Verifier
from logitgate.gate.answer.equality import SHIPPED_GATE, ConditionGate

app = typer.Typer()


@app.command()
def verify(
    files: Annotated[list[Path], typer.Argument(help="Receipts, responses, streams or results.")],
    public_key: PublicKeysOption = None,
    gate: Annotated[
        Path | None, typer.Option(help="The condition gate, if not the shipped one.")
    ] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Recompute the logits in Transformers.")
    ] = False,
    config: ConfigOption = "cpu",
) -> None:
    """Check receipts, with no server and, unless replaying, no torch."""
    verifier = Verifier(load_trusted_keys(public_key), ConditionGate.load(gate or SHIPPED_GATE))
    replayer = None
    if replay:
        from logitgate.server.config import load_config
        from logitgate.server.diagnosis.replay import Replayer

        replayer = Replayer(load_config(config))

    receipt_count = failure_count = 0
    for record in (record for file in files for record in read_records(file)):
        problems = verifier.find_problems(record)
        if replayer and not problems:
            problems = replayer.find_problems(record)
        receipt_count += record.receipt is not None or bool(problems)
        if problems:
            failure_count += 1
            console.print(
                escape_text(f"{record.location}: {'; '.join(problems)}.", "red"), soft_wrap=True
            )
    console.print(f"{receipt_count - failure_count} of {receipt_count} receipts verified.")
    caveats = verifier.caveats
    if not replayer:
        caveats.append("that the logits are the model's: --replay checks them")
    elif replayer.without_logits:
        caveats.append(f"the logits of denials in a caller's view ({replayer.without_logits:,})")
    for caveat in caveats:
        console.print(f"Not vouched for: {caveat}.", soft_wrap=True)
    exit_with_status(passed=receipt_count > 0 and failure_count == 0)
