"""Decides one tool call under a tool table. The server and `logitgate policy` both call this."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from logitgate.gate.protocol.receipts import FAILED
from logitgate.server.config.tools import (
    DEFAULT_TOOL_NAME,
    LimitConfig,
    ToolConfig,
    ToolTable,
    matches_tool_name,
    normalize_tool_name,
)
from logitgate.server.errors import ConfigError
from logitgate.server.policy.argument_types import ArgumentTypeError, check_argument_types
from logitgate.server.policy.budget import VALUE_WORK, InputTooLargeError, WorkBudget
from logitgate.server.policy.conversation import OfferedTool, ToolCall
from logitgate.server.policy.rules import TOOL_RULE_NAMES, RequestFacts, Rule, RuleDenial
from logitgate.server.policy.tool_limits import EvaluatedLimit, convert_amount, convert_group
from logitgate.server.policy.user_text import UserText

CallAction = Literal["allow", "require_approval", "deny"]
"""From loosest to strictest."""

_FAULT_DETAILS = {
    "malformed": "the call is not valid, or its arguments are not a strict JSON object",
    "cut_short": "the call was truncated",
}


@dataclass(frozen=True)
class CallContext:
    """All that a tool's rule may read, apart from the call."""

    claims: Mapping[str, object] = field(default_factory=dict)
    request: RequestFacts = field(default_factory=RequestFacts)
    called: Sequence[ToolCall] = ()
    user_text: UserText = field(default_factory=UserText)
    offered_tools: Sequence[OfferedTool] = ()

    def find_offered_tools(self, name: str) -> list[OfferedTool]:
        normalized = normalize_tool_name(name)
        return [tool for tool in self.offered_tools if normalize_tool_name(tool.name) == normalized]


@dataclass(frozen=True)
class CallDecision:
    """The result of a tool table for one call."""

    entry_name: str
    """The entry that decided, or `*`. Never the call's own name, which the model wrote."""
    denial: RuleDenial | None = None
    evaluated_entries: tuple[str, ...] = ()
    needs_approval: bool = False
    limits: tuple[EvaluatedLimit, ...] = ()
    """What the call counts toward if it is released. A denied call has none."""
    retry_message: str | None = None

    @property
    def action(self) -> CallAction:
        if self.denial:
            return "deny"
        return "require_approval" if self.needs_approval else "allow"

    @property
    def reason(self) -> str | None:
        """The `reason` of the call's verdict."""
        if self.denial:
            return self.denial.reason
        return "require_approval" if self.needs_approval else None


class ToolRule:
    """A rule over one call, which gets the call's type-checked arguments and its context."""

    def __init__(self, expression: str) -> None:
        self._rule = Rule(expression, TOOL_RULE_NAMES)
        self.variable_names = self._rule.variable_names
        self._literals = self._rule.string_literals
        self._spellings = {normalize_tool_name(text): text for text in sorted(self._literals)}

    def evaluate(
        self, call: ToolCall, context: CallContext, budget: WorkBudget | None = None
    ) -> RuleDenial | None:
        """Return why the rule denies `call`, or None if it allows it."""
        return self._run_rule(self._rule.evaluate, call, context, budget or WorkBudget())

    def compute_value(
        self, call: ToolCall, context: CallContext, budget: WorkBudget | None
    ) -> object:
        """Return the expression's value, of any type, or a `RuleDenial` if it fails."""
        return self._run_rule(self._rule.compute_value, call, context, budget or WorkBudget())

    def _run_rule[T](
        self,
        run: Callable[[Mapping[str, object], WorkBudget], T],
        call: ToolCall,
        context: CallContext,
        budget: WorkBudget,
    ) -> T | RuleDenial:
        try:
            variables = self._build_variables(call, context, budget)
        except ArgumentTypeError as error:
            return RuleDenial(f"{FAILED}:type", str(error))
        except InputTooLargeError as error:
            return RuleDenial(f"{FAILED}:too_large", str(error))
        return run(variables, budget)

    def _build_variables(
        self, call: ToolCall, context: CallContext, budget: WorkBudget
    ) -> dict[str, object]:
        variables: dict[str, object] = {
            "claims": dict(context.claims),
            "request": vars(context.request),
            "tool_name": self._respell_name(call.name),
            "user_said": context.user_text,
        }
        if "args" in self.variable_names:
            schemas = [tool.parameters for tool in context.find_offered_tools(call.name)]
            # A request may declare a name twice, and then the arguments must fit each schema.
            for schema in schemas or [None]:
                variables["args"] = check_argument_types(call.args, schema, budget)
        if "called" in self.variable_names:
            budget.charge_work(len(context.called) * VALUE_WORK)
            variables["called"] = [
                {"name": self._respell_name(earlier.name), "args": dict(earlier.args)}
                for earlier in context.called
            ]
        return variables

    def _respell_name(self, name: str) -> str:
        """Return `a.b` or `a__b` as the rule spells it, so that a comparison matches either."""
        if name in self._literals:
            return name
        return self._spellings.get(normalize_tool_name(name), name)


