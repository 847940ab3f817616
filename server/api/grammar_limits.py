"""Reject a schema, regex or grammar that would stall the engine for other callers.

The limits apply to what the engine gets, so they also cover the grammar that a tool parser builds
from the tools' `parameters`.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.api.grammar_cost import (
    MAX_UNROLLED_REPEATS,
    GrammarCost,
    UnsupportedGrammarError,
    estimate_grammar_cost,
)

MAX_LENGTHS = {
    "json": 65_536,
    "regex": 4096,
    "choice": 65_536,
    "grammar": 65_536,
    # It holds every tool's schema, and in some syntaxes twice.
    "structural_tag": 262_144,
}
MAX_REPEATS = 10_000
MAX_PATTERNS = 256
MAX_ACTIVE_STATES = 8
"""Bounds the time for each token, during which the engine serves nobody."""
MAX_COMPILE_COST = 3000
"""In states that accept any character. The engine cannot cancel a compilation."""
_MAX_SEARCH_STEPS = 200_000
_MAX_PATTERN_ACTIVE_STATES = 128
_COUNT_KEYWORDS = (
    "minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties",
)  # fmt: skip
# A class that is never closed takes the rest, so that no text is scanned twice.
_REGEX_PART = re.compile(
    r"\\.|\[(?:\\.|[^\]\\])*+\]?|\{(\d*+),?(\d*+)\}|\(\?(?:[=!]|P?<\w++>|[a-z]++\))|.", re.DOTALL
)
_QUANTIFIERS = {"optional": "?", "star": "*", "plus": "+"}
_LITERAL, _FREE_TEXT = "<", "[^<]*"


def check_grammar(structured_outputs: Any) -> None:
    """Raise `RequestError` if vLLM's `StructuredOutputsParams` exceed a limit."""
    for field, max_length in MAX_LENGTHS.items():
        value = getattr(structured_outputs, field)
        if value is None:
            continue
        text = value if isinstance(value, str) else json.dumps(value)
        if len(text) > max_length:
            kind = "regex" if field == "regex" else "schema"
            raise _build_error(field, f"a {kind} may have {max_length:,} characters")
        # A choice is a list of literals, whose cost its length bounds.
        violation = None if field == "choice" else _find_violation(field, text)
        if violation:
            raise _build_error(field, violation)


def _build_error(field: str, violation: str) -> RequestError:
    sources = {"json": "JSON schema", "structural_tag": "tools or structural_tag"}
    source = sources.get(field, f"structured_outputs.{field}")
    return RequestError("invalid_request", f"{source}: {violation}.")


