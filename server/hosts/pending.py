"""One request's receipt, from its decision to its final log entry."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NoReturn

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.grants import Grant
from logitgate.gate.protocol.receipts import (
    AnswerReceipt,
    ModelReceipt,
    Outcome,
    RefusalReceipt,
    Verdict,
)
from logitgate.gate.protocol.wire import RetainedKind, RetainedText
from logitgate.server.audit.release import CallRelease, ReleaseFailure
from logitgate.server.audit.signer import ReceiptSigner
from logitgate.server.auth.grants import GrantError
from logitgate.server.metrics import Metrics
from logitgate.server.policy.judges.judge import JudgeResult, PolicyInput
from logitgate.server.policy.policy import Policy
from logitgate.server.request_context import RequestContext

log = logging.getLogger(__name__)


class PendingReceipt[R: ModelReceipt]:
    """Holds a request's receipt while it runs, and logs it however the request ends."""

    receipt: R

    def __init__(self, context: RequestContext, signer: ReceiptSigner, metrics: Metrics) -> None:
        self._context, self._signer, self._metrics = context, signer, metrics
        self._needs_final_entry = False
        """Whether a decision has been made, and its final entry is not yet logged."""
        self._evaluating = False
        self._commit_task: asyncio.Task[object] | None = None
        self._retained_texts: list[RetainedText] = []
        self.grant_spent = False

    async def evaluate_request(
        self, policy: Policy, policy_input: PolicyInput
    ) -> list[JudgeResult]:
        """Run the judges of the `request` stage, and record their results."""
        self._evaluating = True
        results = await policy.evaluate_stage("request", policy_input)
        self.record_results(policy, results)
        return results

    def record_results(self, policy: Policy, results: Sequence[JudgeResult]) -> list[Verdict]:
        """Count the verdicts, and collect the texts that the final entry will retain."""
        for result in results:
            self._metrics.count_verdict(self._context.host, result.verdict)
            if result.text and result.retention_days:
                self._retained_texts.append(self._build_retained_text(result))
        return [result.verdict for result in results]

    async def set_decision(self, receipt: R, grant: Grant | None = None) -> None:
        """Set the receipt. With a `grant`, spend it and log the receipt in one transaction."""
        self.receipt, self._needs_final_entry, self._evaluating = receipt, True, False
        if grant:
            self._commit_task = asyncio.create_task(self._spend_grant(grant))
            await self.wait_for_commit()

    def start_commit(self, max_commit_delay: float) -> None:
        """Log the decision while the model reads the prompt, for a stream's first byte."""
        if not self._commit_task:
            self._commit_task = asyncio.create_task(
                self._signer.record_receipt(self.receipt, max_commit_delay=max_commit_delay)
            )

    async def wait_for_commit(self) -> None:
        """Return once the entry of `set_decision`, `start_commit` or `commit_calls` is on disk."""
        if self._commit_task and not self._commit_task.done():
            self._signer.flush()
            await asyncio.wait([self._commit_task])
        if self._commit_task:
            self._commit_task.result()

    async def commit_calls(
        self: "PendingReceipt[AnswerReceipt]", calls: Sequence[CallRelease], entry: AnswerReceipt
    ) -> ReleaseFailure | None:
        """Count the limits of `calls`, consume their approvals and log `entry`, or do nothing.

        `entry` is the receipt with the verdicts that the calls have if they are released.
        """
        await self.wait_for_commit()

        async def commit() -> ReleaseFailure | None:
            result = await self._signer.commit_calls(entry, calls)
            if isinstance(result, ReleaseFailure):
                return result
            self.receipt = self.receipt.copy_with(limits=result.limits, approvals=result.approvals)
            return None

        # A task, so that the final entry of a cancelled request has the records too.
        self._commit_task = task = asyncio.create_task(commit())
        await self.wait_for_commit()
        return task.result()

    async def commit_final_entry(self, outcome: Outcome, **fields: object) -> R:
        self._needs_final_entry = False
        ended = self.receipt.copy_with(outcome=outcome, **fields)
        return await self._signer.record_receipt(ended, texts=self._retained_texts)

    async def raise_violation(self, receipt: R, cause: str) -> NoReturn:
        self._metrics.violations.labels(receipt.host).inc()
        log.error(
            "Gate violation.",
            extra={"request_id": receipt.id, "host": receipt.host, "cause": cause},
        )
        self.receipt = receipt
        if self._needs_final_entry:
            await self.commit_final_entry("violation")
        raise RequestError(
            "gate_violation", f"Nothing was released, because {cause}. Receipt {receipt.id}."
        )

    async def log_unfinished(self) -> None:
        """Log a request that was cancelled, timed out or failed. Errors of the log are ignored."""
        with suppress(RequestError):
            await self.wait_for_commit()
            reason = self._context.interruption
            outcome: Outcome = "cancelled" if self._context.interrupted else "failed"
            if reason and reason.code == "timeout":
                outcome = "timeout"
            if self._needs_final_entry:
                await self.commit_final_entry(outcome)
            elif self._evaluating and self._context.interrupted:
                await self.log_refusal("refused", "abandoned", [], outcome=outcome)

    async def log_grant_refusal(self, error: GrantError) -> None:
        self._metrics.grant_refusals.labels(error.code.removeprefix("grant_")).inc()
        grant = error.grant
        self._context.set_subject(grant)
        await self.log_refusal("refused", error.code, [], grant.jti if grant else None)

    async def log_refusal(
        self,
        decision: Literal["deny", "refused"],
        code: str,
        verdicts: list[Verdict],
        grant_id: str | None = None,
        outcome: Outcome = "refused",
    ) -> None:
        self._needs_final_entry, self._evaluating, self._context.decision = False, False, decision
        facts = {"decision": decision, "code": code, "verdicts": verdicts, "grant_id": grant_id}
        fields = self._context.build_receipt_fields() | facts | {"outcome": outcome}
        await self._signer.record_receipt(RefusalReceipt.model_validate(fields))

    def _build_retained_text(self, result: JudgeResult) -> RetainedText:
        context, verdict, now = self._context, result.verdict, int(time.time())
        kind: RetainedKind = "text"
        if verdict.judge == "tool":
            kind = "allowed_call" if verdict.allow else "denied_call"
        return RetainedText(
            id=f"{context.id}-{len(self._retained_texts) + 1}",
            created=now,
            expires=now + math.ceil(result.retention_days * 86_400),
            host=context.host,
            caller=context.caller.name,
            subject=context.subject,
            end_users=[name for name in context.end_users if name != context.subject],
            judge=verdict.judge,
            name=verdict.name,
            enforced=verdict.enforced,
            kind=kind,
            tool=result.tool_name,
            text=result.text,
        )

    async def _spend_grant(self, grant: Grant) -> None:
        try:
            await self._signer.record_receipt(self.receipt, grant)
        except GrantError as error:
            await self.log_grant_refusal(error)
            raise
        self.grant_spent = True