class ToolEntry:
    """One entry of a tool table, compiled."""

    def __init__(self, name: str, config: ToolConfig) -> None:
        self.name, self.retry_message = name, config.retry_message
        self._allowed_args = config.allowed_args
        self._allow = ToolRule(config.allow)
        self.rules = [self._allow]
        """Every expression of the entry."""
        self._require_approval = self._compile_rule("require_approval", config.require_approval)
        self.limits: list[tuple[LimitConfig, ToolRule | None, ToolRule | None]] = []
        for index, limit in enumerate(config.limits):
            group_rule = self._compile_rule(f"limits[{index}].group_by", limit.group_by)
            amount_rule = self._compile_rule(f"limits[{index}].sum", limit.sum)
            self.limits.append((limit, group_rule, amount_rule))

    def evaluate(
        self, call: ToolCall, context: CallContext, budget: WorkBudget | None
    ) -> CallDecision:
        """Only an `allow` that is false, and not one that fails, leads to `require_approval`."""
        denial = self._check_argument_names(call) or self._allow.evaluate(call, context, budget)
        needs_approval = denial is not None and denial.reason == "false"
        is_approvable = False
        if self._require_approval and (needs_approval or (self.limits and not denial)):
            approval_denial = self._require_approval.evaluate(call, context, budget)
            is_approvable = approval_denial is None
            if needs_approval:
                denial = approval_denial
        limits = denial or self._evaluate_limits(call, context, budget, is_approvable)
        if isinstance(limits, RuleDenial):
            return CallDecision(self.name, limits, (self.name,), retry_message=self.retry_message)
        return CallDecision(
            self.name, None, (self.name,), needs_approval, limits, self.retry_message
        )

    def _compile_rule(self, key: str, expression: str | None) -> ToolRule | None:
        if expression is None:
            return None
        try:
            self.rules.append(ToolRule(expression))
        except ConfigError as error:
            raise ConfigError(f"{key}: {error}") from error
        return self.rules[-1]

    def _evaluate_limits(
        self, call: ToolCall, context: CallContext, budget: WorkBudget | None, is_approvable: bool
    ) -> tuple[EvaluatedLimit, ...] | RuleDenial:
        limits = []
        for index, (config, group_rule, amount_rule) in enumerate(self.limits):
            group_value = group_rule.compute_value(call, context, budget) if group_rule else ""
            amount_value = amount_rule.compute_value(call, context, budget) if amount_rule else 0
            for value in (group_value, amount_value):
                if isinstance(value, RuleDenial):
                    return value
            group, amount = convert_group(group_value), convert_amount(amount_value)
            if isinstance(group, RuleDenial):
                return group
            if isinstance(amount, RuleDenial):
                return amount
            limits.append(EvaluatedLimit(self.name, index, config, group, amount, is_approvable))
        return tuple(limits)

    def _check_argument_names(self, call: ToolCall) -> RuleDenial | None:
        if self._allowed_args is None:
            return None
        for name, value in call.args.items():
            if name not in self._allowed_args and value is not None:
                return RuleDenial("unlisted_argument", f"allowed_args does not have '{name}'")
        return None


class CompiledToolTable:
    """A host's `tools` or `shadow_tools`. `key` names the table in errors."""

    def __init__(self, key: str, table: ToolTable) -> None:
        self.entries: dict[str, ToolEntry] = {}
        self._exact_entries: dict[str, list[ToolEntry]] = {}
        self._wildcard_entries: list[ToolEntry] = []
        for name, config in table.items():
            try:
                entry = ToolEntry(name, config)
            except ConfigError as error:
                raise ConfigError(f"{key}.{name}: {error}") from error
            self.entries[name] = entry
            if "*" not in name:
                self._exact_entries.setdefault(normalize_tool_name(name), []).append(entry)
            elif name != DEFAULT_TOOL_NAME:
                self._wildcard_entries.append(entry)

    def evaluate_call(
        self, call: ToolCall, context: CallContext, budget: WorkBudget | None = None
    ) -> CallDecision:
        """Decide `call`. If several entries match, the strictest result applies."""
        entries = self.find_entries(call.name)
        entry_name = entries[0].name if entries else DEFAULT_TOOL_NAME
        if call.fault:
            denial = RuleDenial(call.fault, _FAULT_DETAILS[call.fault])
            retry_message = entries[0].retry_message if entries else None
            return CallDecision(entry_name, denial, retry_message=retry_message)
        if not entries:
            return CallDecision(entry_name, RuleDenial("unlisted", "no entry matches the tool"))
        if "*" in entry_name and not context.find_offered_tools(call.name):
            detail = "a name with * allows only a tool that the request offered"
            return CallDecision(entry_name, RuleDenial("not_offered", detail))
        decisions = [entry.evaluate(call, context, budget) for entry in entries]
        return decisions[0] if len(decisions) == 1 else _merge_decisions(decisions)

    def find_entries(self, tool_name: str) -> list[ToolEntry]:
        """Return the entries with the tool's exact name, or else the wildcards, or else `*`."""
        if exact := self._exact_entries.get(normalize_tool_name(tool_name)):
            return [entry for entry in exact if entry.name == tool_name] or exact
        wildcards = [
            entry for entry in self._wildcard_entries if matches_tool_name(entry.name, tool_name)
        ]
        default = self.entries.get(DEFAULT_TOOL_NAME)
        return wildcards or ([default] if default else [])


def _merge_decisions(decisions: Sequence[CallDecision]) -> CallDecision:
    """Return the strictest of `decisions`, with the limits of all."""
    strictest = max(decisions, key=lambda decision: get_args(CallAction).index(decision.action))
    limits = tuple(limit for decision in decisions for limit in decision.limits)
    return replace(
        strictest,
        evaluated_entries=tuple(decision.entry_name for decision in decisions),
        limits=() if strictest.denial else limits,
    )


def collect_variable_names(entries: Iterable[ToolEntry]) -> set[str]:
    """Return the variables that the rules of `entries` read."""
    return {name for entry in entries for rule in entry.rules for name in rule.variable_names}
