"""A CEL expression, compiled and ready to evaluate."""

import re
from collections.abc import Mapping
from functools import cache, partial

from cel_expr_python import cel
from cel_expr_python.ext import ext_strings

from logitgate.server.errors import ConfigError
from logitgate.server.policy.budget import VALUE_WORK, InputTooLargeError, WorkBudget
from logitgate.server.policy.cel.access import AccessAnalysis
from logitgate.server.policy.cel.functions import (
    CONTEXT,
    FUNCTIONS,
    EvaluationContext,
    Pattern,
    call_function,
    compile_pattern,
)
from logitgate.server.policy.cel.projection import (
    MAX_ITERATIONS,
    InputProjection,
    InvalidTextError,
)
from logitgate.server.policy.cel.rewrite import RUNTIME_NAMES, CallRewriter
from logitgate.server.policy.cel.syntax import (
    Expr,
    SyntaxTree,
    get_operands,
    get_string_literal,
    walk_tree,
)
from logitgate.server.policy.user_text import UserText

_TYPE = cel.Type
_HELPER_SIGNATURES = {
    "get_email_domain": (_TYPE.STRING, [_TYPE.STRING]),
    "get_url_host": (_TYPE.STRING, [_TYPE.STRING]),
    "is_subpath": (_TYPE.BOOL, [_TYPE.STRING, _TYPE.STRING]),
    "parse_shell_commands": (_TYPE.List(_TYPE.List(_TYPE.STRING)), [_TYPE.DYN]),
}
_CHECKER_ERROR = re.compile(r"ERROR: <input>:(\d+):(\d+): (.*)")
# The checker refuses `size(a) < 2.5`, which the runtime evaluates.
_OPERATOR_MISMATCH = re.compile(r"found no matching overload for '(_[^a-z']+_|@in)'")
_UNDECLARED = re.compile(r"undeclared reference to '([^'.]*)")
_MISSING_KEY = re.compile(r'Key not found in map : "?(.*?)"?', re.DOTALL)
_FUNCTION_ERROR = re.compile(r"(too_large|type|error): (.*)", re.DOTALL)
_TYPE_ERROR = re.compile(r"No matching overload|Applying SELECT to non-message|Invalid map key")


