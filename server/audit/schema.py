"""The audit log's tables, as the migration to each version."""

VERSION = 4
# A receipt's JSON has no spaces, and a quote inside a string is escaped, so no string can match.
HAS_DENIAL = """body LIKE '%"allow":false%'"""
HAS_SHADOW_VERDICT = """body LIKE '%"enforced":false%'"""
HAS_TOOL_CALL = """body LIKE '%"at":"tool_call"%'"""
HAS_REFUSAL = """(decision IN ('deny', 'withheld', 'refused')
    OR body LIKE '%"allow":false,"enforced":true%')"""


def list_migration_statements(current_version: int, serial_type: str, blob_type: str) -> list[str]:
    """Return the statements that migrate from `current_version`, or 0, to `VERSION`."""
    migrations = {2: _build_version_2(serial_type), 3: _VERSION_3, 4: _build_version_4(blob_type)}
    return [
        statement
        for version, statements in migrations.items()
        if version > current_version
        for statement in statements
    ]


def _build_version_4(blob_type: str) -> list[str]:
    """A `*_hash` column holds a keyed hash. `encryption.py` has the key."""
    return [
        "CREATE TABLE data_keys (key_id TEXT PRIMARY KEY, wrapped TEXT NOT NULL)",
        # From this version on, `entries.subject` holds a keyed hash too.
        f"ALTER TABLE entries ADD COLUMN disclosures {blob_type}",
        "ALTER TABLE entries ADD COLUMN approver_hashes TEXT",
        "CREATE INDEX entries_with_approver ON entries (replica, sequence) "
        "WHERE approver_hashes IS NOT NULL",
        f"CREATE INDEX entries_with_tool_call ON entries (created, position) WHERE {HAS_TOOL_CALL}",
        f"CREATE INDEX entries_with_refusal ON entries (created, position) WHERE {HAS_REFUSAL}",
        # `kept.text` and `kept.subject` are emptied when a server encrypts the row.
        "ALTER TABLE kept ADD COLUMN kind TEXT NOT NULL DEFAULT 'text'",
        "ALTER TABLE kept ADD COLUMN tool_hash TEXT",
        f"ALTER TABLE kept ADD COLUMN ciphertext {blob_type}",
        "DROP INDEX kept_by_subject",
        "CREATE INDEX kept_by_host ON kept (host, kind, created)",
        "CREATE INDEX kept_unencrypted ON kept (id) WHERE ciphertext IS NULL",
        """CREATE TABLE kept_subjects (
            id TEXT NOT NULL REFERENCES kept (id) ON DELETE CASCADE, subject_hash TEXT NOT NULL,
            PRIMARY KEY (id, subject_hash)
        )""",
        "CREATE INDEX kept_subjects_by_subject ON kept_subjects (subject_hash)",
        """CREATE TABLE counted_calls (
            group_hash TEXT NOT NULL, counted DOUBLE PRECISION NOT NULL, sequence BIGINT NOT NULL,
            amount TEXT NOT NULL, running_sum TEXT NOT NULL, expires DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (group_hash, counted, sequence)
        )""",
        "CREATE INDEX counted_calls_by_expiry ON counted_calls (expires)",
        f"""CREATE TABLE approvals (
            id TEXT PRIMARY KEY, status TEXT NOT NULL, created DOUBLE PRECISION NOT NULL,
            expires DOUBLE PRECISION NOT NULL, host TEXT NOT NULL, requester_hash TEXT NOT NULL,
            call_hash TEXT NOT NULL, over_limit BOOLEAN NOT NULL, subject_hashes TEXT NOT NULL,
            call {blob_type} NOT NULL, decided BIGINT, approver TEXT, approver_hash TEXT,
            decision {blob_type}
        )""",
        "CREATE INDEX approvals_by_call ON approvals (call_hash)",
        "CREATE INDEX approvals_by_expiry ON approvals (expires)",
        "CREATE INDEX approvals_pending ON approvals (requester_hash, host) "
        "WHERE status = 'pending'",
    ]


_VERSION_3 = [
    "ALTER TABLE identity ADD COLUMN origin TEXT",
    "UPDATE identity SET origin = audience",
    "ALTER TABLE heads ADD COLUMN key_id TEXT",
    "ALTER TABLE entries ADD COLUMN trace_id TEXT",
    "CREATE INDEX entries_by_trace ON entries (trace_id, created, position) "
    "WHERE trace_id IS NOT NULL",
    f"CREATE INDEX entries_objected ON entries (created, position) WHERE {HAS_DENIAL}",
    f"CREATE INDEX entries_shadowed ON entries (created, position) WHERE {HAS_SHADOW_VERDICT}",
    """CREATE TABLE kept (
        id TEXT PRIMARY KEY, created BIGINT NOT NULL, expires BIGINT NOT NULL, host TEXT NOT NULL,
        caller TEXT, subject TEXT, judge TEXT NOT NULL, name TEXT NOT NULL,
        enforced BOOLEAN NOT NULL, text TEXT NOT NULL, label TEXT
    )""",
    "CREATE INDEX kept_by_time ON kept (created, id)",
    "CREATE INDEX kept_by_expiry ON kept (expires)",
    "CREATE INDEX kept_by_subject ON kept (subject)",
]


def _build_version_2(serial_type: str) -> list[str]:
    return [
        "CREATE TABLE IF NOT EXISTS identity (audience TEXT NOT NULL)",
        "CREATE TABLE IF NOT EXISTS retired (audience TEXT PRIMARY KEY)",
        "CREATE TABLE IF NOT EXISTS spent (id TEXT PRIMARY KEY, expires DOUBLE PRECISION NOT NULL)",
        "CREATE INDEX IF NOT EXISTS spent_by_expiry ON spent (expires)",
        "CREATE TABLE IF NOT EXISTS revoked (id TEXT PRIMARY KEY)",
        """CREATE TABLE heads (
            replica TEXT PRIMARY KEY, sequence BIGINT NOT NULL, link TEXT NOT NULL,
            seen DOUBLE PRECISION
        )""",
        "CREATE TABLE expiries (replica TEXT PRIMARY KEY, body TEXT NOT NULL)",
        f"""CREATE TABLE entries (
            position {serial_type}, replica TEXT NOT NULL, sequence BIGINT NOT NULL,
            previous TEXT NOT NULL, key_id TEXT NOT NULL, signature TEXT NOT NULL,
            id TEXT NOT NULL, created BIGINT NOT NULL, outcome TEXT NOT NULL, decision TEXT,
            caller TEXT, subject TEXT, host TEXT NOT NULL, body TEXT NOT NULL,
            UNIQUE (replica, sequence)
        )""",
        "CREATE INDEX entries_by_id ON entries (id)",
        "CREATE INDEX entries_by_time ON entries (created, position)",
        *(
            f"CREATE INDEX entries_by_{name} ON entries ({name}, created, position) "
            f"WHERE {name} IS NOT NULL"
            for name in ("decision", "caller", "subject", "host")
        ),
    ]
