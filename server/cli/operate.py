"""serve, certify, doctor, log copy and log upgrade."""

from pathlib import Path
from typing import Annotated

import typer

from logitgate.clients.commands.common import ConfigOption, console, error_console, exit_with_status
from logitgate.clients.reports.report import ReportCheck
from logitgate.clients.reports.terminal import build_check_table, escape_text
from logitgate.gate.files import write_json

app = typer.Typer()


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def serve(
    context: typer.Context,
    config: Annotated[
        list[str] | None,
        typer.Option(
            help="A TOML file, the preset cpu or gpu, or vLLM's YAML. [env var: LOGITGATE_CONFIG]"
        ),
    ] = None,
    bind: Annotated[str | None, typer.Option(help="The address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535)] = None,
) -> None:
    """Serve the hosts of a config, or a MODEL with the flags of `vllm serve`."""
    from logitgate.server.process import serve as server
    from logitgate.server.process.source import ConfigSource

    overrides = {name: value for name, value in (("bind", bind), ("port", port)) if value}
    server.run_server(ConfigSource.from_arguments(config or [], context.args, overrides))


@app.command()
def certify(config: ConfigOption = "cpu") -> None:
    """Show both certificates of each answer host. Fails if a gain is not proven."""
    from logitgate.server.config import AnswerConfig, load_config
    from logitgate.server.engine.tokenizer_modes import load_chat_tokenizer
    from logitgate.server.hosts.certify import Certification

    proven = []
    for name, host in load_config(config).hosts.items():
        if not isinstance(host, AnswerConfig):
            continue
        checkpoint = host.fetch_checkpoint()
        eos = load_chat_tokenizer(checkpoint, host).eos
        certification = Certification.from_checkpoint(host, checkpoint, eos)
        conditions = certification.gate.certificate
        rows = {
            "Gate": certification.gate.sha256[:16],
            "Lowest score of any equal pair": f"{conditions.lowest_equal:+.3f}",
            "Highest score of any unequal pair": f"{conditions.highest_unequal:+.3f}",
        }
        if certification.prompts:
            rows["Greatest lead over EOS on any prompt"] = f"{certification.prompts.lead:.1f}"
            rows["Allowance for rounding"] = f"{certification.prompts.rounding:.1f}"
            rows["Least proven gain"] = f"{certification.min_gain:g}"
        console.print(escape_text(f"{name}: {host.model}", "bold"))
        console.print(
            build_check_table(
                [ReportCheck(name=key, result=value) for key, value in rows.items()], "Certificate"
            )
        )
        console.print(certification.summary)
        proven.append(certification.certified)
    exit_with_status(passed=all(proven))


@app.command()
def doctor(
    config: ConfigOption = "cpu",
    full: Annotated[
        bool, typer.Option("--full", help="Also load, tools, screens and speed, with a report.")
    ] = False,
    report: Annotated[Path, typer.Option(help="Where --full writes it.")] = Path("doctor.json"),
) -> None:
    """Start a config's hosts on this hardware, check both gates, and stop."""
    from logitgate.server.config import load_config

    settings = load_config(config)
    error_console.print("Starting the engines. This takes a minute or more.")
    from logitgate.server.diagnosis.doctor import run_doctor

    checks, doctor_report = run_doctor(settings, full=full)
    console.print(build_check_table(checks))
    if full:
        write_json(report, doctor_report)
        console.print(escape_text(f"The report is {report}. It holds no key, path or address."))
    exit_with_status(passed=all(check.passed is not False for check in checks))


def copy(
    source: Annotated[Path, typer.Argument(help="A receipts.sqlite whose server has stopped.")],
    target: Annotated[str, typer.Argument(envvar="LOGITGATE_LEDGER", help="A postgresql:// URL.")],
) -> None:
    """Copy a SQLite log, with its spent and revoked grants, into PostgreSQL."""
    from logitgate.server.audit.copy import copy_log

    console.print(f"{copy_log(source, target):,} entries are in PostgreSQL.")


def upgrade(
    url: Annotated[str, typer.Argument(envvar="LOGITGATE_LEDGER", help="A postgresql:// URL.")],
) -> None:
    """Make or upgrade the log's tables in PostgreSQL, for servers whose role may not."""
    from logitgate.server.audit.copy import upgrade_log

    upgrade_log(url)
    console.print("The tables are up to date.")
