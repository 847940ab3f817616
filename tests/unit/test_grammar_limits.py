"""Real schemas and grammars pass the limits, and those that would stall the engine do not."""

import datetime
import decimal
import ipaddress
import json
import uuid
from typing import Annotated

import anthropic.types
import openai.types.chat
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.structural_tag_registry import (
    SUPPORTED_STRUCTURAL_TAG_MODELS,
    get_model_structural_tag,
)

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.api import grammar_limits


class Customer(pydantic.BaseModel):
    id: uuid.UUID
    created: datetime.datetime
    balance: decimal.Decimal = pydantic.Field(max_digits=10, decimal_places=2)
    address: ipaddress.IPv6Address
    site: pydantic.HttpUrl
    name: str = pydantic.Field(min_length=1, max_length=100)
    notes: str = pydantic.Field(max_length=5000)
    tags: list[Annotated[str, pydantic.Field(max_length=30)]] = pydantic.Field(max_length=50)
    referrer: "Customer | None"


REAL_REGEXES = {
    "e-mail": r"[a-zA-Z0-9._%+-]+@[a-zA-Z0-9.-]+\.[a-zA-Z]{2,63}",
    "lenient e-mail": r".+@.+\..+",
    "host name": r"([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)+[a-z]{2,63}",
    "UUID": r"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}",
    "IPv4": r"((25[0-5]|2[0-4]\d|[01]?\d\d?)\.){3}(25[0-5]|2[0-4]\d|[01]?\d\d?)",
    "version": r"^(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)(?:-((?:0|[1-9]\d*|\d*[a-zA-Z-]"
    r"[0-9a-zA-Z-]*)(?:\.(?:0|[1-9]\d*|\d*[a-zA-Z-][0-9a-zA-Z-]*))*))?$",
    "base64": r"^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "URL": r"https?://[\w.-]+(:\d+)?(/[\w./%-]*)?(\?[\w=&%-]*)?",
    "long text": r".{1,10000}",
    "sentence": r"(\w+ ){5,50}\w+\.",
    "list": r"(- [^\n]{1,200}\n){3,10}",
    "tagged answer": r"<think>[\s\S]*</think>[\s\S]*<answer>.*</answer>",
    "Chinese": r"[\u4e00-\u9fa5]{2,20}。",
    "labels": "|".join(f"label {index}" for index in range(300)),
}
REAL_PATTERNS = {
    "lookaheads": r"^(?=.*[A-Z])(?=.*\d).{8,64}$",
    "named group": r"(?i)^(?P<year>\d{4})-\d{2}$",
    "dash in a class": r"^[\w-.]{1,255}@([\w-]+\.)+[\w-]{2,4}$",
    "nested repeats": r"^(https?:\/\/)?([\da-z\.-]+)\.([a-z\.]{2,6})([\/\w \.-]*)*\/?$",
}
JSON_EBNF = r"""
root ::= object
value ::= object | array | string | number | ("true" | "false" | "null") ws
object ::= "{" ws (string ":" ws value ("," ws string ":" ws value)*)? "}" ws
array ::= "[" ws (value ("," ws value)*)? "]" ws
string ::= "\"" ([^"\\] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4}))* "\"" ws
number ::= "-"? [0-9]+ ("." [0-9]+)? ws
ws ::= [ \t\n]*
"""
C_EBNF = r"""
root ::= (type name "(" (type name)? ")" "{" statement* "}")*
type ::= ("int" | "float" | "char") ws
name ::= [a-zA-Z_] [a-zA-Z_0-9]*
statement ::= type name ws "=" ws sum ";" | name ws "=" ws sum ";" | name ws "(" list? ")" ";"
    | "return" ws sum ";" | "while" "(" test ")" "{" statement* "}" | "//" [^\n]* "\n"
    | "if" "(" test ")" "{" statement* "}" ("else" "{" statement* "}")?
test ::= sum ("<=" | "<" | "==" | "!=") sum
sum ::= product (("+" | "-") product)*
product ::= factor (("*" | "/") factor)*
factor ::= name | [0-9]+ | "-" factor | name "(" list? ")" | "(" sum ")"
list ::= sum ("," ws sum)*
ws ::= [ \t\n]+
"""
SQL_LARK = r"""
start: "SELECT " sum (", " sum)* " FROM " NAME (" WHERE " disjunction)?
disjunction: conjunction | disjunction " OR " conjunction
conjunction: comparison | conjunction " AND " comparison
comparison: sum ("=" | "<" | ">") sum
sum: product | sum "+" product
product: atom | product "*" atom
atom: NAME | NAME "." NAME | NAME "(" sum ")" | /[0-9]+/ | /'[^']*'/ | "(" sum ")"
NAME: /[a-z_]+/
"""


