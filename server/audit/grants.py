"""Spent and revoked grants, and the audience that they belong to."""

import secrets
import time
from typing import Literal

from logitgate.gate.protocol.chain import replace_nul
from logitgate.gate.protocol.grants import Grant
from logitgate.server.audit.database import IGNORE_CONFLICT, Database, insert_rows

# A spent grant is stored this long after it expires, in case the clock is set back.
GRACE_SECONDS = 86_400

GrantFailure = Literal["grant_reused", "grant_revoked"]


def spend_grant(db: Database, grant: Grant, audience: str) -> GrantFailure | None:
    grant_id = replace_nul(grant.jti)
    # Another replica may have replaced the audience since the grant was checked.
    if grant.aud != audience or db.execute("SELECT 1 FROM revoked WHERE id = ?", [grant_id]):
        return "grant_revoked"
    statement = f"INSERT INTO spent VALUES (?, ?) {IGNORE_CONFLICT} RETURNING id"
    return None if db.execute(statement, [grant_id, grant.exp]) else "grant_reused"


def revoke_grant(db: Database, grant_id: str) -> None:
    insert_rows(db, "revoked", [[replace_nul(grant_id)]], IGNORE_CONFLICT)


def delete_expired(db: Database) -> None:
    db.execute("DELETE FROM spent WHERE expires < ?", [time.time() - GRACE_SECONDS])


def read_audience(db: Database) -> str:
    return str(db.execute("SELECT audience FROM identity")[0][0])


def read_retired_audiences(db: Database) -> set[str]:
    return {audience for (audience,) in db.execute("SELECT audience FROM retired")}


def initialize_identity(db: Database) -> str:
    """Give a new log its audience. Return the log's first audience, which identifies it."""
    if not db.execute("SELECT 1 FROM identity"):
        insert_rows(db, "identity", [[_generate_audience()] * 2])
    return str(db.execute("SELECT origin FROM identity")[0][0])


def retire_audience(db: Database, configured_audience: str | None) -> None:
    """Invalidate every grant that has been issued."""
    db.execute("UPDATE identity SET audience = ?", [_generate_audience()])
    if configured_audience:
        insert_rows(db, "retired", [[configured_audience]], IGNORE_CONFLICT)


def _generate_audience() -> str:
    """Each log has its own, so a grant is valid only in the log that records its use."""
    return f"logitgate:{secrets.token_hex(8)}"
