"""The audit log's chain, queries, grants and failures, on SQLite and PostgreSQL."""

import asyncio
import json
import os
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import psycopg
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.gate.errors import DataError
from logitgate.gate.protocol import chain
from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.receipts import Verdict
from logitgate.gate.protocol.wire import ReceiptQuery
from logitgate.server.audit import group_commit, reader, retention, writer
from logitgate.server.audit.connection import connect_database
from logitgate.server.audit.copy import copy_log, upgrade_log
from logitgate.server.audit.database import LogReplacedError
from logitgate.server.audit.signer import ReceiptSigner
from logitgate.server.errors import ConfigError
from tests.support.audit_log import (  # noqa: F401
    KEY,
    NOW,
    LogFixture,
    log_fixture,
    make_grant,
    make_receipt,
    query_receipts,
    record_receipts,
)
from tests.support.postgres import PostgresServer
from tests.support.servers import wait_until


def test_filters_and_pages_give_each_request_once_in_either_order(log):
    receipts = [
        make_receipt(
            i,
            created=NOW - 10 + i // 3,
            caller=f"c{i % 2}",
            subject="a\0b" if i < 2 else None,
            host="ab"[i % 3 == 0],
            decision=("deny", "refused")[i < 5],
        )
        for i in range(12)
    ]
    with log.open() as audit_log:
        record_receipts(
            audit_log,
            make_receipt(11, outcome="started"),
            *receipts,
            make_receipt(12, outcome="started"),
        )

        def find_ids(**filters):
            ids, after = [], None
            while not ids or after:
                bodies, after = asyncio.run(
                    audit_log.list_receipts(ReceiptQuery(**filters, limit=2, after=after))
                )
                ids += [int(json.loads(body)["id"]) for body in bodies]
            return ids

        assert find_ids() == find_ids(order="newest")[::-1] == list(range(13))
        assert find_ids(decision="deny", caller="c1") == [5, 7, 9, 11]
        assert find_ids(decision="deny,refused", caller="c1") == [1, 3, 5, 7, 9, 11]
        assert find_ids(host="b", order="newest") == [9, 6, 3, 0]
        assert find_ids(subject="a\0b") == [0, 1]
        since, until_ = (datetime.fromtimestamp(NOW - age, UTC) for age in (9, 7))
        assert find_ids(since=since, until=until_) == [3, 4, 5, 6, 7, 8]
        assert json.loads(asyncio.run(audit_log.get_receipt("11")))["outcome"] == "refused"
    assert not log.find_problems()