class EvaluationError(Exception):
    """An evaluation failed. `code` has no value from the input, and the message may."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class CelProgram:
    """Parses an expression with the library, and redirects some calls to `FUNCTIONS`."""

    def __init__(self, expression: str, names: tuple[str, ...]) -> None:
        environment = _create_runtime_environment()
        try:
            tree = SyntaxTree(environment.compile(expression, disable_check=True).serialize())
        except RuntimeError as error:
            raise ConfigError(f"The rule is not valid CEL: {_describe_error(error)}") from error
        nodes = list(walk_tree(tree.root))
        function_names = {node.call_expr.function for node in nodes}
        _check_declarations(expression, names, function_names)
        self._analysis = AccessAnalysis(tree.root, names)
        self.variables = self._analysis.variables
        self.calls_user_said = "user_said" in function_names
        self.string_literals: set[str] = {node.const_expr.string_value for node in nodes} - {""}
        self._field_names = {node.select_expr.field for node in nodes} | self.string_literals
        self._patterns = _compile_literal_patterns(nodes)
        self._base_work = 4 * VALUE_WORK + 100 * len(nodes)
        self._node_count = len(nodes)
        CallRewriter(tree.root).rewrite_calls(tree.root, names)
        self._expression = environment.deserialize(tree.serialize())

    def evaluate(self, variables: Mapping[str, object], budget: WorkBudget) -> bool:
        """Return the value of a boolean expression, or raise `EvaluationError`."""
        result = self._run_expression(variables, budget)
        if result.type() != _TYPE.BOOL:
            type_name = result.type().name().partition("<")[0].lower()
            raise EvaluationError("not_boolean", f"the result has type {type_name}, and not bool")
        return result.value() is True

    def compute_value(self, variables: Mapping[str, object], budget: WorkBudget) -> object:
        """Return the value of an expression of any type, or raise `EvaluationError`."""
        return self._run_expression(variables, budget).plain_value()

    def _run_expression(self, variables: Mapping[str, object], budget: WorkBudget) -> cel.Value:
        user_text = variables.get("user_said")
        context = EvaluationContext(
            budget, self._patterns, user_text if isinstance(user_text, UserText) else None
        )
        token = CONTEXT.set(context)
        try:
            projection = InputProjection(self._analysis, variables, budget)
            text_work = projection.text_length * min(self._node_count, 64)
            budget.charge_work(self._base_work + text_work + projection.estimate_loop_work())
            result = self._expression.eval(data=projection.values)
        except InputTooLargeError as error:
            raise EvaluationError("too_large", str(error)) from None
        except InvalidTextError as error:
            raise EvaluationError("invalid_text", str(error)) from None
        except RuntimeError as error:
            raise self._classify_error(str(error)) from None
        finally:
            CONTEXT.reset(token)
        if result.type() == _TYPE.ERROR:
            raise self._classify_error(result.value())
        return result

    def _classify_error(self, status: str) -> EvaluationError:
        message = status.partition(": ")[2]
        if match := _FUNCTION_ERROR.fullmatch(message):
            return EvaluationError(match[1], match[2])
        if match := _MISSING_KEY.fullmatch(message):
            # A key that the rule does not spell is a caller's text.
            is_safe = match[1] in self._field_names and re.fullmatch(r"[\w.:/-]+", match[1])
            code = f"missing:{match[1]}" if is_safe else "missing"
            return EvaluationError(code, f"'{match[1]}' is missing")
        if message.startswith("Iteration budget exceeded"):
            detail = f"a rule's loops must take fewer than {MAX_ITERATIONS:,} iterations"
            return EvaluationError("too_large", detail)
        return EvaluationError("type" if _TYPE_ERROR.match(message) else "error", message)


@cache
def _create_runtime_environment() -> cel.Env:
    # The library dispatches on exact types, so each function takes its operands as one list.
    declarations = []
    for name, runtime_name in RUNTIME_NAMES.items():
        implementation = partial(call_function, FUNCTIONS[name])
        overload = cel.Overload(runtime_name, _TYPE.DYN, [_TYPE.LIST], impl=implementation)
        declarations.append(cel.FunctionDecl(runtime_name, [overload]))
    return cel.NewEnv(extensions=[ext_strings.ExtStrings()], functions=declarations)


@cache
def _create_checker_environment(names: tuple[str, ...]) -> cel.Env:
    signatures = dict(_HELPER_SIGNATURES)
    if "user_said" in names:
        signatures["user_said"] = (_TYPE.BOOL, [_TYPE.DYN])
    declarations = [
        cel.FunctionDecl(name, [cel.Overload(name, return_type, parameters)])
        for name, (return_type, parameters) in signatures.items()
    ]
    variables = {name: _TYPE.DYN for name in names if name != "user_said"}
    return cel.NewEnv(
        variables=variables, extensions=[ext_strings.ExtStrings()], functions=declarations
    )


def _check_declarations(expression: str, names: tuple[str, ...], function_names: set[str]) -> None:
    """Raise `ConfigError` for an unknown name, or a function with the wrong arguments."""
    try:
        _create_checker_environment(names).compile(expression)
    except RuntimeError as error:
        messages = [match[3] for match in _CHECKER_ERROR.finditer(str(error))]
        undeclared = [match[1] for match in map(_UNDECLARED.match, messages) if match]
        for name in undeclared:
            if name in function_names:
                raise ConfigError(
                    f"The rule calls `{name}`, but no function has that name and those parameters."
                ) from error
        if undeclared:
            known = ", ".join(names)
            raise ConfigError(f"The rule reads `{undeclared[0]}`, but has only {known}.") from error
        for message in messages or [str(error)]:
            if not _OPERATOR_MISMATCH.match(message):
                raise ConfigError(f"The rule is not valid CEL: {message}") from error


def _describe_error(error: RuntimeError) -> str:
    if match := _CHECKER_ERROR.search(str(error)):
        return f"line {match[1]}, column {match[2]}: {match[3]}"
    if "recursion limit" in str(error):
        return "brackets, calls and operators may be nested 32 deep."
    return str(error)


def _compile_literal_patterns(nodes: list[Expr]) -> dict[str, Pattern]:
    calls = [node for node in nodes if node.call_expr.function == "matches"]
    literals = {get_string_literal(get_operands(call)[-1]) for call in calls}
    try:
        return {pattern: compile_pattern(pattern) for pattern in literals if pattern is not None}
    except ValueError as error:
        raise ConfigError(f"The rule has an {error}") from error
