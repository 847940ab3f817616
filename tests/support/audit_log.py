"""An audit log on SQLite or PostgreSQL, with no server around it."""

import asyncio
import json
import time
from contextlib import closing, contextmanager

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.clients.verification.log import LogVerifier
from logitgate.gate.protocol.grants import Grant
from logitgate.gate.protocol.receipts import AnswerReceipt, RefusalReceipt
from logitgate.gate.protocol.wire import ReceiptQuery
from logitgate.server.audit import encryption, reader
from logitgate.server.audit.connection import connect_database
from logitgate.server.audit.log import AuditLog
from logitgate.server.audit.signer import ReceiptSigner
from logitgate.server.config import Config
from tests.support.servers import make_answer_config

KEY, NOW = Ed25519PrivateKey.generate(), int(time.time())


class LogFixture:
    """A log's location, and the state_dir and signing key of a server that opens it."""

    def __init__(self, directory, url=None, key=KEY):
        directory.mkdir(exist_ok=True)
        self.directory, self.url, self.key = directory, url, key
        self.location = url or directory / "receipts.sqlite"

    def make_config(self, keep_denied_days=30, keep_tool_calls_days=30, **settings):
        host = make_answer_config(
            "m",
            tool_parser="hermes",
            tools={"find": "true"},
            keep_denied_days=keep_denied_days,
            keep_tool_calls_days=keep_tool_calls_days,
        )
        return Config(hosts={"a": host}, ledger=self.url, state_dir=self.directory, **settings)

    @contextmanager
    def open(self, process=0, **settings):
        with closing(AuditLog(self.make_config(**settings), self.key, process)) as audit_log:
            yield audit_log

    def write_receipts(self, *receipts, **settings):
        with self.open(**settings) as audit_log:
            return record_receipts(audit_log, *receipts, key=self.key)

    def execute(self, statement):
        with closing(connect_database(self.location)) as db:
            return db.execute(statement)

    def find_problems(self, *held_receipts):
        """Return what `log verify` reports, without the sweep that opening the log would run."""
        held_fields = [receipt.model_dump() for receipt in held_receipts]
        verifier = LogVerifier([KEY.public_key(), self.key.public_key()], held_fields)
        with closing(connect_database(self.location)) as db:
            cipher = encryption.open_cipher(db, self.make_config(), self.key)
            pages = [reader.get_chain_page(db, cipher, "", 0)]
            while pages[-1].entries:
                last = pages[-1].entries[-1]
                pages.append(reader.get_chain_page(db, cipher, last.replica, last.sequence))
        return list(verifier.find_problems(pages))

    def list_ids(self):
        return [row[0] for row in self.execute("SELECT id FROM entries ORDER BY position")]


@pytest.fixture(name="log", params=["sqlite", "postgres"])
def log_fixture(request, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_SIZE", 3)
    if request.param == "sqlite":
        return LogFixture(tmp_path)
    return LogFixture(tmp_path, request.getfixturevalue("postgres").create_database())


def make_receipt(name, **fields):
    defaults = {"created": NOW, "host": "a", "request_sha256": "", "decision": "refused"}
    return RefusalReceipt(id=str(name), **defaults | {"code": "c"} | fields)


def make_answer_receipt(name, **fields):
    hashes = dict.fromkeys(["request_sha256", "gate_sha256", "prompt_sha256"], "0" * 64)
    defaults = {"created": NOW, "host": "a", "model": "m", "model_revision": "r"}
    defaults |= {"prompt_tokens": 9, "decision": "allow", "gain": 64.0, "eos_token_id": 2}
    defaults |= dict.fromkeys(["condition", "intervention", "score"])
    return AnswerReceipt(id=str(name), **hashes | defaults | fields)


def make_grant(audit_log, name="g"):
    return Grant(
        version=3, condition="", request_sha256="", aud=audit_log.audience, exp=NOW + 99, jti=name
    )


def record_receipts(audit_log, *receipts, grant=None, texts=(), key=KEY):
    async def record_all():
        signer = ReceiptSigner(key, audit_log)
        return [await signer.record_receipt(receipt, grant, texts) for receipt in receipts]

    return asyncio.run(record_all())


def query_receipts(audit_log, **filters):
    bodies, _ = asyncio.run(audit_log.list_receipts(ReceiptQuery(**filters)))
    return [json.loads(body) for body in bodies]
