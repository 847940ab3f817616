"""Limits, approvals and the commit that releases calls, on SQLite and PostgreSQL."""

import asyncio
import math
import random
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.server.audit.approvals import ApprovalCall, ApprovalDecision, ApprovalQuery
from logitgate.server.audit.limits import LimitCharge
from logitgate.server.audit.release import ApprovalUse, CallRelease, ReleaseFailure
from logitgate.server.audit.signer import ReceiptSigner
from logitgate.server.hosts.pending import PendingReceipt
from logitgate.server.metrics import Metrics
from logitgate.server.request_context import RequestContext
from tests.support.audit_log import (
    KEY,
    NOW,
    log_fixture,  # noqa: F401
    make_answer_receipt,
    query_receipts,
    record_receipts,
)

CALL = ApprovalCall(
    host="a", caller="app", requester="app\n", subject="ann", tool="refund", arguments={"to": 1}
)
APPROVE = ApprovalDecision(
    approve=True, approver="sso", identity="sso\nbo", subject="bo", note="ok"
)


def make_charge(**fields):
    defaults = {"tool": "refund", "index": 0, "group_by": "args.customer", "group": "customer-7"}
    return LimitCharge(**defaults | {"window_seconds": 100} | fields)


def make_sum_charge(amount, max_sum):
    return make_charge(sum="args.amount", amount=amount, max_sum=max_sum)


def commit_calls(audit_log, *calls):
    return asyncio.run(ReceiptSigner(KEY, audit_log).commit_calls(make_answer_receipt(0), calls))


def is_released(audit_log, *charges):
    return not isinstance(commit_calls(audit_log, CallRelease(charges)), ReleaseFailure)