def build_object(property_count, **keywords):
    properties = {f"field_{index}": {"type": "string"} for index in range(property_count)}
    return {"type": "object", "properties": properties} | keywords


def build_pattern_schema(pattern):
    return {"json": {"type": "string", "pattern": pattern}}


def build_tag(tag_format):
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": tag_format})}


def build_tools_tag(family, schemas):
    tools = [
        ChatCompletionToolsParam(
            function={"name": f"t{index}", "parameters": schema, "strict": True}
        )
        for index, schema in enumerate(schemas)
    ]
    tag = get_model_structural_tag(family, tools, "required", True)
    return {"structural_tag": tag.model_dump_json()}


def check_constraint(constraint):
    grammar_limits.check_grammar(StructuredOutputsParams(**constraint))


ACCEPTED = {
    "pydantic model": {"json": Customer.model_json_schema()},
    "OpenAI's reply": {"json": openai.types.chat.ChatCompletion.model_json_schema()},
    "Anthropic's reply": {"json": anthropic.types.Message.model_json_schema()},
    "1,000 labels": {"json": {"enum": [f"label {index}" for index in range(1000)]}},
    "500 properties": {"json": build_object(500)},
    "20 length limits": {"json": {"anyOf": [{"maxLength": 200 + step} for step in range(20)]}},
    "a glob as an example": {"json": build_object(1, examples=[{"pattern": "**/*.py"}])},
    "128 tools": build_tools_tag("hermes", [build_object(5)] * 128),
    "choices": {"choice": [f"label {index}" for index in range(2000)]},
    "JSON in EBNF": {"grammar": JSON_EBNF},
    "C in EBNF": {"grammar": C_EBNF},
    "SQL in Lark": {"grammar": SQL_LARK},
    "3,000 names": {"grammar": "root ::= " + " | ".join(f'"name {i}"' for i in range(3000))},
    **{f"regex, {name}": {"regex": regex} for name, regex in REAL_REGEXES.items()},
    **{
        f"pattern, {name}": build_pattern_schema(pattern)
        for name, pattern in (REAL_REGEXES | REAL_PATTERNS).items()
    },
}
AMBIGUOUS, COSTLY = "at most 8 wildcards", "the limit is 3,000 states"
OPTIONAL_CHARACTER = {"type": "optional", "content": {"type": "regex", "pattern": "."}}
REJECTED = {
    "repeated optional": ({"regex": "(.?){200}"}, AMBIGUOUS),
    "2,000 stars": ({"regex": ".*" * 2000}, AMBIGUOUS),
    "200 optionals": ({"regex": "[a-z ]?" * 200}, AMBIGUOUS),
    "after a prefix": ({"regex": "x{9000}(.?){200}"}, AMBIGUOUS),
    "beside a large search": ({"regex": "[ab]*a[ab]{30}|x(.?){200}"}, AMBIGUOUS),
    "overlapping alternatives": ({"regex": "(.|..){200}"}, AMBIGUOUS),
    "nested plus": ({"regex": "(.+)+x"}, AMBIGUOUS),
    "two nested pluses": ({"regex": "(.+.+)+x"}, AMBIGUOUS),
    "nested counts": ({"regex": "(.{0,100}){0,100}"}, AMBIGUOUS),
    "sliding window": ({"regex": ".*a.{100}"}, AMBIGUOUS),
    "another script": ({"regex": r"([\u4e00-\u9fa5]?){200}"}, AMBIGUOUS),
    "2,000 optional literals": ({"regex": "a?" * 2000}, AMBIGUOUS),
    "4,000 wildcards": ({"regex": "." * 4000}, COSTLY),
    "EBNF": ({"grammar": "root ::= item{200}\nitem ::= [^a]?"}, AMBIGUOUS),
    "recursive EBNF": ({"grammar": "root ::= root root | [^a]"}, AMBIGUOUS),
    "Lark": ({"grammar": "start: item~200\nitem: /./?"}, AMBIGUOUS),
    "macro": ({"grammar": 'root ::= Regex("(.?){200}")'}, "not supported"),
    "schema in Lark": ({"grammar": "start: %json {}"}, "not supported"),
    "pattern": (build_pattern_schema("(.?){200}"), COSTLY),
    "pattern of stars": (build_pattern_schema(".*" * 2000), COSTLY),
    "pattern with lookaheads": (build_pattern_schema("((?=a).?){200}"), COSTLY),
    "possessive pattern": (build_pattern_schema("a++(.?){200}"), COSTLY),
    "property names": ({"json": {"patternProperties": {"(.?){200}": {}}}}, COSTLY),
    "schema as a string": ({"json": json.dumps({"pattern": "(.?){200}"})}, COSTLY),
    "500 length limits": ({"json": {"anyOf": [{"maxLength": n} for n in range(500)]}}, COSTLY),
    "counted properties": ({"json": build_object(300, maxProperties=150)}, COSTLY),
    "300 patterns": ({"json": {"anyOf": [{"pattern": f"{n}"} for n in range(300)]}}, "256"),
    "a long regex": ({"regex": "a" * 4097}, "4,096 characters"),
    "2,000 tools": (build_tools_tag("hermes", [{}] * 2000), "262,144 characters"),
    "a count as a float": ({"json": {"type": "array", "minItems": 1e9}}, "count to 10,000"),
    "a tool's pattern": (build_tools_tag("hermes", [{"pattern": "(.?){200}"}]), COSTLY),
    "regex in a tag": (build_tag({"type": "regex", "pattern": "(.?){200}"}), AMBIGUOUS),
    "repeat in a tag": (
        build_tag({"type": "repeat", "min": 200, "max": 200, "content": OPTIONAL_CHARACTER}),
        AMBIGUOUS,
    ),
    "sequence in a tag": (
        build_tag({"type": "sequence", "elements": [OPTIONAL_CHARACTER] * 200}),
        AMBIGUOUS,
    ),
}


