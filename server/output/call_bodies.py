"""Strict readers for the text inside a tool call's delimiters.

Each raises `ValueError` or `RecursionError` if the text is not exactly its format.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from pydantic import JsonValue

from logitgate.server.output.syntax import RawCall
from logitgate.server.policy.calls import STRICT_JSON_DECODER

type BodyReader = Callable[[str], list[RawCall]]

_WHITESPACE = re.compile(r"\s*")
_TAGGED_NAME = re.compile(r"""\s*+["']?([^\s<>"'{}]++)["']?>?\s*+""")
_TAGGED_KEY = re.compile(r"""[^"'<]*+["']([^"']*+)|([^<]*+)""")
_PYTHON_CONSTANTS: dict[str, JsonValue] = {"true": True, "false": False, "null": None}


def skip_whitespace(text: str, start: int) -> int:
    """Return the first offset from `start` that is not whitespace."""
    match = _WHITESPACE.match(text, start)
    return match.end() if match else start


def convert_json_calls(value: JsonValue, argument_key: str = "arguments") -> list[RawCall]:
    """Convert one object with `name` and `argument_key`, or a list of them."""
    calls = []
    for call in value if isinstance(value, list) else [value]:
        if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
            raise ValueError("a call has no name")
        arguments = call.get(argument_key, {})
        if isinstance(arguments, str):
            # Granite 4 writes its arguments as JSON inside a string.
            arguments = STRICT_JSON_DECODER.decode(arguments)
        # A parser would drop the value of any other key.
        if isinstance(arguments, dict) and call.keys() <= {"name", "id", "type", argument_key}:
            calls.append(RawCall(name, arguments, is_self_contained=argument_key not in call))
        else:
            calls.append(RawCall(name, None))
    return calls


@dataclass(frozen=True)
class NamedJsonReader:
    """Reads a name and a JSON object: the groups `name` and `arguments` of `pattern`."""

    pattern: str

    def __call__(self, body: str) -> list[RawCall]:
        match = re.fullmatch(self.pattern, body.strip(), re.DOTALL)
        if not match:
            raise ValueError("expected a name and arguments")
        arguments = STRICT_JSON_DECODER.decode(match["arguments"].strip() or "{}")
        return [RawCall(match["name"], arguments if isinstance(arguments, dict) else None)]


@dataclass(frozen=True)
class TaggedReader:
    """Reads a name, then each argument: `key_start`, key, `value_start`, value, `value_end`."""

    key_start: str
    value_start: str
    value_end: str

    def __call__(self, body: str) -> list[RawCall]:
        *elements, remainder = body.split(self.value_end)
        header = body.partition(self.key_start)[0]
        name = _TAGGED_NAME.fullmatch(header)
        if not name or remainder.removeprefix("" if elements else header).strip():
            raise ValueError("there is text outside the arguments")
        if elements:
            elements[0] = elements[0].removeprefix(header)
        return [RawCall(name[1], _build_object(map(self._read_argument, elements)))]

    def _read_argument(self, element: str) -> tuple[str, JsonValue]:
        before, key_start, remainder = element.partition(self.key_start)
        key_text, value_start, value = remainder.partition(self.value_start)
        key = _TAGGED_KEY.match(key_text)
        if before.strip() or not (key_start and value_start and key):
            raise ValueError("an argument is incomplete")
        return (key[1] or key[2] or "").strip(), value


def read_python_calls(body: str) -> list[RawCall]:
    """Read `[name(key=literal, ...), ...]`."""
    try:
        tree = ast.parse(body.strip(), mode="eval").body
    except (SyntaxError, MemoryError) as error:
        raise ValueError("the calls are not Python") from error
    if not isinstance(tree, ast.List) or not tree.elts:
        raise ValueError("expected a list of calls")
    calls = []
    for node in tree.elts:
        if not isinstance(node, ast.Call) or node.args:
            raise ValueError("expected a call with keyword arguments only")
        pairs = ((keyword.arg, _convert_python_value(keyword.value)) for keyword in node.keywords)
        calls.append(RawCall(ast.unparse(node.func), _build_object(pairs)))
    return calls


def _convert_python_value(node: ast.expr | None) -> JsonValue:
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_convert_python_value, items))
        case ast.Dict(keys=keys, values=values):
            pairs = zip(
                map(_convert_python_value, keys), map(_convert_python_value, values), strict=True
            )
            return _build_object(pairs)
        case ast.Name(id=name) if name in _PYTHON_CONSTANTS:
            return _PYTHON_CONSTANTS[name]
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            value = ast.literal_eval(node)
            if value is None or isinstance(value, str | int | float):
                return value
    raise ValueError("an argument is not a JSON value")


class GemmaReader:
    """Reads `call:name{key:value,...}`, where `quote` delimits a string and nothing is escaped."""

    def __init__(self, quote: str) -> None:
        self._quote = quote

    def __call__(self, body: str) -> list[RawCall]:
        header = re.match(r"\s*+(?:call)?:([^\s{(]++)(?=\{)", body)
        if not header:
            raise ValueError("expected call:name{")
        tokens = [*self._split_tokens(body[header.end() :]), ("end", "")]
        tokens.reverse()
        arguments = self._pop_value(tokens)
        if len(tokens) != 1 or not isinstance(arguments, dict):
            raise ValueError("there is text after the arguments")
        return [RawCall(header[1], arguments)]

    def _split_tokens(self, text: str) -> Iterator[tuple[str, str]]:
        """Yield each token's kind, which is `text` or a punctuation character, and its text."""
        parts = text.split(self._quote)
        for index, part in enumerate(parts):
            if index % 2:
                yield "text", part
                continue
            for punctuation, word in re.findall(r"([{}\[\]:,])|([^{}\[\]:,]+)", part):
                if punctuation or word.strip():
                    yield punctuation or "text", word.strip()

    def _pop_value(self, tokens: list[tuple[str, str]]) -> JsonValue:
        kind, text = tokens.pop()
        if kind == "text":
            return text
        if kind not in ("{", "["):
            raise ValueError("expected a value")
        closer = "}" if kind == "{" else "]"
        keys, values = [], []
        while tokens[-1][0] != closer:
            if kind == "{":
                keys.append(self._pop_value(tokens))
                _pop_expected(tokens, ":")
            values.append(self._pop_value(tokens))
            if tokens[-1][0] != closer:
                _pop_expected(tokens, ",")
        tokens.pop()
        return _build_object(zip(keys, values, strict=True)) if kind == "{" else values


def _pop_expected(tokens: list[tuple[str, str]], kind: str) -> None:
    if tokens.pop()[0] != kind:
        raise ValueError(f"expected {kind}")


def _build_object(pairs: Iterable[tuple[JsonValue, JsonValue]]) -> dict[str, JsonValue]:
    members: dict[str, JsonValue] = {}
    for key, value in pairs:
        if not isinstance(key, str) or key in members:
            raise ValueError("a key is repeated or is not a string")
        members[key] = value
    return members
