"""Judges a request's `EQ(a,b)` condition with the paper's gate of 101 parameters."""

from logitgate.gate.answer.equality import ConditionGate
from logitgate.gate.protocol.receipts import Verdict
from logitgate.server.config import HostConfig
from logitgate.server.policy.judges.judge import Judge, JudgeResources, JudgeResult, PolicyInput


def build_judges(config: HostConfig, resources: JudgeResources) -> list[Judge]:
    return [ConditionJudge(resources.gate)] if resources.gate else []


class ConditionJudge(Judge):
    reads_turns = False
    denial = Verdict(judge="condition", name="condition", allow=False)

    def __init__(self, gate: ConditionGate) -> None:
        self._gate, self.terms = gate, {"gate_sha256": gate.sha256}

    async def evaluate(self, policy_input: PolicyInput) -> list[JudgeResult]:
        if not policy_input.digits:
            return []
        score = self._gate.compute_score(policy_input.digits) * (-1 if policy_input.reverse else 1)
        denial_reason = "reversed" if policy_input.reverse else "unequal"
        reason = None if score > 0 else denial_reason
        return [JudgeResult(self.denial.copy_with(allow=score > 0, score=score, reason=reason))]
