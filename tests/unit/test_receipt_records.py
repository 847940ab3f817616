"""Version 4 receipts: subjects, masks, attempts, approvals and limits, in views and `verify`."""

import asyncio
import json

import numpy as np
import pytest

from logitgate.clients.verification.records import parse_record
from logitgate.clients.verification.verifier import Verifier
from logitgate.gate.answer.equality import ConditionGate, compute_eos_shift
from logitgate.gate.protocol.receipts import ApprovalRecord, LimitRecord, MaskRecord, Verdict
from logitgate.server.audit.signer import ReceiptSigner
from tests.support.audit_log import KEY, NOW, make_answer_receipt
from tests.support.edits import generate_mutations

GATE = ConditionGate.load()
DENIED_CALL = Verdict(judge="tool", name="refund", allow=False, at="tool_call", reason="false")
ALLOWED_CALL = DENIED_CALL.copy_with(allow=True, reason=None)
APPROVAL = ApprovalRecord(
    id="p", call=0, call_sha256="c", approved=True, approver="sso", decided=NOW, subject="bo"
)
LIMIT = LimitRecord(
    call=0,
    tool="refund",
    index=0,
    window_seconds=60,
    max_calls=3,
    max_sum=None,
    call_count=4,
    exceeded=True,
)
MASK = MaskRecord(judge="pattern", name="card", target="answer", count=1)
GATED_LOGIT = float(np.float32(1) + compute_eos_shift(64.0, 0.0))
FIRST_TOKEN = {
    "non_eos_unchanged": True,
    "first_token_id": 7,
    "top_token_id": 7,
    "top_token_text": "4111",
    "top_token_logit": 5.0,
    "eos_logit_stock": 1.0,
    "eos_logit_gated": GATED_LOGIT,
    "margin": 5.0 - GATED_LOGIT,
}


class DiscardingLog:
    async def append_receipt(self, *_):
        return None


SIGNER = ReceiptSigner(KEY, DiscardingLog())


def make_retried_receipt():
    """Its first attempt's call was denied, and its second was approved past a limit."""
    first = make_answer_receipt(
        0, subject="ann", gate_sha256=GATE.sha256, verdicts=[DENIED_CALL], salt="s", **FIRST_TOKEN
    )
    second = first.begin_retry("1" * 64, 30, 12)
    assert (second.first_token_id, second.decision) == (None, "allow")
    return second.copy_with(
        **FIRST_TOKEN,
        outcome="complete",
        generated_tokens=20,
        verdicts=[*second.verdicts, ALLOWED_CALL],
        approvals=[APPROVAL],
        limits=[LIMIT],
    )


def sign_receipt(receipt):
    return asyncio.run(SIGNER.record_receipt(receipt))


def find_problems(*receipts_fields):
    verifier = Verifier([KEY.public_key()], GATE)
    records = [parse_record("", json.loads(json.dumps(fields))) for fields in receipts_fields]
    return [problem for record in records for problem in verifier.find_problems(record)]


def test_empty_new_fields_are_absent_and_to_dict_equals_model_dump():
    plain = sign_receipt(make_answer_receipt(0, verdicts=[ALLOWED_CALL]))
    new_names = {"masks", "attempts", "approvals", "limits", "subject_salt", "subject_sha256"}
    assert not new_names & plain.to_dict().keys()
    assert "attempt" not in plain.to_dict()["verdicts"][0]
    with_subject = sign_receipt(plain.copy_with(subject="ann"))
    for receipt in (plain, with_subject, sign_receipt(make_retried_receipt())):
        assert receipt.to_dict() == receipt.model_dump() == json.loads(receipt.model_dump_json())


def test_a_retried_receipt_and_its_view_verify_and_the_view_shows_nothing_of_the_retry():
    full = sign_receipt(make_retried_receipt())
    view = SIGNER.get_caller_view(full)
    assert not find_problems(full.to_dict(), view.to_dict())
    assert (view.decision, view.subject, view.prompt_tokens) == ("allow", "ann", 9)
    for hidden in ("refund", "attempt", "approvals", "limits", '"bo"', full.prompt_sha256):
        assert hidden not in view.model_dump_json()


def test_any_one_edit_fails_verification():
    for forged in generate_mutations(sign_receipt(make_retried_receipt()).to_dict()):
        assert find_problems(forged), forged


def test_a_subject_cannot_be_moved_into_the_salt():
    fields = sign_receipt(make_retried_receipt().copy_with(subject="x\nann")).to_dict()
    assert not find_problems(fields)
    forged = fields | {"subject": "ann", "subject_salt": f"{fields['subject_salt']}\nx"}
    assert find_problems(forged) == ["the signature does not match"]


def test_a_masked_answers_receipt_shows_no_token():
    full = sign_receipt(make_retried_receipt().copy_with(masks=[MASK]))
    view = SIGNER.get_caller_view(full)
    assert not find_problems(full.to_dict(), view.to_dict())
    assert view.masks == [MASK]
    for attempt in (full, view, *full.attempts):
        assert (attempt.first_token_id, attempt.top_token_id, attempt.top_token_text) == (None,) * 3
    withheld = sign_receipt(full.copy_with(decision="withheld", verdicts=[DENIED_CALL]))
    assert SIGNER.get_caller_view(withheld).masks == []


RETRIED = make_retried_receipt()
INCONSISTENCIES = {
    "past a limit was released": {"approvals": []},
    "released without its approval": {"approvals": [APPROVAL.copy_with(approved=False)]},
    "lacks its approver": {"approvals": [APPROVAL.copy_with(approver=None)]},
    "released two calls": {"approvals": [APPROVAL, APPROVAL.copy_with(call=1)]},
    "not marked as exceeded": {"limits": [LIMIT.copy_with(exceeded=False)]},
    "names an attempt": {"attempts": []},
    "without a denied call": {"verdicts": [ALLOWED_CALL]},
    "decision does not follow": {"verdicts": [*RETRIED.verdicts, DENIED_CALL]},
    "more tokens": {"generated_tokens": 11},
    "attempt 0: the margin": {"attempts": [RETRIED.attempts[0].copy_with(margin=0.0)]},
}


@pytest.mark.parametrize(("problem", "fields"), INCONSISTENCIES.items(), ids=list(INCONSISTENCIES))
def test_signed_records_that_contradict_each_other_fail(problem, fields):
    problems = find_problems(sign_receipt(RETRIED.copy_with(**fields)).to_dict())
    assert problem in " ".join(problems)
