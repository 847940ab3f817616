"""Checks a call's arguments against the types in its tool's JSON Schema, and nothing else of it.

Without the check, `args.force != true` would allow the string "true", which a tool may coerce.
"""

from collections.abc import Mapping
from typing import Final
from urllib.parse import unquote

from logitgate.server.policy.budget import VALUE_WORK, InputTooLargeError, WorkBudget

MAX_SCHEMA_DEPTH = 128
OPTIONAL_NULL: Final = object()
"""Replaces null in an optional argument. It is absent unless the rule compares it to null."""

_JSON_TYPES: Mapping[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
_TYPE_NAMES = {name for names in _JSON_TYPES.values() for name in names}


class ArgumentTypeError(Exception):
    """An argument does not have the type that the tool's schema gives."""


def check_argument_types(
    args: Mapping[str, object], schema: Mapping[str, object] | None, budget: WorkBudget
) -> Mapping[str, object]:
    """Return `args` with `OPTIONAL_NULL` for optional nulls, or raise `ArgumentTypeError`."""
    budget.charge_work(len(args) * VALUE_WORK)
    checked = _TypeChecker(schema, budget).check_value(dict(args), schema, "args", depth=0)
    assert isinstance(checked, dict)
    # A null that is left is nullable, which is how a strict schema spells an optional argument.
    return {name: OPTIONAL_NULL if value is None else value for name, value in checked.items()}


class _TypeChecker:
    def __init__(self, root_schema: object, budget: WorkBudget) -> None:
        self._root_schema, self._budget = root_schema, budget

    def check_value(self, value: object, schema: object, path: str, depth: int) -> object:
        self._budget.charge_work(2 * VALUE_WORK)
        if depth > MAX_SCHEMA_DEPTH:
            raise InputTooLargeError(f"a tool's schema may be nested {MAX_SCHEMA_DEPTH} deep")
        if not isinstance(schema, Mapping) or value is OPTIONAL_NULL:
            return value
        self._check_type(value, schema, path)
        if isinstance(value, dict):
            value = self._check_object(value, schema, path, depth + 1)
        elif isinstance(value, list):
            value = self._check_array(value, schema, path, depth + 1)
        if "$ref" in schema:
            target = self._resolve_reference(schema["$ref"], path)
            value = self.check_value(value, target, path, depth + 1)
        for subschema in self._get_list(schema, "allOf"):
            value = self.check_value(value, subschema, path, depth + 1)
        for keyword in ("anyOf", "oneOf"):
            if alternatives := self._get_list(schema, keyword):
                value = self._check_alternatives(value, alternatives, path, depth + 1)
        return value

    def _check_type(self, value: object, schema: Mapping[str, object], path: str) -> None:
        declared = self._get_list(schema, "type") or [schema.get("type")]
        # Gemini's schemas spell the types in upper case.
        expected = {name.lower() for name in declared if isinstance(name, str)}
        if not expected or not expected <= _TYPE_NAMES:
            return
        if schema.get("nullable") is True:
            expected.add("null")
        is_whole_float = isinstance(value, float) and value.is_integer()
        actual = _JSON_TYPES[int if is_whole_float else type(value)]
        if expected.isdisjoint(actual):
            names = " or ".join(sorted(expected))
            raise ArgumentTypeError(f"{path} has type {actual[0]}, but its schema says {names}")

    def _check_object(
        self, value: dict[str, object], schema: Mapping[str, object], path: str, depth: int
    ) -> dict[str, object]:
        properties = schema.get("properties")
        properties = properties if isinstance(properties, Mapping) else {}
        other_schema = None if "patternProperties" in schema else schema.get("additionalProperties")
        required = {name for name in self._get_list(schema, "required") if isinstance(name, str)}
        checked = {}
        for name, item in value.items():
            if item is None and name in properties and name not in required:
                item = OPTIONAL_NULL
            item_schema = properties.get(name, other_schema)
            checked[name] = self.check_value(item, item_schema, f"{path}.{name[:64]}", depth)
        return checked

    def _check_array(
        self, value: list[object], schema: Mapping[str, object], path: str, depth: int
    ) -> list[object]:
        prefix = self._get_list(schema, "prefixItems") or self._get_list(schema, "items")
        checked = []
        for index, item in enumerate(value):
            item_schema = prefix[index] if index < len(prefix) else schema.get("items")
            checked.append(self.check_value(item, item_schema, f"{path}[{index}]", depth))
        return checked

    def _check_alternatives(
        self, value: object, alternatives: list[object], path: str, depth: int
    ) -> object:
        errors = []
        for alternative in alternatives:
            try:
                return self.check_value(value, alternative, path, depth)
            except ArgumentTypeError as error:
                errors.append(error)
        raise errors[0]

    def _resolve_reference(self, reference: object, path: str) -> object:
        """Return the part of the root schema that the JSON pointer `reference` names."""
        unresolved = ArgumentTypeError(f"the schema of {path} has a $ref that is not in the schema")
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            raise unresolved
        self._budget.charge_work(len(reference) * VALUE_WORK // 8)
        target = self._root_schema
        for part in unquote(reference).split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            if isinstance(target, Mapping) and key in target:
                target = target[key]
            elif isinstance(target, list) and key.isdecimal() and int(key[:9]) < len(target):
                target = target[int(key[:9])]
            else:
                raise unresolved
        return target

    def _get_list(self, schema: Mapping[str, object], keyword: str) -> list[object]:
        value = schema.get(keyword)
        if not isinstance(value, list):
            return []
        self._budget.charge_work(len(value) * VALUE_WORK // 8)
        return value
