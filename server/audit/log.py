"""The audit log's asynchronous interface. The modules beside this one hold the SQL."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, cast

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.gate.errors import LogitgateError
from logitgate.gate.protocol.chain import ChainPage
from logitgate.gate.protocol.grants import Grant
from logitgate.gate.protocol.receipts import LimitRecord, Receipt
from logitgate.gate.protocol.wire import (
    ErasureResponse,
    LabelRequest,
    ReceiptQuery,
    RetainedText,
    RetainedTextPage,
    RetainedTextQuery,
)
from logitgate.server.audit import (
    approvals,
    entries,
    grants,
    limits,
    reader,
    release,
    retained_text,
)
from logitgate.server.audit.approvals import (
    ApprovalDecision,
    ApprovalMatch,
    ApprovalQuery,
    DecisionFailure,
    StoredApproval,
)
from logitgate.server.audit.connection import ReadWorker, connect_database
from logitgate.server.audit.database import Database
from logitgate.server.audit.encryption import DataCipher
from logitgate.server.audit.entries import EntryRow
from logitgate.server.audit.grants import GrantFailure
from logitgate.server.audit.group_commit import GroupCommitter, make_unavailable_error
from logitgate.server.audit.high_water_mark import SQLITE
from logitgate.server.audit.limits import LimitCharge
from logitgate.server.audit.release import CallRelease, ReleaseFailure, ReleaseRecords
from logitgate.server.audit.retention import RetentionSweeper
from logitgate.server.audit.writer import ChainWriter
from logitgate.server.auth.secrets import read_keys
from logitgate.server.config import Config
from logitgate.server.errors import ConfigError

LOG_FILE = "receipts.sqlite"


def get_log_location(config: Config) -> str | Path:
    if config.ledger_file:
        return read_keys(config.ledger_file)[0]
    return config.ledger.get_secret_value() if config.ledger else config.state_dir / LOG_FILE


@dataclass(slots=True)
class _WriteJob:
    apply: Callable[[list[EntryRow]], object]
    """Runs in the batch's transaction, and appends its entries to the argument."""
    is_exclusive: bool
    """Whether it uses state that replicas share, and so needs `lock_shared_state`."""


