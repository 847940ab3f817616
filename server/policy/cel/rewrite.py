"""Rewrites the calls of `FUNCTIONS` in a syntax tree, so that they run in Python."""

import itertools
from collections.abc import Collection

from logitgate.server.errors import ConfigError
from logitgate.server.policy.cel.functions import FUNCTIONS
from logitgate.server.policy.cel.syntax import Expr, get_children, get_operands, walk_tree

RUNTIME_NAMES = {name: f"python_{index}" for index, name in enumerate(FUNCTIONS)}

_NON_JSON_CONSTRUCTORS = {"timestamp", "duration", "type"}
_PASS_THROUGH_FUNCTIONS = {"_+_", "_-_", "-_", "_[_]", "_?_:_", "dyn"}


class CallRewriter:
    """Turns `a.f(b)` into `python_N([a, b])`, which has one overload for operands of any type.

    The library can crash the process when it converts a value that is not JSON, such as a
    timestamp, to Python. So no call that may get such a value is rewritten.
    """

    def __init__(self, root: Expr) -> None:
        self._new_ids = itertools.count(max(node.id for node in walk_tree(root)) + 1)

    def rewrite_calls(self, expr: Expr, json_variables: Collection[str]) -> bool:
        """Rewrite the calls under `expr`, and return whether its value is certainly JSON."""
        if expr.HasField("ident_expr"):
            return expr.ident_expr.name in json_variables
        if expr.HasField("comprehension_expr"):
            return self._rewrite_loop(expr.comprehension_expr, json_variables)
        results = [self.rewrite_calls(child, json_variables) for child in get_children(expr)]
        is_json = all(results)
        if not expr.HasField("call_expr"):
            return is_json and not expr.struct_expr.message_name
        function = expr.call_expr.function
        if function in FUNCTIONS and is_json and not _is_list_append(expr):
            self._redirect_call(expr)
        elif function in FUNCTIONS and function not in _PASS_THROUGH_FUNCTIONS:
            raise ConfigError(f"`{function.strip('_')}` takes no timestamp, duration or type.")
        if function in _PASS_THROUGH_FUNCTIONS:
            return is_json
        return function not in _NON_JSON_CONSTRUCTORS

    def _rewrite_loop(self, loop: Expr, json_variables: Collection[str]) -> bool:
        is_json_range = self.rewrite_calls(loop.iter_range, json_variables)
        variables = {*json_variables, loop.accu_var, loop.iter_var}
        if not is_json_range:
            variables.remove(loop.iter_var)
        return self.rewrite_calls(loop.loop_step, variables)

    def _redirect_call(self, expr: Expr) -> None:
        operand_list = type(expr)(id=next(self._new_ids))
        operand_list.list_expr.elements.extend(get_operands(expr))
        runtime_name = RUNTIME_NAMES[expr.call_expr.function]
        expr.call_expr.Clear()
        expr.call_expr.function = runtime_name
        expr.call_expr.args.append(operand_list)


def _is_list_append(expr: Expr) -> bool:
    """Return whether `expr` adds a list literal, or is the accumulator step of a macro."""
    return expr.call_expr.function == "_+_" and any(
        operand.HasField("list_expr") or operand.ident_expr.name.startswith("@")
        for operand in expr.call_expr.args
    )
