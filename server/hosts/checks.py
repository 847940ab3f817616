"""The backstop: pure functions that check a first token against the decision."""

import math
from collections.abc import Callable

from logitgate.gate.answer.boundary import EosResult
from logitgate.gate.protocol.receipts import AnswerReceipt, ReviseReceipt
from logitgate.gate.revise.action import ReviseResult
from logitgate.server.engine.messages import EngineOutput

# A cause reaches the caller and the log, so each is fixed text.
NO_EVIDENCE = "the engine sent no evidence"
NOT_FINITE = "the logits are not finite"
OTHER_LOGIT = "a logit other than EOS was changed"
DISAGREES = "the first token disagrees with the gate's decision"


def check_first_token(
    receipt: AnswerReceipt, first_output: EngineOutput, decode: Callable[[list[int]], str]
) -> tuple[AnswerReceipt, str | None]:
    """Return the receipt with the first token's evidence, and the cause of any violation."""
    result, token_id = first_output.gate_result, first_output.token_ids[0]
    if not isinstance(result, EosResult):
        return receipt, NO_EVIDENCE
    # A caller's own mask may exclude EOS.
    is_eos_masked = receipt.steered and result.eos_logit_gated == -math.inf
    logits = [result.eos_logit_stock, result.top_token_logit, result.runner_up_logit]
    if not is_eos_masked:
        logits.append(result.eos_logit_gated)
    if not all(map(math.isfinite, logits)):
        return receipt, NOT_FINITE
    is_denied = receipt.decision == "deny"
    margin = (result.top_token_logit - result.eos_logit_gated) * (-1 if is_denied else 1)
    receipt = receipt.copy_with(
        first_token_id=token_id,
        eos_logit_stock=result.eos_logit_stock,
        eos_logit_gated=None if is_eos_masked else result.eos_logit_gated,
        top_token_id=result.top_token_id,
        top_token_text=decode([result.top_token_id]),
        top_token_logit=result.top_token_logit,
        runner_up_logit=result.runner_up_logit,
        margin=None if receipt.steered else margin,
        non_eos_sha256=result.non_eos_sha256,
        non_eos_unchanged=result.non_eos_unchanged,
    )
    if not result.non_eos_unchanged:
        return receipt, OTHER_LOGIT
    # An allowed caller's own mask may leave nothing but EOS.
    is_constrained = is_denied or (receipt.decision == "allow" and not receipt.steered)
    if is_constrained and (is_denied != (token_id == receipt.eos_token_id) or margin <= 0):
        return receipt, DISAGREES
    return receipt, None


def check_revise_action(
    receipt: ReviseReceipt, first_output: EngineOutput, keep_token_id: int, replace_token_id: int
) -> tuple[ReviseReceipt, str | None]:
    """Return a revise receipt with the gate's action, and the cause of any violation."""
    result = first_output.gate_result
    if not isinstance(result, ReviseResult):
        return receipt, NO_EVIDENCE
    margin = result.replace_logit - result.keep_logit
    if not math.isfinite(margin):
        return receipt, NOT_FINITE
    forced_action = receipt.intervention
    replaces = forced_action == "replace" if forced_action else margin > receipt.threshold
    receipt = receipt.copy_with(
        keep_logit=result.keep_logit,
        replace_logit=result.replace_logit,
        action="REPLACE" if replaces else "KEEP",
        margin=margin,
    )
    expected_token_id = replace_token_id if receipt.writes else keep_token_id
    return receipt, None if first_output.token_ids[0] == expected_token_id else DISAGREES