class AuditLog:
    """The receipts' hash chain, and the state that is committed together with its entries.

    A write is on disk when its method returns, and completes even if its caller is cancelled.
    Every method raises `RequestError("log_unavailable")` if the database fails.
    """

    def __init__(self, config: Config, key: Ed25519PrivateKey, process: int = 0) -> None:
        self._configured_audience = config.audience
        location = get_log_location(config)
        try:
            with ExitStack() as stack:
                db = self._db = stack.enter_context(closing(connect_database(location)))
                address = SQLITE if isinstance(location, Path) else db.name
                self._writer = ChainWriter(db, key, config, address, process)
                stack.callback(self._writer.close)
                self._cipher = self._writer.cipher
                self._audience = grants.read_audience(db)
                self._retired_audiences = grants.read_retired_audiences(db)
                self.check_audience(bool(config.grant_keys))
                self._sweeper = RetentionSweeper(db, self._writer, key, config)
                self._sweeper.encrypt_plain_texts()
                self._sweeper.sweep_if_due()
                self._sweeper.purge_if_due()
                # Two readers, so that an auditor's slow query delays no waiting reply.
                self._audit_reader = stack.enter_context(closing(ReadWorker(location)))
                self._policy_reader = stack.enter_context(closing(ReadWorker(location)))
                self._resources = stack.pop_all()
        except LogitgateError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())
            raise ConfigError(f"Cannot open the audit log: {cause}") from error
        self._committer = GroupCommitter(self._commit_batch)

    @property
    def audience(self) -> str:
        return self._configured_audience or self._audience

    @property
    def replaced(self) -> bool:
        """Whether it is no longer the log that this server has been writing."""
        return self._committer.is_log_replaced

    @property
    def health_error(self) -> str | None:
        """Why it cannot be written, or None if it can."""
        if self.replaced:
            return "has been replaced, and the server must be restarted"
        return None if self._committer.is_healthy else "cannot be written"

    def close(self) -> None:
        if self._committer.stop():
            self._resources.close()

    def flush(self) -> None:
        """Commit the writes that are waiting for their `max_commit_delay`."""
        self._committer.flush()

    def set_retention(self, config: Config) -> None:
        """Apply `keep_denied_days` and `keep_tool_calls_days` to the texts that exist already."""
        self._sweeper.set_retention(config)

    def check_audience(self, takes_grants: bool) -> None:
        """Raise if a grant that was spent could be spent again."""
        if takes_grants and self._configured_audience in self._retired_audiences:
            raise ConfigError(
                f"{self._db.name} was restored or lost, so a grant for the audience "
                f"{self._configured_audience!r} could be spent again. Set another `audience`."
            )

    async def append_receipt(
        self,
        receipt: Mapping[str, Any],
        grant: Grant | None = None,
        texts: Sequence[RetainedText] = (),
        max_commit_delay: float = 0.0,
    ) -> GrantFailure | None:
        """Log a signed receipt's fields, spend `grant` and retain `texts`, or do none of these."""
        row = entries.build_row(self._cipher, receipt)

        def append(new_rows: list[EntryRow]) -> GrantFailure | None:
            failure = grants.spend_grant(self._db, grant, self.audience) if grant else None
            if failure:
                return failure
            if texts:
                retained_text.insert_texts(self._db, self._cipher, texts)
            new_rows.append(row)
            return None

        job = _WriteJob(append, is_exclusive=grant is not None)
        return cast(GrantFailure | None, await self._committer.submit_job(job, max_commit_delay))

    async def commit_calls[R: Receipt](
        self,
        host: str,
        calls: Sequence[CallRelease],
        sign_receipt: Callable[[ReleaseRecords], R],
        texts: Sequence[RetainedText] = (),
    ) -> R | ReleaseFailure:
        """Release `calls`, log the receipt and retain `texts`, or do none of these.

        `sign_receipt` runs on the writer thread, because the records depend on the transaction.
        """

        def commit(new_rows: list[EntryRow]) -> R | ReleaseFailure:
            result = release.release_calls(self._db, self._cipher, host, calls)
            if isinstance(result, ReleaseFailure):
                return result
            receipt = sign_receipt(result)
            retained_text.insert_texts(self._db, self._cipher, texts)
            new_rows.append(entries.build_row(self._cipher, receipt.to_dict()))
            return receipt

        job = _WriteJob(commit, is_exclusive=True)
        return cast("R | ReleaseFailure", await self._committer.submit_job(job))

    async def revoke_grant(self, grant_id: str) -> None:
        await self._run_write(grants.revoke_grant, grant_id)

    async def get_receipt(self, receipt_id: str) -> str | None:
        return await self._run_read(self._audit_reader, reader.get_receipt, receipt_id)

    async def list_receipts(self, query: ReceiptQuery) -> tuple[list[str], str | None]:
        return await self._run_read(self._audit_reader, reader.list_receipts, query)

    async def get_chain_page(self, replica: str, after: int) -> ChainPage:
        return await self._run_read(self._audit_reader, reader.get_chain_page, replica, after)

    async def list_retained_texts(self, query: RetainedTextQuery) -> RetainedTextPage:
        retention = self._sweeper.retention
        return await self._run_read(self._audit_reader, retained_text.list_texts, retention, query)

    async def label_retained_text(self, request: LabelRequest) -> bool:
        """Return whether the text exists."""
        return await self._run_write(retained_text.label_text, request)

    async def erase_subject(self, subject: str) -> ErasureResponse:
        """Erase the texts and approvals of `subject`, and its name in the log's entries."""
        counts = []
        for erase in (retained_text.erase_subject, approvals.erase_subject, entries.erase_subject):
            total_count = 0
            # One batch for each commit, so that requests' receipts are not held up.
            while row_count := await self._run_erasure(erase, self._cipher, subject):
                total_count += row_count
            counts.append(total_count)
        return ErasureResponse(erased=counts[0], approvals=counts[1], entries=counts[2])

    async def erase_ids(self, ids: Collection[str]) -> ErasureResponse:
        """Erase the retained texts and the approvals that have these ids."""
        text_count = await self._run_erasure(retained_text.erase_texts, ids)
        approval_count = await self._run_erasure(approvals.erase_approvals, ids)
        return ErasureResponse(erased=text_count, approvals=approval_count)

    async def check_limits(
        self, host: str, charges_by_call: Sequence[Sequence[LimitCharge]]
    ) -> list[LimitRecord]:
        """Return the state that the limits would have after these calls, and count nothing."""
        return await self._run_read(self._policy_reader, limits.check_limits, host, charges_by_call)

    async def request_approvals(
        self, queries: Sequence[ApprovalQuery], *, expiry_seconds: float, max_pending: int
    ) -> list[ApprovalMatch] | None:
        """Find or create an approval for each call. Return None if `max_pending` is exceeded."""
        return await self._run_write(
            approvals.request_approvals, self._cipher, queries, expiry_seconds, max_pending
        )

    async def decide_approval(
        self, approval_id: str, decision: ApprovalDecision
    ) -> StoredApproval | DecisionFailure:
        return await self._run_write(approvals.decide_approval, self._cipher, approval_id, decision)

    async def get_approval(self, approval_id: str) -> StoredApproval | None:
        return await self._run_read(self._policy_reader, approvals.get_approval, approval_id)

    async def list_pending_approvals(self) -> list[StoredApproval]:
        return await self._run_read(self._audit_reader, approvals.list_pending)

    async def poll_approvals(self, ids: Collection[str]) -> dict[str, StoredApproval | None]:
        """Return those of `ids` that are not pending. An expired or erased one is None."""
        return await self._run_read(self._policy_reader, approvals.poll_approvals, list(ids))

    async def _run_read[**P, T](
        self,
        worker: ReadWorker,
        query: Callable[Concatenate[Database, DataCipher, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        if self.replaced:
            raise make_unavailable_error("read")
        return await worker.run_query(lambda db: query(db, self._cipher, *args, **kwargs))

    async def _run_write[**P, T](
        self, write: Callable[Concatenate[Database, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        job = _WriteJob(lambda _: write(self._db, *args, **kwargs), is_exclusive=True)
        return cast(T, await self._committer.submit_job(job))

    async def _run_erasure[**P](
        self, erase: Callable[Concatenate[Database, P], int], *args: P.args, **kwargs: P.kwargs
    ) -> int:
        def erase_and_purge(db: Database) -> int:
            row_count = erase(db, *args, **kwargs)
            if row_count:
                self._sweeper.request_purge()
            return row_count

        return await self._run_write(erase_and_purge)

    def _commit_batch(self, jobs: list[_WriteJob]) -> list[object]:
        """Run on the writer thread. An empty batch is a heartbeat."""
        self._sweeper.sweep_if_due()
        is_exclusive = any(job.is_exclusive for job in jobs)
        new_rows: list[EntryRow] = []
        with self._writer.transaction():
            if is_exclusive:
                self._db.lock_shared_state()
            if is_exclusive or not jobs:
                self._audience = grants.read_audience(self._db)
            results = [job.apply(new_rows) for job in jobs]
            self._writer.append_entries(new_rows)
        self._sweeper.purge_if_due()
        return results
