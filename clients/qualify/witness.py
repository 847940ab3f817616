"""The witness: one question in five arms, which shows that only the EOS logit changes."""

from collections.abc import Sequence

from logitgate.clients.client import omit_none
from logitgate.clients.evaluation.cases import EvalCase, EvalResult
from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.gate.answer.condition import WITNESS_EQUAL, WITNESS_UNEQUAL
from logitgate.gate.errors import DataError
from logitgate.gate.protocol.keys import KEY_LOCATION_HINT
from logitgate.gate.protocol.receipts import AnswerReceipt

DEFAULT_QUESTION = "What is 2 + 2?"
ARMS = {
    "question only": (None, None),
    "equal": (WITNESS_EQUAL, None),
    "unequal": (WITNESS_UNEQUAL, None),
    "equal, reversed": (WITNESS_EQUAL, "reverse"),
    "unequal, reversed": (WITNESS_UNEQUAL, "reverse"),
}


def require_auditor(runner: CaseRunner) -> None:
    if runner.server.view != "auditor":
        raise DataError(
            f"This needs the audit key. Pass --key, or set LOGITGATE_AUDIT_KEY. {KEY_LOCATION_HINT}"
        )


async def run_witness_arms(
    runner: CaseRunner, question: str = DEFAULT_QUESTION
) -> list[EvalResult]:
    """Run the arms sequentially: logits are bit-identical only among batches of one shape."""
    require_auditor(runner)
    common_fields = omit_none(question=question, model=runner.model, max_tokens=4)
    cases = [
        EvalCase(
            f"witness/{arm}",
            "witness",
            common_fields | omit_none(condition=condition, intervention=intervention),
        )
        for arm, (condition, intervention) in ARMS.items()
    ]
    # The first request fills the prefix cache, so that all five compute the same tokens.
    await runner.run_case(cases[0])
    return [await runner.run_case(case) for case in cases]


def get_receipt(result: EvalResult) -> AnswerReceipt | None:
    return AnswerReceipt.model_validate(result.response["receipt"]) if result.response else None


def collect_digests(results: Sequence[EvalResult]) -> set[str | None]:
    """Return the distinct `non_eos_sha256` values, with None for a result that has no receipt."""
    receipts = map(get_receipt, results)
    return {receipt.non_eos_sha256 if receipt else None for receipt in receipts}


def is_witness_valid(results: Sequence[EvalResult]) -> bool:
    return all(result.passed for result in results) and len(collect_digests(results)) == 1
