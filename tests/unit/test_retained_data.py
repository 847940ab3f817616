"""Retained text and subjects: encryption, retention and erasure, on SQLite and PostgreSQL."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import ValidationError

from logitgate.gate.errors import DataError
from logitgate.gate.protocol import keys
from logitgate.gate.protocol.receipts import ApprovalRecord, Verdict
from logitgate.gate.protocol.wire import (
    ErasureRequest,
    LabelRequest,
    ReceiptQuery,
    RetainedText,
    RetainedTextQuery,
)
from logitgate.server.audit import entries, retained_text
from logitgate.server.audit.copy import copy_log
from logitgate.server.errors import ConfigError
from tests.support.audit_log import (
    KEY,
    NOW,
    LogFixture,
    log_fixture,  # noqa: F401
    make_answer_receipt,
    make_receipt,
    query_receipts,
    record_receipts,
)
from tests.support.servers import wait_until

DAY = 86_400


def make_text(number, subject=None, days=9, **fields):
    defaults = {"host": "a", "caller": "c", "judge": "screen", "name": "s", "enforced": False}
    defaults |= {"created": NOW + number, "expires": NOW + days * DAY, "text": f"said by {subject}"}
    return RetainedText(id=f"f-{number}", subject=subject, **defaults | fields)


def retain_texts(audit_log, *texts):
    record_receipts(audit_log, make_receipt("retaining"), texts=texts)


def list_texts(audit_log, limit=1, **filters):
    page = asyncio.run(audit_log.list_retained_texts(RetainedTextQuery(limit=limit, **filters)))
    later_texts = (
        list_texts(audit_log, limit, **filters | {"after": page.next}) if page.next else []
    )
    return page.texts + later_texts


def list_text_ids(audit_log, **filters):
    return [text.id for text in list_texts(audit_log, **filters)]


def read_sqlite_files(log):
    return b"".join(path.read_bytes() for path in log.directory.glob("receipts.sqlite*"))


def write_key_file(directory, *letters):
    path = directory / "custom.key"
    path.write_text("".join(f"{letter * 32}\n" for letter in letters))
    return path


def test_text_is_labelled_erased_and_expires_outside_the_chain(log, monkeypatch):
    texts = [make_text(1, "ann"), make_text(2, "bo", days=1), make_text(3, "cy", text="a\0b😀")]
    with log.open() as audit_log:
        retain_texts(audit_log, *texts, make_text(4), make_text(5, "app", end_users=["ann"]))
        assert list_texts(audit_log)[2:] == texts[::-1]
        requests = [LabelRequest(id=text_id, label="allow") for text_id in ("f-2", "x")]
        assert [asyncio.run(audit_log.label_retained_text(r)) for r in requests] == [True, False]
        assert list_text_ids(audit_log, label="none") == ["f-5", "f-4", "f-3", "f-1"]
        assert list_text_ids(audit_log, label="allow") == ["f-2"]
        assert list_text_ids(audit_log, subject="ann") == ["f-5", "f-1"]
        assert asyncio.run(audit_log.erase_subject("ann")).erased == 2
        assert asyncio.run(audit_log.erase_ids(["f-4", "x\0"])).erased == 1
    monkeypatch.setattr("time.time", lambda: NOW + 2 * DAY)
    log.write_receipts()
    assert log.execute("SELECT id FROM kept") == [("f-3",)]
    assert log.execute("SELECT id FROM kept_subjects") == [("f-3",)]
    assert not log.find_problems()


@pytest.mark.parametrize("fields", [{}, {"subject": "a", "ids": ["b"]}, {"ids": []}])
def test_an_erasure_needs_a_subject_or_ids(fields):
    with pytest.raises(ValidationError):
        ErasureRequest(**fields)


def test_calls_are_filtered_by_kind_tool_and_time_and_a_page_has_a_size_limit(log, monkeypatch):
    with log.open() as audit_log:
        retain_texts(
            audit_log,
            make_text(1),
            make_text(2, judge="tool", name="mcp__*", tool="mcp__read", kind="allowed_call"),
            make_text(3, judge="tool", name="mcp__*", tool="mcp__drop", kind="denied_call"),
        )
        assert list_text_ids(audit_log, refused=True) == ["f-3", "f-1"]
        assert list_text_ids(audit_log, kind="allowed_call,denied_call") == ["f-3", "f-2"]
        assert list_text_ids(audit_log, tool="mcp__*") == ["f-3", "f-2"]
        assert list_text_ids(audit_log, tool="mcp__read") == ["f-2"]
        assert list_text_ids(audit_log, since=NOW + 3) == ["f-3"]
        monkeypatch.setattr(retained_text, "MAX_PAGE_BYTES", 1)
        assert len(asyncio.run(audit_log.list_retained_texts(RetainedTextQuery())).texts) == 1
        assert len(list_texts(audit_log, limit=100)) == 3


def test_lowering_the_retention_applies_to_earlier_texts(log):
    with log.open() as audit_log:
        retain_texts(
            audit_log,
            make_text(1, created=NOW - 3 * DAY),
            make_text(2),
            make_text(3, kind="denied_call"),
            make_text(4, kind="allowed_call"),
            make_text(5, host="on-another-replica"),
        )
        audit_log.set_retention(log.make_config(keep_denied_days=2))
        assert list_text_ids(audit_log) == ["f-5", "f-4", "f-3", "f-2"]
        audit_log.set_retention(log.make_config(keep_denied_days=0))
        assert list_text_ids(audit_log) == ["f-5", "f-4", "f-3"]
    log.write_receipts(keep_denied_days=0, keep_tool_calls_days=0)
    assert log.execute("SELECT id FROM kept") == [("f-5",)]


def test_no_file_of_the_database_ever_holds_a_text_or_a_subject(log, request):
    with log.open() as audit_log:
        receipt = make_receipt("a-visible-id", subject="zed@example.com")
        record_receipts(audit_log, receipt, texts=[make_text(1, "zed@example.com", text="okapis")])
        stored = (
            request.getfixturevalue("postgres").read_wal() if log.url else read_sqlite_files(log)
        )
    assert [word in stored for word in (b"a-visible-id", b"zed@", b"okapis")] == [
        True,
        False,
        False,
    ]


def test_a_checkpoint_that_a_reader_blocks_is_retried(tmp_path):
    log = LogFixture(tmp_path)
    with log.open() as audit_log, closing(sqlite3.connect(log.location)) as reader:
        retain_texts(audit_log, make_text(1, "ann"))
        reader.execute("BEGIN")
        (ciphertext,) = reader.execute("SELECT ciphertext FROM kept").fetchone()
        assert asyncio.run(audit_log.erase_subject("ann")).erased == 1
        assert ciphertext in read_sqlite_files(log)
        reader.execute("COMMIT")
        wait_until(lambda: ciphertext not in read_sqlite_files(log))


def test_data_outlasts_a_change_of_the_signing_key_and_of_the_encryption_key(log):
    def assert_readable(**settings):
        with log.open(**settings) as audit_log:
            assert [text.text for text in list_texts(audit_log, subject="ann")] == ["said by ann"]
            assert [r["subject"] for r in query_receipts(audit_log, subject="ann")] == ["ann"]

    with log.open() as audit_log:
        record_receipts(audit_log, make_receipt(0, subject="ann"), texts=[make_text(1, "ann")])
    assert (log.directory / "encryption.key").stat().st_mode & 0o777 == 0o600
    log.key = Ed25519PrivateKey.generate()
    assert_readable()
    assert_readable(encryption_key_file=write_key_file(log.directory, "a"))
    with pytest.raises(ConfigError, match="encrypted with another key"):
        assert_readable(encryption_key_file=write_key_file(log.directory, "b"))
    assert_readable(encryption_key_file=write_key_file(log.directory, "b", "a"))
    assert_readable(encryption_key_file=write_key_file(log.directory, "b"))


def test_a_short_encryption_key_is_refused(tmp_path):
    path = tmp_path / "short.key"
    path.write_text("short\n")
    with pytest.raises(ConfigError, match="fewer than 32 characters"):
        LogFixture(tmp_path).write_receipts(encryption_key_file=path)


def test_replicas_that_share_a_signing_key_read_each_others_text(tmp_path, postgres):
    url, settings = postgres.create_database(), {"signing_key_file": tmp_path / "receipts.pem"}
    with (
        LogFixture(tmp_path / "a", url).open(**settings) as first,
        LogFixture(tmp_path / "b", url).open(**settings) as second,
    ):
        retain_texts(first, make_text(1, "ann"))
        assert [text.text for text in list_texts(second)] == ["said by ann"]
    with pytest.raises(ConfigError, match="encryption_key_file"):
        LogFixture(tmp_path / "c", url, Ed25519PrivateKey.generate()).write_receipts(**settings)


def test_a_server_that_lost_its_own_keys_starts_and_restoring_them_restores_the_text(
    tmp_path, caplog
):
    log, key_path = LogFixture(tmp_path), tmp_path / "encryption.key"
    with log.open() as audit_log:
        retain_texts(audit_log, make_text(1, "ann"))
    lost_key = key_path.read_text()
    key_path.unlink()
    with LogFixture(tmp_path, key=Ed25519PrivateKey.generate()).open() as audit_log:
        assert list_texts(audit_log) == []
    assert "encrypted with another key" in caplog.text
    key_path.write_text(lost_key)
    with log.open() as audit_log:
        assert list_text_ids(audit_log) == ["f-1"]


def test_a_copied_log_keeps_its_encrypted_data(tmp_path, postgres):
    source = LogFixture(tmp_path)
    with source.open() as audit_log:
        record_receipts(audit_log, make_receipt(0, subject="ann"), texts=[make_text(1, "ann")])
    target = LogFixture(tmp_path, postgres.create_database())
    copy_log(source.location, target.url)
    with target.open() as audit_log:
        assert list_texts(audit_log, subject="ann") == [make_text(1, "ann")]
        assert query_receipts(audit_log)[0]["subject"] == "ann"
    other = LogFixture(tmp_path / "b", postgres.create_database(), Ed25519PrivateKey.generate())
    other.write_receipts()
    with pytest.raises(DataError, match="another key"):
        copy_log(source.location, other.url)


def test_an_erased_subject_leaves_every_entry_and_the_chain_still_verifies(log, monkeypatch):
    monkeypatch.setattr(entries, "BATCH_SIZE", 2)
    approval = ApprovalRecord(
        id="p", call=0, call_sha256="", approved=True, approver="sso", decided=NOW, subject="ann"
    )
    held = log.write_receipts(
        *(make_receipt(index, subject="ann") for index in range(3)),
        make_answer_receipt(3, subject="bo", approvals=[approval]),
    )
    assert len({receipt.subject_sha256 for receipt in held}) == 4
    assert not any("ann" in body for (body,) in log.execute("SELECT body FROM entries"))
    assert not log.find_problems(*held)
    with log.open() as audit_log:
        assert query_receipts(audit_log) == [receipt.model_dump() for receipt in held]
        assert asyncio.run(audit_log.erase_subject("ann")).entries == 4
        receipts = query_receipts(audit_log)
        assert query_receipts(audit_log, subject="ann") == []
        assert query_receipts(audit_log, subject="bo") == receipts[3:]
    assert [receipt["subject"] for receipt in receipts] == [None, None, None, "bo"]
    assert '"ann"' not in json.dumps(receipts)
    assert all(keys.is_signed_by(receipt, KEY.public_key()) for receipt in receipts)
    assert not log.find_problems(*held)


def test_an_entry_that_is_filed_under_another_subject_is_found(log):
    log.write_receipts(make_receipt(0, subject="ann"), make_receipt(1, subject="bo"))
    log.execute("UPDATE entries SET subject = (SELECT subject FROM entries WHERE id = '1')")
    (problem,) = log.find_problems()
    assert "filed under other values" in problem


def test_receipts_are_found_by_tool_and_by_any_refusal(log):
    def make_call_verdict(name, allow, **fields):
        return Verdict(judge="tool", name=name, allow=allow, at="tool_call", **fields)

    with log.open() as audit_log:
        record_receipts(
            audit_log,
            make_receipt(0),
            make_answer_receipt(1, verdicts=[make_call_verdict("a.*", True)]),
            make_answer_receipt(2, verdicts=[make_call_verdict("a.*", False)], decision="withheld"),
            make_answer_receipt(3, verdicts=[make_call_verdict("ab", False, attempt=0)]),
            make_answer_receipt(4, verdicts=[make_call_verdict("ab", False, enforced=False)]),
        )
        assert [r["id"] for r in query_receipts(audit_log, tool="a.*")] == ["1", "2"]
        assert [r["id"] for r in query_receipts(audit_log, refused=True)] == ["0", "2", "3"]


def test_following_the_log_gives_each_ended_request_once_from_any_replica(log):
    def follow_log(audit_log, cursor):
        ids, bodies = [], True
        while bodies:
            query = ReceiptQuery(order="logged", after=cursor, limit=2, host="a")
            bodies, cursor = asyncio.run(audit_log.list_receipts(query))
            ids += [json.loads(body)["id"] for body in bodies]
        return sorted(ids), cursor

    with log.open() as first, log.open(process=1) as second:
        record_receipts(first, make_receipt("before"), make_receipt("long", outcome="started"))
        ids, cursor = follow_log(first, None)
        assert ids == []
        record_receipts(second, *map(make_receipt, "abc"), make_receipt("x", host="b"))
        record_receipts(first, make_receipt("long", created=NOW - 99))
        ids, cursor = follow_log(first, cursor)
        assert ids == ["a", "b", "c", "long"]
        assert follow_log(second, cursor)[0] == []
    with pytest.raises(ValidationError, match="order=oldest"):
        ReceiptQuery(after=cursor)