def test_receipts_of_one_turn_share_a_commit_even_if_their_callers_leave(log, monkeypatch):
    commits, append = [], writer.ChainWriter.append_entries

    def count_commit(self, receipts):
        commits.append(len(receipts))
        append(self, receipts)

    async def write_all(signer):
        tasks = [asyncio.create_task(signer.record_receipt(make_receipt(i))) for i in range(40)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        await asyncio.gather(*tasks[1:])

    with log.open() as audit_log:
        monkeypatch.setattr(writer.ChainWriter, "append_entries", count_commit)
        asyncio.run(write_all(ReceiptSigner(KEY, audit_log)))
    assert list(filter(None, commits)) == [40]
    assert log.list_ids() == list(map(str, range(40)))


def test_a_delayed_receipt_commits_with_the_next_on_flush_or_after_its_delay(tmp_path):
    log = LogFixture(tmp_path)

    async def start_delayed_write(signer, name):
        task = asyncio.create_task(signer.record_receipt(make_receipt(name), max_commit_delay=3600))
        await asyncio.wait([task], timeout=0.1)
        assert not task.done()
        return task

    async def write_all(signer):
        first = await start_delayed_write(signer, 0)
        await asyncio.gather(first, signer.record_receipt(make_receipt(1)))
        second = await start_delayed_write(signer, 2)
        signer.flush()
        await second
        await signer.record_receipt(make_receipt(3), max_commit_delay=0.01)

    with log.open() as audit_log:
        asyncio.run(write_all(ReceiptSigner(KEY, audit_log)))
    assert log.list_ids() == list("0123")


def test_a_grant_is_spent_once_and_only_together_with_its_receipt(log):
    with log.open() as audit_log:
        record_receipts(audit_log, make_receipt("first"), grant=make_grant(audit_log))
        asyncio.run(audit_log.revoke_grant("bad"))
    with log.open() as audit_log:
        for name, code in (("g", "grant_reused"), ("bad", "grant_revoked")):
            with pytest.raises(RequestError) as refused:
                record_receipts(
                    audit_log, make_receipt("second"), grant=make_grant(audit_log, name)
                )
            assert refused.value.code == code
    assert log.list_ids() == ["first"]


TAMPERING = {
    "altered": (
        "UPDATE entries SET body = replace(body, 'refused', 'deny') WHERE id = '4'",
        "altered",
    ),
    "hidden from queries": ("UPDATE entries SET caller = 'x' WHERE id = '4'", "filed under other"),
    "removed": ("DELETE FROM entries WHERE id = '4'", "Entry 5 is missing"),
    "its start removed": ("DELETE FROM entries WHERE sequence < 3", "Entries 1 to 2 are missing"),
    "its end removed": ("DELETE FROM entries WHERE sequence > 6", "Entries 7 to 8 are missing"),
    "reordered": ("UPDATE entries SET sequence = 9 WHERE id = '4'", "altered or moved"),
    "passed off as expired": (
        """INSERT INTO expiries SELECT replica,
        '{"replica": "' || replica || '", "sequence": 9, "link": "", "newest": 1}' FROM heads""",
        "expiry of replica",
    ),
}


@pytest.mark.parametrize(("statement", "problem"), TAMPERING.values(), ids=TAMPERING)
def test_verification_finds_tampering(log, statement, problem):
    log.write_receipts(*map(make_receipt, range(8)))
    assert not log.find_problems()
    log.execute(statement)
    assert problem in " ".join(log.find_problems())


def test_a_chain_that_is_hashed_anew_fails_without_the_key(log):
    log.write_receipts(make_receipt(0), make_receipt(1))
    ((replica, body),) = log.execute("SELECT replica, body FROM entries WHERE id = '0'")
    forged = body.replace('"c"', '"d"')
    link = chain.compute_link(replica, 1, chain.GENESIS, forged)
    log.execute(f"UPDATE entries SET body = '{forged}' WHERE id = '0'")
    log.execute(f"UPDATE entries SET previous = '{link}' WHERE id = '1'")
    assert len(log.find_problems()) == 2


def test_a_neatly_cut_tail_is_found_by_a_receipt_that_a_caller_holds(log):
    *_, kept, cut = log.write_receipts(*map(make_receipt, range(4)))
    log.execute("DELETE FROM entries WHERE sequence = 4")
    log.execute("UPDATE heads SET sequence = 3")
    assert not log.find_problems(kept)
    assert log.find_problems(cut) == ["The receipt 3 is not in the log, so the log has been cut."]


def test_only_age_removes_a_receipt_by_default_and_the_log_stays_verifiable(log, monkeypatch):
    old = log.write_receipts(
        *(make_receipt(i, created=NOW - 91 * 86_400) for i in range(5)), make_receipt("new")
    )
    monkeypatch.setattr(retention, "BATCH_SIZE", 2)
    with log.open():
        wait_until(lambda: log.list_ids() == ["new"])
    assert not log.find_problems(*old)
    log.write_receipts(*map(make_receipt, "abc"))
    log.write_receipts(receipt_limit=2)
    assert (log.list_ids(), log.find_problems()) == (["b", "c"], [])
    monkeypatch.setattr("time.time", lambda: NOW + 91 * 86_400)
    log.write_receipts()
    assert (log.list_ids(), log.find_problems()) == ([], [])
    log.write_receipts(make_receipt("later"))
    assert not log.find_problems()


def test_a_log_that_went_back_stops_the_server_and_after_a_restart_voids_its_grants(
    log, issuer_key
):
    settings = {"grant_keys": [issuer_key]}
    with log.open(**settings) as audit_log:
        spent = make_grant(audit_log)
        record_receipts(audit_log, make_receipt(0), grant=spent)
        for statement in (
            "DELETE FROM entries",
            "DELETE FROM spent",
            "UPDATE heads SET sequence = 0",
        ):
            log.execute(statement)
        with pytest.raises(RequestError, match="cannot be written"):
            record_receipts(audit_log, make_receipt(1), grant=spent)
        assert "replaced" in audit_log.health_error
    with log.open(**settings) as audit_log:
        assert audit_log.audience != spent.aud
        with pytest.raises(RequestError, match="revoked"):
            record_receipts(audit_log, make_receipt(1), grant=spent)
    assert "Entry 1 is missing" in log.find_problems()[0]


def test_an_operators_own_audience_must_change_after_a_restore(log, issuer_key):
    log.write_receipts(make_receipt(0), audience="mine", grant_keys=[issuer_key])
    log.execute("UPDATE heads SET sequence = 0")
    for _ in range(2):
        with pytest.raises(ConfigError, match="Set another `audience`"):
            log.write_receipts(audience="mine", grant_keys=[issuer_key])
    log.write_receipts(make_receipt(1), audience="mine-2", grant_keys=[issuer_key])


@pytest.fixture
def issuer_key(tmp_path):
    return tmp_path / "issuer.pub"


@pytest.mark.parametrize(
    "method", ["deleted first", "renamed over", "copied over", "its journal deleted"]
)
def test_restoring_a_sqlite_file_under_a_running_server_fails_closed(tmp_path, method):
    log, backup = LogFixture(tmp_path), tmp_path / "backup"
    with log.open() as audit_log:
        record_receipts(audit_log, make_receipt("early"))
        with (
            closing(sqlite3.connect(log.location)) as live,
            closing(sqlite3.connect(backup)) as copy,
        ):
            live.backup(copy)
        # Enough for SQLite to move entries from its journal into the file.
        record_receipts(audit_log, *(make_receipt(i, code="c" * 60_000) for i in range(100)))
        if method in ("deleted first", "its journal deleted"):
            for path in tmp_path.glob("receipts.sqlite*" if method == "deleted first" else "*-wal"):
                path.unlink()
        if method != "its journal deleted":
            (shutil.move if method == "renamed over" else shutil.copyfile)(backup, log.location)
        for _ in range(2):
            with pytest.raises(RequestError, match="cannot be written"):
                record_receipts(audit_log, make_receipt("late"))
        assert "must be restarted" in audit_log.health_error


def test_a_backup_and_a_second_server_on_one_file_disturb_nothing(tmp_path):
    log = LogFixture(tmp_path)
    with log.open() as first, log.open() as second:
        for i in range(60):
            record_receipts((first, second)[i % 2], make_receipt(i, code="c" * 100_000))
        log.execute(f"VACUUM INTO '{tmp_path}/backup'")
        record_receipts(first, make_receipt("next"))
        log.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        record_receipts(first, make_receipt("last"))
    assert (len(log.list_ids()), log.find_problems()) == (62, [])


def test_a_sqlite_log_is_copied_whole_into_postgresql_which_goes_on_beside_it(tmp_path, postgres):
    source, target = LogFixture(tmp_path), LogFixture(tmp_path, postgres.create_database())
    held = source.write_receipts(
        make_receipt("old", created=1), *map(make_receipt, range(3)), audience="ours"
    )
    with source.open(audience="ours") as audit_log:
        record_receipts(audit_log, make_receipt(3), grant=make_grant(audit_log))
    assert [copy_log(source.location, target.url) for _ in range(2)] == [4, 4]
    with target.open(audience="ours") as audit_log:
        record_receipts(audit_log, make_receipt(4))
        with pytest.raises(RequestError, match="has been used"):
            record_receipts(audit_log, make_receipt(5), grant=make_grant(audit_log))
    assert (target.list_ids(), target.find_problems(*held)) == (list("01234"), [])


def test_a_log_of_a_later_release_and_a_bad_url_are_named(tmp_path):
    log = LogFixture(tmp_path)
    log.execute("PRAGMA user_version = 5")
    with pytest.raises(ConfigError, match="format version 5"):
        log.write_receipts()
    with pytest.raises(ConfigError, match="must be a URL") as refused:
        LogFixture(tmp_path, "postgres:/me:a-password@nowhere").write_receipts()
    assert "a-password" not in str(refused.value)


def test_entries_are_found_by_judge_by_shadow_verdict_and_by_trace(log):
    def make_verdict(judge, name, allow, enforced=True):
        return Verdict(judge=judge, name=name, allow=allow, enforced=enforced)

    forged = '"judge":"rule","name":"rule","allow":false,"enforced":false'
    receipts = [
        make_receipt(0, verdicts=[make_verdict("rule", "rule", False)], trace_id="t"),
        make_receipt(
            1, verdicts=[make_verdict("screen", "a.b", True), make_verdict("rule", "rule", False)]
        ),
        make_receipt(2, verdicts=[make_verdict("screen", "a.b", False, enforced=False)]),
        make_receipt(
            3,
            verdicts=[
                make_verdict("screen", "a-b", False),
                make_verdict("screen", "é😀", True, False),
            ],
        ),
        make_receipt(4, subject=forged),
    ]
    with log.open() as audit_log:
        record_receipts(audit_log, *receipts)

        def find_ids(**filters):
            bodies, _ = asyncio.run(audit_log.list_receipts(ReceiptQuery(**filters)))
            return [int(json.loads(body)["id"]) for body in bodies]

        assert [find_ids(judge=j) for j in ("rule", "screen", "a.b", "%")] == [
            [0, 1],
            [2, 3],
            [2],
            [],
        ]
        assert (find_ids(shadow="deny"), find_ids(shadow="allow"), find_ids(trace_id="t")) == (
            [2],
            [3],
            [0],
        )
        assert find_ids(shadow="deny", judge="a-b") == []
        assert find_ids(shadow="allow", judge="é😀") == [3]
    assert not log.find_problems()


@pytest.mark.parametrize("write_time", ["before it joined", "after it joined"])
def test_a_dump_that_is_restored_under_another_name_voids_its_grants(
    tmp_path, postgres, write_time
):
    log = LogFixture(tmp_path, postgres.create_database())
    other = tmp_path / "another replica"
    other.mkdir()
    (LogFixture(other, log.url) if write_time == "before it joined" else log).write_receipts(
        make_receipt(0)
    )
    dump = postgres.dump_database(log.url)
    with log.open() as audit_log:
        spent = make_grant(audit_log)
        record_receipts(audit_log, make_receipt(1), grant=spent)
    restored = LogFixture(tmp_path, postgres.restore_database(dump))
    with restored.open() as audit_log, pytest.raises(RequestError, match="revoked"):
        record_receipts(audit_log, make_receipt(2), grant=spent)
    assert "is missing" in restored.find_problems()[0]


def test_an_operators_audience_does_not_move_to_an_empty_database(tmp_path, postgres, issuer_key):
    LogFixture(tmp_path, postgres.create_database()).write_receipts(
        make_receipt(0), audience="mine", grant_keys=[issuer_key]
    )
    with pytest.raises(ConfigError, match="Set another `audience`"):
        LogFixture(tmp_path, postgres.create_database()).write_receipts(
            audience="mine", grant_keys=[issuer_key]
        )


def test_a_whole_log_moves_and_two_logs_share_a_state_dir_with_no_alarm(tmp_path, postgres):
    first, second = (LogFixture(tmp_path, postgres.create_database()) for _ in range(2))
    for log in (first, second, first, second):
        log.write_receipts(make_receipt(0))
    moved = LogFixture(tmp_path, postgres.restore_database(postgres.dump_database(first.url)))
    moved.write_receipts(make_receipt(1))
    assert moved.execute("SELECT audience FROM identity") == first.execute(
        "SELECT audience FROM identity"
    )
    assert moved.find_problems() == second.find_problems() == []


def test_replicas_that_each_made_their_own_key_do_not_start(
    tmp_path, postgres, monkeypatch, caplog
):
    (tmp_path / "b").mkdir()
    first = LogFixture(tmp_path, postgres.create_database())
    second = LogFixture(tmp_path / "b", first.url)
    with first.open():
        second.key = Ed25519PrivateKey.generate()
        with pytest.raises(ConfigError, match=r"another key.*signing_key_file"):
            second.write_receipts()
    monkeypatch.setattr(writer, "RUNNING_SECONDS", 0)
    second.write_receipts()
    assert "Earlier entries of this log are signed with another key" in caplog.text


def test_a_primary_that_is_demoted_is_left_for_the_new_one(tmp_path):
    with PostgresServer() as old, PostgresServer() as new:
        url = old.create_database()
        failover_url = url.replace(f":{old.port}/", f":{old.port},127.0.0.1:{new.port}/")
        with LogFixture(tmp_path, failover_url).open() as audit_log:
            record_receipts(audit_log, make_receipt(0))
            promoted = LogFixture(tmp_path, new.restore_database(old.dump_database(url)))
            asyncio.run(audit_log.get_receipt("0"))
            with psycopg.connect(url, autocommit=True) as db:
                db.execute("ALTER SYSTEM SET default_transaction_read_only = on")
                db.execute("SELECT pg_reload_conf()")
            wait_until(lambda: audit_log.health_error)
            wait_until(lambda: not audit_log.health_error)
            record_receipts(audit_log, make_receipt(1))
            assert asyncio.run(audit_log.get_receipt("1"))
        assert promoted.list_ids() == ["0", "1"]


def test_behind_pgbouncer_every_commit_is_synced_and_no_lock_is_waited_for_long(tmp_path, postgres):
    direct = LogFixture(tmp_path, postgres.create_database())
    direct.execute(f"ALTER DATABASE {direct.url.rpartition('/')[2]} SET synchronous_commit = off")
    with postgres.run_pooler(direct.url) as url:
        LogFixture(tmp_path, url).write_receipts(*map(make_receipt, range(9)))
        with closing(connect_database(url)) as db:
            for _ in range(3):
                with db.transaction():
                    settings = db.execute("SHOW synchronous_commit") + db.execute(
                        "SHOW lock_timeout"
                    )
                assert settings == [("on",), ("5s",)]
    assert (len(direct.list_ids()), direct.find_problems()) == (9, [])


def test_a_role_that_may_not_create_starts_once_the_owner_has_made_the_tables(tmp_path, postgres):
    owner = LogFixture(tmp_path, postgres.create_database())
    owner.execute("CREATE ROLE server LOGIN")
    owner.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    server = LogFixture(tmp_path, owner.url.replace("test@", "server@"))
    with pytest.raises(ConfigError, match="logitgate log upgrade"):
        server.write_receipts()
    upgrade_log(owner.url)
    owner.execute("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO server")
    server.write_receipts(make_receipt(0))
    assert owner.list_ids() == ["0"]


def test_a_log_that_is_missing_old_new_or_out_of_reach_is_not_copied(tmp_path, postgres):
    file, url = tmp_path / "receipts.sqlite", postgres.create_database()
    wrong = f"{url}_that_does_not_exist"
    with pytest.raises(DataError, match="no log at"):
        copy_log(file, url)
    file.touch()
    with pytest.raises(DataError, match="so that it upgrades"):
        copy_log(file, url)
    LogFixture(tmp_path).write_receipts()
    with pytest.raises(DataError, match="Cannot copy"):
        copy_log(file, wrong)
    with pytest.raises(DataError, match="Cannot upgrade"):
        upgrade_log(wrong)
    upgrade_log(url)
    LogFixture(tmp_path, url).execute("UPDATE format SET version = 99 RETURNING version")
    with pytest.raises(ConfigError, match="format version 99"):
        upgrade_log(url)


def test_a_log_that_fails_is_stuck_or_was_replaced_is_unavailable(tmp_path, monkeypatch):
    with LogFixture(tmp_path).open() as audit_log:
        monkeypatch.setattr(reader, "get_receipt", lambda *_: 1 / 0)
        with pytest.raises(RequestError, match="cannot be read"):
            asyncio.run(audit_log.get_receipt("a"))
        committer = audit_log._committer
        with monkeypatch.context() as patch:
            patch.setattr(group_commit, "COMMIT_TIMEOUT_SECONDS", 0)
            patch.setattr(committer, "_enqueue_buffer", committer._buffer.clear)
            with pytest.raises(RequestError, match="cannot be written"):
                asyncio.run(audit_log.revoke_grant("g"))
        committer.is_log_replaced = True
        with pytest.raises(RequestError, match="cannot be read"):
            asyncio.run(audit_log.list_receipts(ReceiptQuery()))


def test_a_file_that_is_swapped_during_a_commit_or_filled_with_noise_is_noticed(tmp_path):
    LogFixture(tmp_path).write_receipts()
    file = tmp_path / "receipts.sqlite"
    backup = tmp_path / "backup"
    shutil.copy(file, backup)
    with (
        closing(connect_database(file)) as db,
        pytest.raises(LogReplacedError),
        db.transaction(),
    ):
        backup.replace(file)
    with closing(connect_database(file)) as db:
        file.write_bytes(b"noise" * 9999)
        # The clock of a file system may not have ticked since the last write.
        os.utime(file, (0, 0))
        with pytest.raises(LogReplacedError, match="overwritten"), db.transaction():
            pass
