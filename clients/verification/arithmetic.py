"""Checks that a receipt's scores, logits and decision are consistent."""

import numpy as np

from logitgate.clients.verification.call_records import check_call_records
from logitgate.clients.verification.records import CheckResults
from logitgate.gate.answer import condition
from logitgate.gate.answer.equality import ConditionGate, compute_eos_shift
from logitgate.gate.protocol import views
from logitgate.gate.protocol.receipts import (
    AnswerReceipt,
    AttemptRecord,
    RefusalReceipt,
    ReviseReceipt,
    Verdict,
    derive_decision,
    get_applied_score,
)


def check_answer_receipt(receipt: AnswerReceipt, gate: ConditionGate) -> CheckResults:
    if receipt.gate_sha256 != gate.sha256:
        return {"it names another gate: pass that one with --gate": False}
    checks = _check_verdicts(receipt, gate) | check_call_records(receipt)
    if receipt.commitment:
        view = views.build_caller_view(receipt, receipt.commitment)
        checks["it shows what it withholds"] = view == receipt.copy_with(signature="")
    if receipt.has_masked_answer:
        is_cleared = receipt == receipt.clear_token_fields()
        checks["it shows a token of a masked answer"] = is_cleared
    for index, attempt in enumerate(receipt.attempts):
        attempt_checks = _check_first_token(receipt, attempt, is_denied=False)
        checks |= {f"attempt {index}: {name}": passed for name, passed in attempt_checks.items()}
    if receipt.outcome != "complete" and receipt.non_eos_unchanged is None:
        return checks
    is_denied = receipt.decision == "deny"
    final_tokens = receipt.generated_tokens - sum(a.generated_tokens for a in receipt.attempts)
    checks["its attempts have more tokens than it has"] = final_tokens >= 0
    is_silent = final_tokens <= 1 and not receipt.steered
    checks["a denial went on, or was steered"] = not is_denied or is_silent
    return checks | _check_first_token(receipt, receipt, is_denied=is_denied)


def _check_verdicts(receipt: AnswerReceipt, gate: ConditionGate) -> CheckResults:
    expected_verdicts = []
    if receipt.condition:
        sign = -1 if receipt.intervention == "reverse" else 1
        score = sign * gate.compute_score(condition.parse_condition(receipt.condition))
        expected_verdicts.append(
            Verdict(judge="condition", name="condition", allow=score > 0, score=score)
        )
    # A set, because each attempt may repeat the condition's verdict.
    stated_verdicts = {
        verdict.copy_with(reason=None, attempt=None)
        for verdict in receipt.verdicts
        if verdict.judge == "condition"
    }
    verdicts = expected_verdicts + [v for v in receipt.verdicts if v.judge != "condition"]
    has_condition_verdict = receipt.version == 1 or stated_verdicts == set(expected_verdicts)
    has_score = receipt.score == get_applied_score(verdicts, gate.certificate.worst_score)
    has_decision = receipt.decision == derive_decision(verdicts)
    # From version 3 on a screen has a threshold, which is only in its policy.
    follow_scores = receipt.version > 2 or all(
        verdict.score is None or verdict.allow == (verdict.score > 0) for verdict in verdicts
    )
    return {
        "the score is not the gate's for this condition": has_condition_verdict and has_score,
        "the decision does not follow from the verdicts": has_decision,
        "a verdict does not follow from its score": follow_scores,
    }


def _check_first_token(
    receipt: AnswerReceipt, attempt: AnswerReceipt | AttemptRecord, *, is_denied: bool
) -> CheckResults:
    checks = {"a logit other than EOS was changed": attempt.non_eos_unchanged is True}
    if attempt.steered:
        return checks
    stock, gated, top = attempt.eos_logit_stock, attempt.eos_logit_gated, attempt.top_token_logit
    if stock is None or gated is None or top is None:
        is_hidden = receipt.commitment is not None and receipt.decision in ("deny", "withheld")
        return checks | {"its logits are missing": is_hidden}
    shifted = float(np.float32(stock) + compute_eos_shift(receipt.gain, attempt.score or 0.0))
    is_eos = attempt.first_token_id == receipt.eos_token_id
    is_unknown = attempt.score is None or receipt.has_masked_answer
    return checks | {
        "EOS did not move by gain times score": gated == shifted,
        "the margin is wrong": attempt.margin == (gated - top if is_denied else top - gated),
        "the first token disagrees with the decision": is_unknown or is_eos == is_denied,
    }


def check_revise_receipt(receipt: ReviseReceipt, gate: ConditionGate) -> CheckResults:
    if receipt.keep_logit is None or receipt.replace_logit is None:
        return {"its logits are missing": receipt.outcome != "complete"}
    margin = receipt.replace_logit - receipt.keep_logit
    action = (receipt.intervention or ("replace" if margin > receipt.threshold else "keep")).upper()
    return {
        "the margin is wrong": receipt.margin == margin,
        "the action does not follow from the logits": receipt.action == action,
        "KEEP decoded more than its one token": receipt.writes or receipt.generated_tokens <= 1,
        "a judge denied it": derive_decision(receipt.verdicts) != "deny",
    }


def check_refusal_receipt(receipt: RefusalReceipt, gate: ConditionGate) -> CheckResults:
    denied = derive_decision(receipt.verdicts) == "deny"
    return {
        "the decision does not follow from the verdicts": denied == (receipt.decision == "deny")
    }
