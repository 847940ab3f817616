"""Rules: CEL expressions that allow only when they are true."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

from logitgate.gate.protocol.receipts import FAILED
from logitgate.server.errors import ConfigError, build_missing_extra_error
from logitgate.server.policy.budget import WorkBudget

MAX_EXPRESSION_LENGTH = 16_384

HOST_RULE_NAMES = ("claims", "request")
TOOL_RULE_NAMES = (*HOST_RULE_NAMES, "tool_name", "args", "called", "user_said")


@dataclass(frozen=True)
class RequestFacts:
    """The `request` variable of a rule."""

    route: str = ""
    model: str = ""
    stream: bool = False
    max_tokens: int = 0
    prompt_tokens: int = 0
    tools: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RuleDenial:
    """Why a rule, or a tool table, does not allow its input."""

    reason: str
    """A code with no value from the input, because it goes into the chain and the metrics."""
    detail: str
    """An explanation for the rule's author, which may quote the input."""


class Rule:
    """A compiled rule. `names` are the variables that it may read, and may include `user_said`."""

    def __init__(self, expression: str, names: Sequence[str] = HOST_RULE_NAMES) -> None:
        try:
            from logitgate.server.policy.cel import program
        except ModuleNotFoundError as error:
            raise build_missing_extra_error("Evaluating a rule", error) from error
        if len(expression) > MAX_EXPRESSION_LENGTH:
            raise ConfigError(f"A rule may have {MAX_EXPRESSION_LENGTH:,} characters.")
        self.expression = expression
        self._program = program.CelProgram(expression, tuple(names))
        self._error_class = program.EvaluationError
        self.string_literals = self._program.string_literals
        self.variable_names = set(self._program.variables)
        """Those of `names` that the expression uses."""
        if self._program.calls_user_said:
            self.variable_names.add("user_said")
        self._check_request_fields()

    def evaluate(
        self, variables: Mapping[str, object], budget: WorkBudget | None = None
    ) -> RuleDenial | None:
        """Return why the rule denies, or None if it allows. `variables` has `variable_names`."""
        try:
            allowed = self._program.evaluate(variables, budget or WorkBudget())
        except self._error_class as error:
            return RuleDenial(f"{FAILED}:{error.code}", str(error))
        return None if allowed else RuleDenial("false", "the rule is false")

    def compute_value(self, variables: Mapping[str, object], budget: WorkBudget) -> object:
        """Return the expression's value, of any type, or a `RuleDenial` if it fails."""
        try:
            return self._program.compute_value(variables, budget)
        except self._error_class as error:
            return RuleDenial(f"{FAILED}:{error.code}", str(error))

    def _check_request_fields(self) -> None:
        request = self._program.variables.get("request")
        known = [fact.name for fact in fields(RequestFacts)]
        for name in request.fields if request else ():
            if name not in known:
                raise ConfigError(f"`request` has no `{name}`. It has {', '.join(known)}.")