@lru_cache(64)
def _find_violation(field: str, text: str) -> str | None:
    """Return the limit that `text` exceeds. Text that does not parse is left for vLLM to reject."""
    objects: list[dict[str, Any]] = []
    sources = {(field, text)}
    if field in ("json", "structural_tag"):
        try:
            document = json.loads(text)
        except ValueError:
            return None
        objects = list(_iter_objects(document))
        sources = set(_iter_embedded_sources(objects))
        if field == "structural_tag" and isinstance(document, dict):
            sources.add(("regex", _outline_format(document.get("format"))))

    counts = [_get_count(node, keyword) for node in objects for keyword in _COUNT_KEYWORDS]
    counts += [_get_max_repeat_count(source) for _, source in sources]
    if max(counts, default=0) > MAX_REPEATS:
        return f"a schema or regex may count to {MAX_REPEATS:,}"
    if len(sources) > MAX_PATTERNS:
        return f"a schema may have {MAX_PATTERNS} different patterns"

    compile_cost = _estimate_schema_cost(objects)
    for syntax, source in sources:
        try:
            cost = _estimate_source_cost(syntax, source, _MAX_SEARCH_STEPS // len(sources))
        except UnsupportedGrammarError:
            return "macros and %json are not supported in a grammar. Send a structural_tag"
        if syntax != "pattern" and cost.active_states > MAX_ACTIVE_STATES:
            return (
                f"too ambiguous: one text may match at most {MAX_ACTIVE_STATES} wildcards at a "
                "time. Remove nested or adjacent repeats: write .{0,200} for (.?){200}"
            )
        compile_cost += max(1, *cost) * max(1, cost.active_states / 4)
    if compile_cost > MAX_COMPILE_COST:
        return (
            f"too costly to compile: the limit is {MAX_COMPILE_COST:,} states. Use fewer different "
            "length limits, fewer properties in one object, or simpler patterns"
        )
    return None


def _iter_objects(value: Any) -> Iterator[dict[str, Any]]:
    """Yield every object in `value`, since a `$ref` can make any of them a schema."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def _iter_embedded_sources(objects: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Yield the syntax and the text of each regex and grammar in a schema or structural tag."""
    for node in objects:
        if isinstance(node.get("pattern"), str):
            yield "regex" if node.get("type") == "regex" else "pattern", node["pattern"]
        if isinstance(node.get("patternProperties"), dict):
            yield from (("pattern", pattern) for pattern in node["patternProperties"])
        if node.get("type") == "grammar" and isinstance(node.get("grammar"), str):
            yield "grammar", node["grammar"]


def _outline_format(node: Any) -> str:
    """Return a regex that is as ambiguous as the format `node` of a structural tag."""
    match node:
        case {"type": "regex", "pattern": str(pattern)}:
            return f"({_simplify_pattern(pattern)})"
        case {"type": "sequence", "elements": list(elements)}:
            return "".join(map(_outline_format, elements))
        case {"type": "or", "elements": list(elements)}:
            return _outline_alternatives(elements)
        case {"type": "repeat", "min": int(min_count), "max": int(max_count), "content": content}:
            return (
                f"({_outline_format(content)}){{{min_count},{max_count if max_count >= 0 else ''}}}"
            )
        case {"type": "optional" | "star" | "plus" as kind, "content": content}:
            return f"({_outline_format(content)}){_QUANTIFIERS[kind]}"
        case {"begin": begin, "content": content}:
            # Each tag has its own `begin`, so its content is never active beside another tag's.
            return f"{_LITERAL if begin else ''}{_outline_format(content)}>"
        case {"type": "tags_with_separator", "tags": list(tags)}:
            return f"{_outline_alternatives(tags)}*"
        case {"tags": list(tags)}:
            return f"{_FREE_TEXT}({_outline_alternatives(tags)}{_FREE_TEXT})*"
        case {"rules": list(rules)}:
            formats = [rule[-1] for rule in rules if isinstance(rule, list) and rule]
            return f"{_FREE_TEXT}({_LITERAL}{_outline_alternatives(formats)}{_FREE_TEXT})*"
        case {"type": "any_text" | "grammar"}:
            return "[^<>]*"
        case {"type": "const_string", "value": ""}:
            return ""
        case _:
            return _LITERAL


def _outline_alternatives(nodes: list[Any]) -> str:
    return f"({'|'.join(dict.fromkeys(map(_outline_format, nodes)))})"


def _get_count(node: dict[str, Any], keyword: str) -> int:
    count = node.get(keyword)
    return int(max(0, min(count, MAX_REPEATS + 1))) if isinstance(count, int | float) else 0


def _estimate_schema_cost(objects: list[dict[str, Any]]) -> float:
    """Return the cost of the keywords that xgrammar expands, other than patterns."""
    lengths = {(_get_count(node, "minLength"), _get_count(node, "maxLength")) for node in objects}
    cost: float = sum(min(max(bounds), MAX_UNROLLED_REPEATS) for bounds in lengths)
    for node in objects:
        if isinstance(node.get("properties"), dict):
            # Any later property may follow each one, and the rules are copied for each count.
            property_count = len(node["properties"])
            max_count = max(_get_count(node, "minProperties"), _get_count(node, "maxProperties"))
            cost += property_count**2 / 2000 * (1 + min(max_count, property_count))
    return cost


def _estimate_source_cost(syntax: str, source: str, max_steps: int) -> GrammarCost:
    # The HTTP layer imports this module before the environment that vLLM reads has been set.
    import xgrammar
    from vllm.v1.structured_output.utils import grammar_is_likely_lark

    try:
        if syntax != "grammar":
            grammar = xgrammar.Grammar.from_regex(_simplify_pattern(source))
        elif "%json" in source:
            raise UnsupportedGrammarError
        elif grammar_is_likely_lark(source):
            grammar = xgrammar.Grammar.from_lark(source)
        else:
            grammar = xgrammar.Grammar.from_ebnf(source)
    except RuntimeError:
        if syntax != "pattern":
            return GrammarCost(0, 0)
        # A schema's pattern has a more lenient parser, so assume that all its classes overlap.
        class_count = sum(part[0][0] in ".[\\" for part in _REGEX_PART.finditer(source))
        states = class_count * _get_max_repeat_count(source)
        return GrammarCost(states, states)
    is_pattern = syntax == "pattern"
    return estimate_grammar_cost(
        grammar.serialize_json(),
        max_active_states=_MAX_PATTERN_ACTIVE_STATES if is_pattern else MAX_ACTIVE_STATES,
        max_steps=max_steps,
        count_origins=not is_pattern,
    )


def _simplify_pattern(pattern: str) -> str:
    """Remove what `Grammar.from_regex` rejects and a schema may have: lookaheads, names, flags."""
    parts, lookahead_depth = [], 0
    for match in _REGEX_PART.finditer(pattern):
        part = match[0]
        is_flag = part.startswith("(?") and part.endswith(")")
        if lookahead_depth or part in ("(?=", "(?!"):
            lookahead_depth += (part.startswith("(") and not is_flag) - (part == ")")
        elif part.startswith("["):
            parts.append(re.sub(r"(\\[dsw])-", r"\1\\-", part))
        elif part not in ("^", "$") and not is_flag:
            parts.append("(" if part.startswith("(") else part)
    return "".join(parts)


def _get_max_repeat_count(regex: str) -> int:
    """Return the greatest product of nested counts, which is 10,000 for `(a{100}){100}`."""
    group_maxima, last_count = [1], 1
    for part in _REGEX_PART.finditer(regex):
        if count := (part[2] or part[1]):
            last_count = min(last_count * int(count[:12]), MAX_REPEATS + 1)
        elif part[0].startswith("(") and not part[0].endswith(")"):
            last_count = 1
            group_maxima.append(1)
        elif part[0] == ")" and len(group_maxima) > 1:
            last_count = group_maxima.pop()
        else:
            last_count = 1
        group_maxima[-1] = max(group_maxima[-1], last_count)
    return max(group_maxima)