def count_concurrent_releases(audit_logs, call):
    async def commit_after(delay, audit_log, name):
        # Delays spread the commits over many transactions.
        await asyncio.sleep(delay)
        return await ReceiptSigner(KEY, audit_log).commit_calls(make_answer_receipt(name), [call])

    async def commit_all():
        commits = [commit_after(i // 2 * 1e-3, audit_logs[i % 2], i) for i in range(50)]
        return await asyncio.gather(*commits)

    return sum(not isinstance(result, ReleaseFailure) for result in asyncio.run(commit_all()))


def request_approvals(audit_log, *calls, over_limit=False, max_pending=9):
    queries = [ApprovalQuery(call, over_limit) for call in calls]
    return asyncio.run(
        audit_log.request_approvals(queries, expiry_seconds=1000, max_pending=max_pending)
    )


def decide_approval(audit_log, approval_id, **fields):
    return asyncio.run(audit_log.decide_approval(approval_id, replace(APPROVE, **fields)))


def create_approved(audit_log, over_limit=False):
    (match,) = request_approvals(audit_log, CALL, over_limit=over_limit)
    return ApprovalUse(decide_approval(audit_log, match.approval.id).id, CALL)


def test_exactly_3_of_50_concurrent_calls_pass_and_counts_outlast_a_restart_and_a_new_key(log):
    charge = make_charge(max_calls=3, window_seconds=1e6)
    with log.open() as first, log.open(process=1) as second:
        assert count_concurrent_releases([first, second], CallRelease([charge])) == 3
        counts = [receipt["limits"][0]["call_count"] for receipt in query_receipts(first)]
    assert (sorted(counts), log.find_problems()) == ([1, 2, 3], [])
    assert "customer-7" not in str(log.execute("SELECT * FROM counted_calls"))
    log.key = Ed25519PrivateKey.generate()
    with log.open(signing_key_file=log.directory / "rotated.pem") as audit_log:
        assert not is_released(audit_log, charge)
        assert is_released(audit_log, replace(charge, group="customer-8"))
        assert is_released(audit_log, replace(charge, max_calls=4, index=1))


def test_a_reply_whose_last_call_fails_counts_consumes_and_logs_nothing(log):
    with log.open() as audit_log:
        use, charge = create_approved(audit_log), make_sum_charge(90, 100)
        failure = commit_calls(audit_log, CallRelease([charge], use), CallRelease([charge]))
        assert (failure.call_index, failure.reason) == (1, "limit_exceeded")
        assert [limit.call_count for limit in failure.exceeded_limits] == [2]
        checked = asyncio.run(audit_log.check_limits("a", [[charge], [charge]]))
        assert [limit.exceeded for limit in checked] == [False, True]
        assert (log.list_ids(), log.execute("SELECT * FROM counted_calls")) == ([], [])
        assert commit_calls(audit_log, CallRelease([charge], use)).approvals[0].approved


def test_a_request_that_is_cancelled_during_its_commit_logs_what_it_counted(log):
    async def commit_and_cancel(audit_log):
        context = RequestContext(interrupted=True)
        pending = PendingReceipt(context, ReceiptSigner(KEY, audit_log), Metrics())
        await pending.set_decision(make_answer_receipt(0))
        pending.start_commit(0)
        assert await pending.commit_calls(
            [CallRelease([make_charge(max_calls=0)])], pending.receipt
        )
        calls = [CallRelease([make_charge(max_calls=1)])]
        task = asyncio.create_task(pending.commit_calls(calls, pending.receipt))
        await asyncio.sleep(0)
        task.cancel()
        await pending.log_unfinished()

    with log.open() as audit_log:
        asyncio.run(commit_and_cancel(audit_log))
        (receipt,) = query_receipts(audit_log)
    assert (receipt["outcome"], len(receipt["limits"])) == ("cancelled", 1)


def test_sums_are_exact_decimals(log):
    with log.open() as audit_log:
        results = [is_released(audit_log, make_sum_charge(x, 0.3)) for x in (0.1, 0.2, 1e-30, 0)]
    assert results == [True, True, False, True]


@pytest.mark.parametrize("amount", [-1, math.nan, math.inf, True])
def test_an_invalid_amount_is_refused_before_it_reaches_the_log(amount):
    with pytest.raises(ValueError, match="amount must be"):
        make_sum_charge(amount, 1)


def test_sliding_windows_agree_with_a_count_of_every_released_call(log, monkeypatch):
    rng, now, released, outcomes = random.Random(0), NOW, [], set()
    monkeypatch.setattr("time.time", lambda: now)
    for _ in range(3):
        # Each start deletes the expired calls.
        with log.open() as audit_log:
            for _ in range(40):
                now += rng.choice([0, 1, 5, 20, 60])
                group, amount = rng.randrange(2), rng.randrange(10)
                charges = [
                    make_charge(group=group, window_seconds=20, max_calls=1),
                    make_charge(group=group, window_seconds=200, max_calls=4, index=1),
                    replace(make_sum_charge(amount, 12), group=group, index=2),
                ]
                earlier = [(now - time, value) for time, g, value in released if g == group]
                expected = (
                    sum(age < 20 for age, _ in earlier) < 1
                    and sum(age < 200 for age, _ in earlier) < 4
                    and sum(value for age, value in earlier if age < 100) + amount <= 12
                )
                assert is_released(audit_log, *charges) == expected
                outcomes.add(expected)
                if expected:
                    released.append((now, group, amount))
    assert outcomes == {True, False}
    assert len(log.execute("SELECT * FROM counted_calls")) < len(released)


def test_a_longer_window_keeps_the_calls_that_are_still_stored(log, monkeypatch):
    with log.open() as audit_log:
        assert is_released(audit_log, make_charge(max_calls=2))
        assert is_released(audit_log, make_charge(max_calls=2, window_seconds=1e6))
    monkeypatch.setattr("time.time", lambda: NOW + 1e5)
    with log.open() as audit_log:
        assert not is_released(audit_log, make_charge(max_calls=2, window_seconds=1e6))


def test_identical_calls_share_a_pending_approval_up_to_max_pending(log):
    variants = [
        replace(CALL, arguments={"to": True}),
        replace(CALL, subject="cy"),
        replace(CALL, tool="pay"),
    ]
    with log.open() as audit_log:
        (first,) = request_approvals(audit_log, CALL)
        shared, repeated = request_approvals(audit_log, CALL, CALL)
        assert (first.is_new, shared.is_new, repeated.is_new) == (True, False, True)
        assert shared.approval == first.approval
        assert request_approvals(audit_log, *variants, max_pending=4) is None
        assert len(asyncio.run(audit_log.list_pending_approvals())) == 2
        assert all(match.is_new for match in request_approvals(audit_log, *variants, max_pending=5))
        assert request_approvals(audit_log, CALL, max_pending=1) == [shared]
        assert request_approvals(audit_log, replace(CALL, requester="other\n"), max_pending=1)
    assert "refund" not in str(log.execute("SELECT * FROM approvals"))


def test_an_approval_is_decided_once_by_someone_else_and_consumed_once_on_any_replica(log):
    with log.open() as first, log.open(process=1) as second:
        ids = [m.approval.id for m in request_approvals(first, CALL, replace(CALL, tool="pay"))]
        release = CallRelease(approval=ApprovalUse(ids[0], CALL))
        assert commit_calls(first, release).reason == "approval_pending"
        assert asyncio.run(first.poll_approvals(ids)) == {}
        assert decide_approval(second, ids[0], identity=CALL.requester) == "own_call"
        assert decide_approval(second, "x\0") == "unknown_approval"
        approved = decide_approval(second, ids[0])
        assert decide_approval(first, ids[0], approve=False) == "already_decided"
        assert asyncio.run(first.poll_approvals([*ids, "x"])) == {ids[0]: approved, "x": None}
        assert request_approvals(first, CALL)[0].approval == approved

        other_use = ApprovalUse(ids[0], replace(CALL, arguments={"to": 2}))
        assert commit_calls(first, CallRelease(approval=other_use)).reason == "approval_missing"
        assert commit_calls(first, release, release).reason == "approval_consumed"
        assert count_concurrent_releases([first, second], release) == 1
        ((record,),) = [receipt["approvals"] for receipt in query_receipts(first)]
        assert (record["subject"], record["call_sha256"]) == ("bo", CALL.sha256)
        assert request_approvals(first, CALL)[0].is_new


def test_a_rejected_or_expired_approval_releases_nothing(log, monkeypatch):
    with log.open() as audit_log:
        (match,) = request_approvals(audit_log, CALL)
        rejected = decide_approval(audit_log, match.approval.id, approve=False, note="Too much.")
        assert (rejected.note, rejected.to_record(0).approved) == ("Too much.", False)
        release = CallRelease(approval=ApprovalUse(rejected.id, CALL))
        assert commit_calls(audit_log, release).reason == "approval_rejected"
        release = CallRelease(approval=create_approved(audit_log))
        monkeypatch.setattr("time.time", lambda: NOW + 1e6)
        assert commit_calls(audit_log, release).reason == "approval_missing"
    log.write_receipts()
    assert log.execute("SELECT id FROM approvals") == []


def test_only_an_approver_who_was_shown_the_limit_overrides_it_and_the_call_counts(log):
    charges = [make_sum_charge(150, 100)]
    with log.open() as audit_log:
        failure = commit_calls(audit_log, CallRelease(charges, create_approved(audit_log)))
        assert failure.reason == "limit_exceeded"
        use = create_approved(audit_log, over_limit=True)
        assert commit_calls(audit_log, CallRelease(charges, use)).limits[0].exceeded
        assert not is_released(audit_log, make_sum_charge(1, 100))


def test_an_approval_loses_its_approver_or_is_erased_with_its_subject(log):
    with log.open() as audit_log:
        use = create_approved(audit_log)
        assert asyncio.run(audit_log.erase_subject("bo")).approvals == 1
        approval = asyncio.run(audit_log.get_approval(use.id))
        assert (approval.status, approval.approver_subject, approval.note) == (
            "approved",
            None,
            None,
        )
        assert asyncio.run(audit_log.erase_subject("ann")).approvals == 1
        assert asyncio.run(audit_log.erase_ids([create_approved(audit_log).id])).approvals == 1
    assert log.execute("SELECT id FROM approvals") == []


def test_a_restore_cancels_approvals_whose_use_it_may_have_undone(log):
    with log.open() as audit_log:
        use = create_approved(audit_log)
        record_receipts(audit_log, make_answer_receipt(1))
    log.execute("DELETE FROM entries")
    log.execute("UPDATE heads SET sequence = 0")
    with log.open() as audit_log:
        assert commit_calls(audit_log, CallRelease(approval=use)).reason == "approval_missing"
