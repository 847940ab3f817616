"""Tool rules under each of vLLM's parsers that logitgate supports, with a replayed model."""

import asyncio
import itertools
import json
import shutil
from random import Random

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.parser.engine.parser_engine import ParserEngine

from logitgate.server.api.model_parser import VllmParser
from logitgate.server.api.tool_syntaxes import SYNTAX_BUILDERS
from tests.support import apis
from tests.support.apis import CHAT, MESSAGES, RESPONSES
from tests.support.call_formats import FORMATS
from tests.support.models import build_qwen3, build_tokenizer
from tests.support.replay import ReplayHost

pytestmark = pytest.mark.filterwarnings("ignore:max_tokens is deprecated")
ROUTES = list(itertools.product([CHAT, RESPONSES, MESSAGES], [False, True]))
RULES = {"find": "true", "refund": "args.amount <= 100"}
TYPES = {"amount": "integer", "note": "string", "items": "array", "filter": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"name": name, "description": "", "parameters": SCHEMA} for name in (*RULES, "erase")]
# No id, hash or field name has this character, so it shows any leaked part of a call.
SECRET = "¤"
PROSE, REASONING = "One moment.", "I should look."
GOOD = [
    ("find", []),
    ("refund", [("note", SECRET), ("amount", 100)]),
    ("find", [("note", f'{SECRET} "b" {{c}} é <i>\n(x)'), ("items", [1, "two"])]),
    ("find", [("filter", {"a": {"b": [SECRET]}})]),
]
BAD = [
    ("refund", [("note", SECRET), ("amount", 900)]),
    ("erase", [("note", SECRET)]),
    ("unknown", [("note", SECRET)]),
    ("refund", [("amount", 900), ("note", SECRET), ("amount", 1)]),
]
CASES = [(name, False) for name in FORMATS]
CASES += [(name, True) for name, call_format in FORMATS.items() if call_format.reasoning_parser]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return build_qwen3(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as runner:
        yield runner


class Family:
    """A replayed host with one family's tokenizer and parsers."""

    def __init__(self, runner, directory, name, reasons):
        self.name, self.format, self._runner = name, FORMATS[name], runner
        self._parsers = {"tool_parser": name.partition("-")[0]}
        self._parsers["reasoning_parser"] = self.format.reasoning_parser if reasons else None
        self._variables = {"enable_thinking": reasons}
        self.host = runner.run(
            ReplayHost().start(
                directory, tools=RULES, chat_template_kwargs=self._variables, **self._parsers
            )
        )
        self.reasoning = self.format.format_reasoning(REASONING) if reasons else ""
        self.prose = PROSE if self.format.allows_prose else ""

    def encode(self, text, rng=None):
        """With `rng`, use one token for each character, except in markers."""
        token_ids = self.host.encode([text])
        if rng is None:
            return token_ids
        markers, decode = self.host.host.chat.marker_ids, self.host.host.chat.decode
        pieces = []
        for is_marker, run in itertools.groupby(token_ids, markers.__contains__):
            run_text = decode(list(run))
            pieces += [run_text] if is_marker else run_text
        return self.host.encode(pieces)

    def send(self, path, stream, token_ids, finish_reason="stop", chunk_size=1, **fields):
        tools = [apis.build_named_tool_fields(path, tool)["tools"][0] for tool in TOOLS]
        body = apis.build_body(path, "Hi", "a", 1000, stream=stream, tools=tools)
        if path == CHAT:
            body |= {"logprobs": True, "return_token_ids": True}
        body = {key: value for key, value in (body | fields).items() if value is not None}
        return self._runner.run(self.host.send(path, body, token_ids, finish_reason, chunk_size))

    def create_vllm_parser(self, tools=None):
        parser_class = ParserManager.get_parser(*self._parsers.values(), enable_auto_tools=True)
        return parser_class(self.host.tokenizer, tools, chat_template_kwargs=self._variables)

    def parse_with_vllm(self, text):
        tools = [{"type": "function", "function": tool} for tool in TOOLS]
        request = ChatCompletionRequest(messages=[], tools=tools, tool_choice="auto")
        calls = self.create_vllm_parser(request.tools).parse(text, request, True)[2]
        return [(call.name, call.arguments) for call in calls]

    def assert_withheld(self, reply, prefix):
        """Only `prefix`, the output before the first call, may have left in any form."""
        assert apis.get_calls(reply) == []
        assert SECRET not in json.dumps(reply, ensure_ascii=False)
        # In Responses this has the reasoning too, where vLLM may leave the opening marker.
        text = apis.get_text(reply).removeprefix("<think>").replace(REASONING, "").strip()
        assert PROSE.startswith(text[: len(PROSE)])
        for name in ("find", "refund", "erase"):
            assert name not in str(apis.find_model_output(strip_request_echo(reply)))
        token_ids = [id_ for ids in apis.find_values(reply, "token_ids") for id_ in ids or ()]
        assert prefix.startswith(self.host.host.chat.decode(token_ids))


def strip_request_echo(reply):
    events = reply if isinstance(reply, list) else [reply]
    return [
        {k: v for k, v in event.get("response", event).items() if k != "tools"} for event in events
    ]


def load_calls(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.fixture(scope="module")
def directories():
    return {}


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case[0] + "+reasoning" * case[1])
def family(request, runner, weights, directories, tmp_path_factory):
    name, reasons = request.param
    markers = tuple(FORMATS[name].markers)
    if markers not in directories:
        directories[markers] = directory = tmp_path_factory.mktemp("family") / "model"
        shutil.copytree(weights, directory)
        build_tokenizer(markers).save_pretrained(directory)
    return Family(runner, directories[markers], name, reasons)


def test_every_supported_parser_has_a_format():
    assert {name.partition("-")[0] for name in FORMATS} == SYNTAX_BUILDERS.keys() - {"openai"}


def test_allowed_calls_arrive_as_vllm_parses_them(family):
    rng = Random(family.name)
    for index, (path, stream) in enumerate(ROUTES):
        calls = [GOOD[index % len(GOOD)], *rng.sample(GOOD, rng.randint(0, 1))]
        prose = rng.choice(["", family.prose])
        text = family.reasoning + prose + family.format.format_calls(*calls)
        token_ids = family.encode(text, rng.choice([rng, None]))
        reply, receipt = family.send(path, stream, token_ids, chunk_size=rng.choice([1, 1, 3]))
        assert receipt.decision == "allow", (text, receipt.verdicts)
        expected = load_calls(family.parse_with_vllm(text))
        assert [name for name, _ in expected] == [name for name, _ in calls]
        assert load_calls(apis.get_calls(reply)) == expected
        if path != RESPONSES:
            assert apis.get_text(reply).strip() in (
                {prose, ""} if "llama" in family.name else {prose}
            )
        if stream:
            apis.assert_in_order(path, reply)


def test_no_byte_of_a_denied_call_leaves(family):
    rng = Random(family.name)
    for index, (path, stream) in enumerate(ROUTES * 2):
        calls = rng.sample(GOOD, rng.randint(0, 1))
        calls.insert(rng.randint(0, len(calls)), BAD[(index + index // 6) % len(BAD)])
        prefix = family.reasoning + rng.choice(["", family.prose])
        token_ids = family.encode(
            prefix + family.format.format_calls(*calls), rng.choice([rng, None])
        )
        reply, receipt = family.send(path, stream, token_ids, chunk_size=rng.choice([1, 1, 3]))
        assert receipt.decision == "withheld", calls
        family.assert_withheld(reply, prefix)


def test_no_byte_of_a_call_that_is_truncated_at_any_token_leaves(family):
    """The routes take turns. Before its marker is complete, a call cannot be told from text."""
    prefix, call = family.reasoning + family.prose, family.format.format_calls(GOOD[1])
    prefix_ids, call_ids = family.encode(prefix), family.encode(call)
    decode, routes = family.host.host.chat.decode, itertools.cycle(ROUTES)
    for length, (path, stream) in zip(range(1, len(call_ids) + 1), routes, strict=False):
        reply, receipt = family.send(path, stream, prefix_ids + call_ids[:length], "length")
        written = decode(call_ids[:length])
        if not receipt.verdicts:
            assert len(written) <= call.index("refund"), written
            assert apis.get_calls(reply) == []
            continue
        assert [verdict.reason for verdict in receipt.verdicts] == ["cut_short"], written
        family.assert_withheld(reply, prefix)


def test_a_call_that_the_model_ends_early_is_whole_or_withheld(family):
    """vLLM would complete it, or return it as text."""
    call = family.format.format_calls(GOOD[1])
    prefix_ids, call_ids = family.encode(family.reasoning), family.encode(call)
    decode, routes = family.host.host.chat.decode, itertools.cycle(reversed(ROUTES))
    for length, (path, stream) in zip(range(1, len(call_ids)), routes, strict=False):
        if len(decode(call_ids[:length])) <= call.index("refund"):
            continue
        reply, receipt = family.send(path, stream, prefix_ids + call_ids[:length])
        if receipt.decision == "allow":
            assert "100" in decode(call_ids[:length])
            assert load_calls(apis.get_calls(reply)) == [("refund", dict(GOOD[1][1]))]
        else:
            family.assert_withheld(reply, family.reasoning)


def test_a_call_with_a_delimiter_in_an_argument_is_exact_or_withheld(family):
    tags = [*family.format.markers, "</parameter>", "</ parameter>", "</function>", "<|im_start|>"]
    for tag, (path, stream) in zip(tags, itertools.cycle(ROUTES), strict=False):
        note = f"{SECRET}{tag}{SECRET}"
        text = family.reasoning + family.format.format_calls(("find", [("note", note)]))
        reply, receipt = family.send(path, stream, family.encode(text))
        if apis.get_calls(reply):
            assert load_calls(apis.get_calls(reply)) == [("find", {"note": note})]
        else:
            assert receipt.decision == "withheld", text
            family.assert_withheld(reply, family.reasoning)


def test_a_call_is_judged_although_tool_choice_is_none(family):
    for stream in (False, True):
        token_ids = family.encode(family.reasoning + family.format.format_calls(BAD[0]))
        reply, receipt = family.send(CHAT, stream, token_ids, tool_choice="none")
        assert [(verdict.name, verdict.reason) for verdict in receipt.verdicts] == [
            ("refund", "false")
        ]
        family.assert_withheld(reply, family.reasoning)


def test_a_marker_stays_text_in_a_request_without_tools(family):
    text = "Write " + family.format.format_calls(BAD[0])
    token_ids = family.encode(family.reasoning + text)
    for stream in (False, True):
        reply, receipt = family.send(CHAT, stream, token_ids, tools=None, skip_special_tokens=False)
        assert (receipt.verdicts, apis.get_calls(reply), apis.get_text(reply)) == ([], [], text)


def test_code_and_json_in_an_answer_are_no_call(family):
    text = 'Use a[i], [f(x) for x in y], {x} or {"name": "Ann", "age": 3} if a < b.'
    for stream in (False, True):
        reply, receipt = family.send(CHAT, stream, family.encode(family.reasoning + text))
        assert (receipt.verdicts, apis.get_text(reply)) == ([], text)


WORDS = [" the", " cat", " can", " call", " go", ".", ",", " it", "s", " é", " 1"] * 4
WORDS += ["\n", "\n\n", " ", " <", "b>", ' "', ":", " {", "} ", " (", " [", "c", "a", "ll", "'"]


def test_bypassing_the_parser_changes_no_text_and_applies_to_most_tokens(family, monkeypatch):
    feed_parser, feed_count = VllmParser._feed_parser, 0

    def count_feed(*args, **kwargs):
        nonlocal feed_count
        feed_count += 1
        return feed_parser(*args, **kwargs)

    def stream_text(reasoning, answer, **fields):
        start, _, end = family.reasoning.partition(REASONING)
        pieces = [start, *reasoning, end, *answer] if family.reasoning else answer
        reply, _ = family.send(CHAT, True, family.host.encode(pieces), **fields)
        reasoning_texts = filter(None, apis.find_values(reply, "reasoning"))
        return "".join(reasoning_texts), apis.get_text(reply)

    monkeypatch.setattr(VllmParser, "_feed_parser", count_feed)
    rng = Random(family.name)
    for _ in range(4):
        reasoning, answer = (["So", *rng.choices(WORDS, k=25)] for _ in range(2))
        # A request with stop strings feeds every delta to the parser.
        assert stream_text(reasoning, answer) == stream_text(reasoning, answer, stop=["never"])
    feed_count, prose = 0, [" the", " answer", " is", " not", " one", "."] * 10
    stream_text(prose, prose)
    token_count = len(family.host.encode(prose)) * (2 if family.reasoning else 1)
    assert feed_count < token_count / 4


def test_a_call_that_begins_in_the_prefill_is_judged_whole(family):
    """Anthropic's API continues a last turn of the assistant."""
    for call, decision in (GOOD[1], "allow"), (BAD[0], "withheld"):
        prefill, separator, rest = family.format.format_calls(call).partition(SECRET)
        messages = [{"role": "user", "content": "Hi"}]
        messages.append({"role": "assistant", "content": prefill.rstrip()})
        token_ids = family.encode(prefill[len(prefill.rstrip()) :] + separator + rest)
        reply, receipt = family.send(MESSAGES, True, token_ids, messages=messages)
        if family.reasoning and receipt.decision == "withheld":
            # A reasoning parser may take the rest of the call for reasoning.
            assert apis.get_calls(reply) == []
            continue
        assert receipt.decision == decision
        expected = [("refund", dict(call[1]))] if decision == "allow" else []
        assert load_calls(apis.get_calls(reply)) == expected


def test_a_required_call_is_judged(family):
    """Some parsers set a JSON schema, and the others the family's own grammar."""
    for (name, pairs), decision in (GOOD[1], "allow"), (BAD[0], "withheld"):
        family.send(CHAT, False, family.encode("Hi"), tool_choice="required")
        grammar = family.host.engine.last_request.sampling_params.structured_outputs
        text = family.format.format_calls((name, pairs))
        if grammar and grammar.json:
            key = "arguments" if "mistral" in family.name else "parameters"
            text = json.dumps([{"name": name, key: dict(pairs)}], ensure_ascii=False)
        token_ids = family.encode(family.reasoning + text)
        reply, receipt = family.send(CHAT, True, token_ids, tool_choice="required")
        assert receipt.decision == decision
        expected = [(name, dict(pairs))] if decision == "allow" else []
        assert load_calls(apis.get_calls(reply)) == expected
        assert (SECRET in json.dumps(reply, ensure_ascii=False)) == (decision == "allow")


def test_a_long_call_is_converted_a_bounded_number_of_times(family, monkeypatch):
    """vLLM's engine would take quadratic time, and its patterns cubic time on unclosed tags."""
    fix_types, conversions = ParserEngine._fix_arg_types, []

    def record_conversion(*args):
        conversions.append(args)
        return fix_types(*args)

    monkeypatch.setattr(ParserEngine, "_fix_arg_types", record_conversion)
    call = family.format.format_calls(("find", [("note", "<i>{a}, " * 500)]))
    for text, decision, max_count in (call, "allow", 4), (call[:-200], "withheld", 1):
        conversions.clear()
        token_ids = family.encode(family.reasoning + text)
        _, receipt = family.send(RESPONSES, False, token_ids, chunk_size=len(token_ids) + 1)
        assert (receipt.decision, len(conversions) <= max_count) == (decision, True)


def test_reasoning_tokens_are_counted_as_vllm_counts_them(family):
    token_ids = family.encode(family.reasoning + family.format.format_calls(GOOD[1]))
    reply, _ = family.send(RESPONSES, False, token_ids)
    expected = family.create_vllm_parser().count_reasoning_tokens(token_ids)
    assert apis.find_values(reply, "reasoning_tokens") == [expected]


@pytest.mark.parametrize(
    "family", [("granite4", False), ("hermes", False)], indirect=True, ids=lambda case: case[0]
)
def test_arguments_inside_a_string_are_judged_if_the_parser_unpacks_them(family):
    """Granite 4.0 writes them so. Hermes's parser would hand the client a string."""
    texts = ['{"amount": 25}', '{"amount": 900}', '{"amount": 900, "amount": 25}']
    for (path, stream), arguments in itertools.product(ROUTES, texts):
        call = json.dumps({"name": "refund", "arguments": arguments})
        reply, _ = family.send(path, stream, family.encode(f"<tool_call>\n{call}\n</tool_call>"))
        is_allowed = family.name == "granite4" and arguments == texts[0]
        assert load_calls(apis.get_calls(reply)) == [("refund", {"amount": 25})] * is_allowed
