"""The audit log with a million rows: a limit check, a filtered page, export and `log verify`."""

import asyncio
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from bench import load, thin
from bench.results import Ratio
from bench.servers import start_server
from logitgate.gate.protocol import keys, subjects
from logitgate.gate.protocol.receipts import RefusalReceipt, Verdict
from logitgate.server.audit import encryption, entries
from logitgate.server.audit.connection import connect_database
from logitgate.server.audit.database import BATCH_SIZE, insert_rows
from logitgate.server.audit.high_water_mark import SQLITE
from logitgate.server.audit.limits import LimitCharge
from logitgate.server.audit.log import LOG_FILE, AuditLog, get_log_location
from logitgate.server.audit.writer import ChainWriter
from logitgate.server.config import Config, load_config
from logitgate.server.process.launch import LogitgateProcess

SMALL, LARGE = 100_000, 1_000_000
PAGES = (
    "subject=user7",
    "caller=app3&decision=deny",
    "decision=deny&order=newest",
    "since={half}",
    "decision=deny,withheld&order=newest",
    "judge=screen",
    "trace_id=0af7",
    "refused=true",
    "tool=refund",
)
COMMANDS = {"Export": ["--format=jsonl"], "log verify": ["verify"]}


def measure_scaling(model: str) -> Iterator[Ratio]:
    yield measure_limit_check()
    pages: list[list[float]] = []
    peaks: list[dict[str, float]] = []
    start = int(time.time()) - LARGE
    with thin.build_thin_model(model) as host, start_server({"thin": host}) as server:
        server.wait_until_started()
        for first, size in ((0, SMALL), (SMALL, LARGE)):
            _fill_log(server.state, range(start + first, start + size))
            pages.append(
                [_measure_page_ms(server, query.format(half=start + size // 2)) for query in PAGES]
            )
            peaks.append(
                {
                    work: _measure_peak_memory(server, arguments)
                    for work, arguments in COMMANDS.items()
                }
            )
    sizes = f"{LARGE:,} entries against {SMALL:,}"
    for query, small, large in zip(PAGES, *pages, strict=True):
        yield Ratio(f"A page of ?{query}, {sizes}", [large], [small], "ms", at_most=2)
    for work in COMMANDS:
        yield Ratio(
            f"{work}, memory, {sizes}", [peaks[1][work]], [peaks[0][work]], "MiB", at_most=1.1
        )


def measure_limit_check() -> Ratio:
    """Check a count and a sum whose one group has `LARGE` calls in its window."""
    charge = LimitCharge(
        tool="refund",
        index=0,
        group_by="claims.sub",
        group="ann",
        window_seconds=7 * 86_400,
        max_calls=LARGE,
        sum="args.amount",
        amount=2,
        max_sum=10 * LARGE,
    )
    key = Ed25519PrivateKey.generate()
    with tempfile.TemporaryDirectory() as directory:
        config = _load_config(Path(directory))
        with closing(AuditLog(config, key)) as audit_log:
            _fill_counted_calls(config, key, charge)
            rounds = [asyncio.run(_measure_check_ms(audit_log, charge)) for _ in range(3)]
    name = f"A limit check with {LARGE:,} counted calls, against 1 ms"
    return Ratio(name, rounds, [1.0] * len(rounds), "ms", at_most=1)


def _load_config(state_directory: Path) -> Config:
    """Use SQLite in `state_directory`, whatever log the environment names."""
    settings = {"state_dir": state_directory, "ledger": None, "ledger_file": None}
    return load_config("cpu").model_copy(update=settings)


def _fill_counted_calls(config: Config, key: Ed25519PrivateKey, charge: LimitCharge) -> None:
    start = time.time() - 86_400
    with closing(connect_database(get_log_location(config))) as db:
        cipher = encryption.open_cipher(db, config, key)
        group_hash = cipher.hash_value("limit", charge.encode_group("thin"))
        expires = start + charge.window_seconds
        # Short transactions, so that the log's heartbeat is not locked out.
        for sequences in itertools.batched(range(1, LARGE + 1), 10 * BATCH_SIZE):
            rows = [(group_hash, start + n / 100, n, "2", str(2 * n), expires) for n in sequences]
            with db.transaction():
                insert_rows(db, "counted_calls", rows)


async def _measure_check_ms(audit_log: AuditLog, charge: LimitCharge) -> float:
    durations = []
    for _ in range(500):
        start = time.perf_counter()
        (record,) = await audit_log.check_limits("thin", [[charge]])
        durations.append(1e3 * (time.perf_counter() - start))
        if record.call_count != LARGE + 1 or not record.exceeded:
            raise RuntimeError(f"The check counted {record.call_count} calls, not {LARGE + 1}.")
    return statistics.median(durations)


def _fill_log(state: Path, timestamps: range) -> None:
    """Append one entry for each timestamp, as a second replica with the server's key would."""
    key = keys.load_private(state / keys.SIGNING_KEY_FILE)
    replica_directory = state / "bench"
    replica_directory.mkdir(exist_ok=True)
    with closing(connect_database(state / LOG_FILE)) as db:
        writer = ChainWriter(db, key, _load_config(replica_directory), SQLITE)
        for batch in itertools.batched(timestamps, BATCH_SIZE):
            rows = [entries.build_row(writer.cipher, _sign_receipt(key, at)) for at in batch]
            with writer.transaction():
                writer.append_entries(rows)
        writer.close()


def _sign_receipt(key: Ed25519PrivateKey, timestamp: int) -> dict[str, object]:
    """Return a receipt's fields. Each query of `PAGES` matches at least 1 receipt in 500."""
    verdicts = []
    if timestamp % 101 == 0:
        verdicts.append(Verdict(judge="screen", name="topic", allow=False))
    if timestamp % 103 == 0:
        verdicts.append(Verdict(judge="tool", name="refund", allow=True, at="tool_call"))
    receipt = RefusalReceipt(
        id=f"{timestamp:032x}",
        created=timestamp,
        host="thin",
        caller=f"app{timestamp % 7}",
        subject=f"user{timestamp % 499}",
        trace_id="0af7" if timestamp % 107 == 0 else None,
        request_sha256="0" * 64,
        decision="refused" if timestamp % 10 else "deny",
        code="rule",
        verdicts=verdicts,
        key_id=keys.get_key_id(key.public_key()),
    )
    fields = receipt.to_dict() | subjects.build_subject_fields(receipt)
    return fields | {"signature": keys.sign_fields(fields, key)}


def _measure_page_ms(server: LogitgateProcess, query: str) -> float:
    auditor = {"Authorization": f"Bearer {server.audit_key}"}
    with httpx.Client(base_url=server.url, headers=auditor, trust_env=False) as http:
        replies = [http.get(f"/receipts?{query}").raise_for_status() for _ in range(41)]
    if len(replies[0].json()["receipts"]) != 100:
        raise RuntimeError(f"?{query} did not fill its page.")
    return statistics.median(1e3 * reply.elapsed.total_seconds() for reply in replies)


def _measure_peak_memory(server: LogitgateProcess, arguments: list[str]) -> float:
    command = [
        sys.executable,
        "-m",
        "logitgate.server.cli",
        "log",
        *arguments,
        f"--url={server.url}",
    ]
    env = {"LOGITGATE_AUDIT_KEY": server.audit_key, "LOGITGATE_STATE_DIR": str(server.state)}
    return load.measure_peak_memory(command, server.state, env)