@pytest.mark.parametrize("constraint", ACCEPTED.values(), ids=ACCEPTED)
def test_a_real_schema_or_grammar_is_accepted(constraint):
    check_constraint(constraint)


@pytest.mark.parametrize("family", sorted(SUPPORTED_STRUCTURAL_TAG_MODELS))
def test_each_parser_familys_grammar_for_20_tools_is_accepted(family):
    schemas = [Customer.model_json_schema(), *(build_object(1 + n % 4) for n in range(19))]
    check_constraint(build_tools_tag(family, schemas))


@pytest.mark.parametrize(("constraint", "limit"), REJECTED.values(), ids=REJECTED)
def test_a_costly_grammar_is_rejected_with_its_limit(constraint, limit):
    with pytest.raises(RequestError, match=limit):
        check_constraint(constraint)


@given(st.lists(st.sampled_from([*"a.()|*+?[]^$\\", "{3}", "{0,9}", "(?=", r"\w", "é"])))
def test_any_regex_is_accepted_or_gets_a_request_error(parts):
    regex = "".join(parts)
    for constraint in ({"regex": regex}, build_pattern_schema(regex)):
        try:
            check_constraint(constraint)
        except RequestError as error:
            assert error.code == "invalid_request"  # noqa: PT017


def test_counts_are_found_in_linear_time():
    """Quadratic time would be hours for each of these, which pytest's timeout ends."""
    for regex in ("[" * 10**6, "[\\" * 10**6, "{" + "1" * 10**6, "(?<" + "a" * 10**6):
        assert grammar_limits._get_max_repeat_count(regex) == 1
