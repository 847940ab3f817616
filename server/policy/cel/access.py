"""Static analysis of an expression: which parts of its variables it reads, and in which loops."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from logitgate.server.policy.cel.syntax import (
    Expr,
    get_children,
    get_operands,
    get_string_literal,
    walk_tree,
)


@dataclass(eq=False)
class AccessNode:
    """How an expression reads one path of its input, such as `args.to` or each item of `called`."""

    fields: dict[str, "AccessNode"] = field(default_factory=dict)
    items: "AccessNode | None" = None
    reads_all: bool = False
    reads_keys: bool = False
    """The value is counted, iterated or searched, so a map needs all its keys."""
    is_searched: bool = False
    is_indexed: bool = False
    is_compared_to_null: bool = False

    def add_field(self, name: str) -> "AccessNode":
        return self.fields.setdefault(name, AccessNode())

    def add_items(self) -> "AccessNode":
        self.items = self.items or AccessNode()
        return self.items


type LoopRange = int | AccessNode | None
"""The length of a list literal, a path of the input, or None for a computed value."""
type LoopNest = tuple[LoopRange, ...]
type _Scope = Mapping[str, tuple[AccessNode | None, int]]
"""For each variable, its path (None if it is computed) and the loop depth that binds it."""


class AccessAnalysis:
    """The paths that an expression reads, and the terms of its worst-case cost."""

    def __init__(self, root: Expr, variable_names: Collection[str]) -> None:
        variables = {name: AccessNode() for name in variable_names}
        self._globals = variables
        self.loops: list[tuple[LoopNest, int]] = []
        """Each loop with those around it, and the node count of its body."""
        self.repeated_reads: list[tuple[AccessNode | None, LoopNest]] = []
        """Each path that is read again at every iteration of some loops."""
        self._used_nodes: set[AccessNode | None] = set()
        self._read_value(root, {name: (node, 0) for name, node in variables.items()}, ())
        self.variables = {
            name: node for name, node in variables.items() if node in self._used_nodes
        }

    def _read_value(self, expr: Expr, scope: _Scope, nest: LoopNest) -> AccessNode | None:
        node = self._resolve_path(expr, scope, nest)
        if node:
            node.reads_all = True
        self._record_repetition(expr, node, scope, nest)
        return node

    def _record_repetition(
        self, expr: Expr, node: AccessNode | None, scope: _Scope, nest: LoopNest
    ) -> None:
        while expr.HasField("select_expr"):
            expr = expr.select_expr.operand
        if expr.ident_expr.name in scope:
            # A loop's own variable visits each item once, so only the loops inside it repeat.
            repeating = nest[scope[expr.ident_expr.name][1] :]
        else:
            repeating = nest if node else ()
        if repeating:
            self.repeated_reads.append((node, repeating))

    def _resolve_path(self, expr: Expr, scope: _Scope, nest: LoopNest) -> AccessNode | None:
        """Record the reads inside `expr`. Return its path, or None if its value is computed."""
        if expr.HasField("ident_expr"):
            name = expr.ident_expr.name
            # A leading dot names a global variable, even where a loop's variable hides it.
            node = self._globals.get(name[1:]) if name[0] == "." else scope.get(name, (None, 0))[0]
            self._used_nodes.add(node)
            return node
        if expr.HasField("select_expr"):
            parent = self._resolve_path(expr.select_expr.operand, scope, nest)
            node = parent.add_field(expr.select_expr.field) if parent else None
            return None if expr.select_expr.test_only else node
        if expr.HasField("comprehension_expr"):
            return self._resolve_loop(expr.comprehension_expr, scope, nest)
        if expr.HasField("call_expr"):
            return self._resolve_call(expr.call_expr.function, get_operands(expr), scope, nest)
        for child in get_children(expr):
            self._read_value(child, scope, nest)
        return None

    def _resolve_call(
        self, function: str, operands: list[Expr], scope: _Scope, nest: LoopNest
    ) -> AccessNode | None:
        if function == "_[_]":
            self._read_value(operands[1], scope, nest)
            container = self._resolve_path(operands[0], scope, nest)
            key = get_string_literal(operands[1])
            if container is None:
                self._record_repetition(operands[0], None, scope, nest)
                return None
            if key is not None:
                return container.add_field(key)
            container.is_indexed = True
            return container.add_items()
        if function in ("size", "@in"):
            for operand in operands[:-1]:
                self._read_value(operand, scope, nest)
            container = self._resolve_path(operands[-1], scope, nest)
            if container:
                container.reads_keys = True
                container.is_searched |= function == "@in"
            self._record_repetition(operands[-1], container, scope, nest)
            return None
        nodes = [self._read_value(operand, scope, nest) for operand in operands]
        has_null = any(operand.const_expr.HasField("null_value") for operand in operands)
        for node in filter(None, nodes):
            node.is_compared_to_null |= has_null
        return None

    def _resolve_loop(self, loop: Expr, scope: _Scope, nest: LoopNest) -> AccessNode | None:
        source = self._resolve_path(loop.iter_range, scope, nest)
        if source:
            source.reads_keys = True
        else:
            self._record_repetition(loop.iter_range, None, scope, nest)
        is_literal = loop.iter_range.HasField("list_expr")
        nest = (*nest, len(loop.iter_range.list_expr.elements) if is_literal else source)
        self.loops.append((nest, sum(1 for _ in walk_tree(loop.loop_step))))
        scope = {**scope, loop.iter_var: (source.add_items() if source else None, len(nest))}
        if _is_filter(loop):
            # The result is a part of `source`, so whatever reads the result decides what is read.
            self._read_value(loop.loop_step.call_expr.args[0], scope, nest)
            return source
        self._read_value(loop.loop_step, scope, nest)
        return None


def _is_filter(loop: Expr) -> bool:
    """Return whether the step of `loop` is `condition ? result + [item] : result`."""
    step = loop.loop_step.call_expr
    if step.function != "_?_:_" or not loop.accu_init.HasField("list_expr"):
        return False
    (appended,) = step.args[1].call_expr.args[1].list_expr.elements
    return bool(appended.ident_expr.name == loop.iter_var)
