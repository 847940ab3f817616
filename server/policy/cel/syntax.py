"""The syntax tree of a CEL expression, which the library exposes only as serialized protobuf."""

from collections.abc import Iterator
from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool

type Expr = Any
"""A `cel.expr.Expr` message. Its class is generated at import, so it has no static type."""

# The fields of cel/expr/syntax.proto that we use, as name: (number, type). `*` marks a repeated
# field. Protobuf preserves the others.
_MESSAGES = {
    "ParsedExpr": {"expr": (2, "Expr")},
    "Expr": {
        "id": (2, "int64"),
        "const_expr": (3, "Constant"),
        "ident_expr": (4, "Ident"),
        "select_expr": (5, "Select"),
        "call_expr": (6, "Call"),
        "list_expr": (7, "CreateList"),
        "struct_expr": (8, "CreateStruct"),
        "comprehension_expr": (9, "Comprehension"),
    },
    "Constant": {"null_value": (1, "int64"), "string_value": (6, "string")},
    "Ident": {"name": (1, "string")},
    "Select": {"operand": (1, "Expr"), "field": (2, "string"), "test_only": (3, "bool")},
    "Call": {"target": (1, "Expr"), "function": (2, "string"), "args": (3, "*Expr")},
    "CreateList": {"elements": (1, "*Expr")},
    "CreateStruct": {"message_name": (1, "string"), "entries": (2, "*Entry")},
    "Entry": {"map_key": (3, "Expr"), "value": (4, "Expr")},
    "Comprehension": {
        "iter_var": (1, "string"),
        "iter_range": (2, "Expr"),
        "accu_var": (3, "string"),
        "accu_init": (4, "Expr"),
        "loop_condition": (5, "Expr"),
        "loop_step": (6, "Expr"),
        "result": (7, "Expr"),
    },
}


def _build_message_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="syntax.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared_type) in fields.items():
            label = "LABEL_REPEATED" if declared_type.startswith("*") else "LABEL_OPTIONAL"
            type_name = declared_type.removeprefix("*")
            if type_name in _MESSAGES:
                message.field.add(name=name, number=number, label=label, type_name=type_name)
            else:
                scalar_type = f"TYPE_{type_name.upper()}"
                message.field.add(name=name, number=number, label=label, type=scalar_type)
    pool = DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ParsedExpr"))


_PARSED_EXPR_CLASS = _build_message_class()


class SyntaxTree:
    """A parsed expression whose `root` can be read and rewritten."""

    def __init__(self, serialized: bytes) -> None:
        self._envelope = any_pb2.Any.FromString(serialized)
        self._parsed = _PARSED_EXPR_CLASS.FromString(self._envelope.value)
        self.root: Expr = self._parsed.expr

    def serialize(self) -> bytes:
        self._envelope.value = self._parsed.SerializeToString()
        return self._envelope.SerializeToString()


def get_operands(expr: Expr) -> list[Expr]:
    """Return the receiver of the call `expr`, if it has one, and then its arguments."""
    call = expr.call_expr
    return [call.target, *call.args] if call.HasField("target") else list(call.args)


def get_children(expr: Expr) -> list[Expr]:
    if expr.HasField("select_expr"):
        return [expr.select_expr.operand]
    if expr.HasField("comprehension_expr"):
        loop = expr.comprehension_expr
        return [loop.iter_range, loop.accu_init, loop.loop_condition, loop.loop_step, loop.result]
    entries = [part for entry in expr.struct_expr.entries for part in (entry.map_key, entry.value)]
    return [*get_operands(expr), *expr.list_expr.elements, *entries]


def walk_tree(expr: Expr) -> Iterator[Expr]:
    """Yield every node under `expr`, children before their parent."""
    for child in get_children(expr):
        yield from walk_tree(child)
    yield expr


def get_string_literal(expr: Expr) -> str | None:
    return expr.const_expr.string_value if expr.const_expr.HasField("string_value") else None
