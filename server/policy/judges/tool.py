"""Judges each whole tool call under the host's tool table, before any of the call is released."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from logitgate.gate.protocol.receipts import Verdict
from logitgate.server.config import AnswerConfig, HostConfig
from logitgate.server.config.tools import DEFAULT_TOOL_NAME, ToolTable
from logitgate.server.policy.budget import VALUE_WORK, WorkBudget, offload_if_expensive
from logitgate.server.policy.conversation import ToolCall
from logitgate.server.policy.judges.judge import (
    Judge,
    JudgedCall,
    JudgeResources,
    JudgeResult,
    PolicyInput,
)
from logitgate.server.policy.retained_call import (
    escape_for_storage,
    format_denied_call,
    format_retained_call,
)
from logitgate.server.policy.tool_rules import (
    CallContext,
    CompiledToolTable,
    collect_variable_names,
)
from logitgate.server.policy.user_text import UserText

MAX_RETAINED_NAME_LENGTH = 256


def build_judges(config: HostConfig, resources: JudgeResources) -> list[Judge]:
    if not isinstance(config, AnswerConfig):
        return []
    tables = {"tools": config.tools, "shadow_tools": config.shadow_tools}
    judges = [
        ToolJudge(key, table, config.unread) for key, table in tables.items() if table is not None
    ]
    if judges:
        # One record for each call is enough, so only the first table writes it.
        entries = [entry for judge in judges for entry in judge.table.entries.values()]
        judges[0].enable_retention(config.keep_tool_calls_days, collect_variable_names(entries))
    return list(judges)


class ToolJudge(Judge):
    """Gives one verdict for each call of a choice."""

    def __init__(self, key: str, table: ToolTable, unread_tags: list[str]) -> None:
        self.table = CompiledToolTable(key, table)
        self.terms = {"rules": {name: entry.to_terms() for name, entry in table.items()}}
        self.denial = Verdict(
            judge="tool",
            name=DEFAULT_TOOL_NAME,
            allow=False,
            enforced=key == "tools",
            at="tool_call",
        )
        self._unread_tags = unread_tags
        self._retention_days = 0.0
        self._retained_variables: Collection[str] = ()

    def enable_retention(self, days: float, variable_names: Collection[str]) -> None:
        """Retain every call for `days`, with the rule variables in `variable_names`."""
        self._retention_days, self._retained_variables = days, variable_names

    async def evaluate(self, policy_input: PolicyInput) -> list[JudgeResult]:
        return await offload_if_expensive(partial(self._evaluate_calls, policy_input))

    def _evaluate_calls(
        self, policy_input: PolicyInput, budget: WorkBudget | None
    ) -> list[JudgeResult]:
        context = self._build_context(policy_input)
        results = []
        for call in policy_input.calls:
            if budget:
                list_work = (len(context.offered_tools) + len(context.called)) * VALUE_WORK // 4
                budget.charge_work(16 * VALUE_WORK + list_work)
            results.append(self._evaluate_call(call, context, budget))
            context = replace(context, called=[*context.called, call])
        return results

    def _build_context(self, policy_input: PolicyInput) -> CallContext:
        user_turns = [
            turn.text
            for index, turn in enumerate(policy_input.conversation)
            if turn.role == "user" and index not in policy_input.dropped_turns
        ]
        return CallContext(
            policy_input.caller.claims,
            policy_input.request,
            [call for turn in policy_input.conversation for call in turn.calls],
            UserText(user_turns, self._unread_tags),
            policy_input.offered_tools,
        )

    def _evaluate_call(
        self, call: ToolCall, context: CallContext, budget: WorkBudget | None
    ) -> JudgeResult:
        decision = self.table.evaluate_call(call, context, budget)
        verdict = self.denial.copy_with(
            name=decision.entry_name, allow=decision.action == "allow", reason=decision.reason
        )
        if self._retention_days:
            text = format_retained_call(call, context, decision, self._retained_variables, budget)
        else:
            text = "" if verdict.allow and not decision.limits else format_denied_call(call)
        if call.is_dropped and not decision.denial:
            # It is never released, so it counts toward no limit and nobody is asked about it.
            verdict = verdict.copy_with(enforced=verdict.enforced and verdict.allow)
            decision = replace(decision, needs_approval=False, limits=())
        tool_name = escape_for_storage(call.name[:MAX_RETAINED_NAME_LENGTH])
        return JudgeResult(
            verdict,
            text,
            retention_days=self._retention_days,
            tool_name=tool_name,
            judged_call=JudgedCall(call, decision, is_shadow=not self.denial.enforced),
        )
