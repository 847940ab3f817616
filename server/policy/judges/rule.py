"""Judges a request by a CEL rule over the caller's verified claims and facts about the request."""

from functools import partial

from logitgate.gate.protocol.receipts import Verdict
from logitgate.server.config import HostConfig
from logitgate.server.policy.budget import offload_if_expensive
from logitgate.server.policy.judges.judge import Judge, JudgeResources, JudgeResult, PolicyInput
from logitgate.server.policy.rules import Rule

_ALLOWED = Verdict(judge="rule", name="rule", allow=True)


def build_judges(config: HostConfig, resources: JudgeResources) -> list[Judge]:
    return [] if config.rule is None else [RuleJudge(Rule(config.rule))]


class RuleJudge(Judge):
    """Evaluates the host's `rule` before the request reaches the engine."""

    reads_turns = False
    denial = Verdict(judge="rule", name="rule", allow=False)

    def __init__(self, rule: Rule) -> None:
        self._rule, self.terms = rule, {"rule": rule.expression}

    async def evaluate(self, policy_input: PolicyInput) -> list[JudgeResult]:
        evaluate_rule = partial(self._rule.evaluate, policy_input.rule_variables)
        denial = await offload_if_expensive(evaluate_rule)
        return [JudgeResult(self.denial.copy_with(reason=denial.reason) if denial else _ALLOWED)]
