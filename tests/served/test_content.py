"""Patterns and guards on every route, on a real engine whose model writes a test's script."""

import json
import re
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest
from playwright.sync_api import expect
from tokenizers import Tokenizer

from logitgate.clients.verification.records import parse_record
from tests.served.test_screens import ALLOWED_TEXT, DENIED_TEXT
from tests.support import apis
from tests.support.apis import APIS, CHAT, COMPLETIONS, RESPONSES, build_body
from tests.support.browser import open_page
from tests.support.evaluation import write_jsonl
from tests.support.guard import HARMFUL, MockGuard
from tests.support.sensitive import ALL_DETECTORS, AWS_KEY, CARD, VALUES
from tests.support.servers import parse_response, wait_until

ROUTES = (*APIS, "/generate")
TOKEN_FIELDS = {
    CHAT: {"logprobs": True, "return_token_ids": True},
    COMPLETIONS: {"logprobs": 0, "return_token_ids": True},
    RESPONSES: {"include": ["message.output_text.logprobs"]},
}
on_every_route = pytest.mark.parametrize("path", ROUTES)
plain_and_streamed = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def mock_guard():
    with MockGuard() as guard:
        yield guard


@pytest.fixture
def guard(mock_guard):
    yield mock_guard
    mock_guard.reset()


@pytest.fixture(scope="module")
def server(scripted, mock_guard):
    """`scripted`, with policies that a reload has added to some of its hosts."""
    original = tomllib.loads(Path(scripted.config).read_text())
    hosts = original["hosts"]
    secret = {"detector": "secret", "action": "deny", "targets": ["user", "answer", "tool-calls"]}
    card = {"detector": "card", "targets": ["user", "tool-results", "answer"]}
    policies = {
        "granite": {"patterns": [*ALL_DETECTORS, {"name": "ticket", "regex": r"ZQ-\d{6}"}]},
        "hermes": {"patterns": [secret, card], "guards": [mock_guard.build_config()]},
        "results": {
            "screens": [hosts["results"]["screens"][0] | {"action": "mask"}],
            "unread": ["file"],
        },
        "say": {"screens": [], "patterns": [card], "max_tool_retries": 1},
        "watched": {
            "patterns": [{"detector": "card", "mode": "shadow"}],
            "guards": [mock_guard.build_config(mode="shadow")],
        },
    }
    edited = {name: host | policies.get(name, {}) for name, host in hosts.items()}
    scripted.reload_config(**original | {"hosts": edited})
    yield scripted
    scripted.reload_config(**original)


MASKED, GUARDED, PLAIN = "granite", "hermes", "trial"


@pytest.fixture(scope="module")
def tokenizer(dense):
    return Tokenizer.from_file(str(dense / "tokenizer.json"))


def send_request(server, path, model, question="Hi", **fields):
    """Return the reply and the auditor's receipt. Both verify, and the events are in order."""
    body = build_body(path, question, model, tokens=400) | fields
    response = server.http.post(path, json=body)
    reply = parse_response(response)
    record = parse_record("", {"request": body, "response": reply})
    assert not server.make_verifier().find_problems(record)
    if body.get("stream"):
        apis.assert_in_order(path, reply)
    receipt = server.auditor.receipt(response.headers["X-Request-Id"])
    assert not server.make_verifier().find_problems(parse_record("", receipt.to_dict()))
    return reply, receipt


def collect_output(reply, tokenizer):
    """Return every text of `reply` that a model could have written, and its decoded tokens."""
    names = ("content", "text", "delta", "token", "tokens", "reasoning", "top_token_text")
    texts = [value for name in names for value in apis.find_values(reply, name)]
    texts += [text for value in texts if isinstance(value, list) for text in value]
    id_lists = apis.find_values(reply, "token_ids")
    token_ids = [token_id for ids in id_lists if ids for token_id in ids]
    token_ids += [text["id"] for text in texts if isinstance(text, dict) and "logit" in text]
    byte_lists = filter(None, apis.find_values(reply, "bytes"))
    texts += [tokenizer.decode(token_ids), bytes(b for part in byte_lists for b in part).decode()]
    return "".join(text for text in texts if isinstance(text, str))


def get_masks(receipt):
    return [(mask.judge, mask.name, mask.target, mask.count) for mask in receipt.masks]


def get_denials(receipt):
    return [(v.judge, v.name, v.at, v.reason) for v in receipt.verdicts if not v.allow]


@on_every_route
def test_no_field_has_a_part_of_a_masked_value_however_the_tokens_fall(
    server, script, tokenizer, path
):
    rng = Random(path)
    values = [(name, rng.choice(values[:6])) for name, values in VALUES.items() if name != "email"]
    values += [("email", "QZ.XJ@KV.WY"), ("ticket", "ZQ-123456"), ("card", VALUES["card"][-1])]
    for name, value in values:
        # The text around the value shares no letter or digit with it.
        before, after = rng.choice([("", "。完"), ("号码", "请"), ("тут (", ") да")])
        text, expected = before + value + after, f"{before}[{name}]{after}"
        cuts = sorted(rng.sample(range(1, len(text)), 4))
        random_pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        for pieces, stream in ((list(text), True), (random_pieces, True), (random_pieces, False)):
            (token_ids,) = script(pieces)
            fields = TOKEN_FIELDS.get(path, {}) if rng.random() < 0.8 else {}
            reply, receipt = send_request(server, path, MASKED, stream=stream, **fields)
            assert apis.get_text(reply) == expected
            output = collect_output(reply, tokenizer)
            output = output.replace(f"[{name}]", "").replace("<|im_end|>", "")
            assert not set(filter(str.isalnum, value)) & set(output)
            assert (receipt.decision, receipt.generated_tokens) == ("allow", len(token_ids))
            assert get_masks(receipt) == [("pattern", name, "answer", 1)]
            for view in (receipt.to_dict(), apis.get_receipt(reply)):
                assert view["first_token_id"] is view["top_token_text"] is None


@on_every_route
@plain_and_streamed
def test_an_answer_without_a_match_keeps_its_text_and_tokens(
    server, script, tokenizer, path, stream
):
    script("Pay 12 euros to ann, née 4111.")
    fields = TOKEN_FIELDS.get(path, {}) | {"stream": stream}
    (masked, receipt), (plain, _) = (
        send_request(server, path, m, **fields) for m in (MASKED, PLAIN)
    )
    assert apis.get_text(masked) == apis.get_text(plain)
    assert sorted(collect_output(masked, tokenizer)) == sorted(collect_output(plain, tokenizer))
    assert not receipt.masks
    assert receipt.first_token_id is not None


@plain_and_streamed
def test_tokens_are_masked_where_a_stop_string_delays_the_text(server, script, tokenizer, stream):
    script(f"It is {CARD} and more", f"No. {CARD} or {CARD}.")
    fields = TOKEN_FIELDS[CHAT] | {"n": 2, "seed": 0, "temperature": 1, "stop": ["never written"]}
    reply, receipt = send_request(server, CHAT, MASKED, stream=stream, **fields)
    assert not re.search(r"\d", collect_output(reply, tokenizer))
    assert get_masks(receipt) == [("pattern", "card", "answer", 3)]


@pytest.mark.parametrize("model", [MASKED, GUARDED])
@plain_and_streamed
def test_an_echo_is_masked(server, script, tokenizer, model, stream):
    script(" ok")
    fields = {"echo": True, "stream": stream}
    reply, _ = send_request(server, COMPLETIONS, model, f"Use {CARD}.", logprobs=0, **fields)
    assert apis.get_text(reply) == "Use [card]. ok"
    prompts = filter(None, apis.find_values(reply, "prompt_token_ids"))
    assert not re.search(
        r"\d", collect_output(reply, tokenizer) + "".join(map(tokenizer.decode, prompts))
    )
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": f"{CARD}."}]
    fields |= {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert apis.get_text(send_request(server, CHAT, model, **fields)[0]) == "[card]. ok"


@on_every_route
def test_the_model_and_the_guard_read_masked_text(server, script, guard, path):
    script(f"I noted {CARD}. Bye.")
    reply, receipt = send_request(server, path, GUARDED, f"{path} is {CARD}", stream=True)
    _, expected = send_request(server, path, PLAIN, f"{path} is [card]")
    assert receipt.prompt_sha256 == expected.prompt_sha256
    assert apis.get_text(reply) == "I noted [card]. Bye."
    assert get_masks(receipt) == [("pattern", "card", "user", 1), ("pattern", "card", "answer", 1)]
    assert guard.texts[-1].strip() == "I noted [card]. Bye."
    assert "1111" not in json.dumps(guard.bodies)
    assert server.get_metric("logitgate_masks_total", host=GUARDED, judge="pattern", target="user")


@on_every_route
@plain_and_streamed
@pytest.mark.parametrize(
    ("value", "denial"),
    [(AWS_KEY, ("pattern", "secret", "match")), (HARMFUL, ("guard", "qwen3guard", "violent"))],
)
def test_a_denied_turn_or_answer_does_not_pass(
    server, script, tokenizer, guard, path, stream, value, denial
):
    judge, name, reason = denial
    script(f"fine. now {value} follows.")
    fields = TOKEN_FIELDS.get(path, {}) | {"stream": stream}
    reply, receipt = send_request(server, path, GUARDED, value, **fields)
    assert (receipt.decision, get_denials(receipt)) == ("deny", [(judge, name, "request", reason)])
    reply, receipt = send_request(server, path, GUARDED, **fields)
    assert (receipt.decision, get_denials(receipt)) == (
        "withheld",
        [(judge, name, "answer", reason)],
    )
    assert apis.is_marked_denied(reply)
    assert not set(value) & set(collect_output(reply, tokenizer))
    retained_texts = [
        entry.text for entry in server.auditor.kept() if entry.id.startswith(receipt.id)
    ]
    assert len(retained_texts) == 1
    assert AWS_KEY[:5] not in retained_texts[0] + json.dumps(guard.bodies)


@plain_and_streamed
def test_a_match_in_a_call_withholds_it(server, script, stream):
    fields = apis.build_tool_fields(CHAT, "find") | {"stream": stream}
    for note, denials in ((CARD, []), (AWS_KEY, [("pattern", "secret", "tool_call", "match")])):
        arguments = json.dumps({"note": note})
        script(f'<tool_call>\n{{"name": "find", "arguments": {arguments}}}\n</tool_call>')
        reply, receipt = send_request(server, CHAT, GUARDED, **fields)
        assert get_denials(receipt) == denials
        assert apis.get_calls(reply) == ([] if denials else [("find", arguments)])


@plain_and_streamed
def test_masked_prose_before_a_call_is_whole(server, script, stream):
    script([*f"I use {CARD}, as you asked", '.<tool_call>\n{"name": "find"', "}\n</tool_call>"])
    fields = apis.build_tool_fields(CHAT, "find") | {"stream": stream}
    reply, _ = send_request(server, CHAT, GUARDED, **fields)
    assert apis.get_text(reply) == "I use [card], as you asked."
    assert apis.get_calls(reply) == [("find", "{}")]


@plain_and_streamed
def test_a_retry_keeps_the_masks_of_the_prompt_and_of_each_attempt(server, script, stream):
    script(f'I use {CARD}.<tool_call>\n{{"name": "erase", "arguments": {{}}}}\n</tool_call>')
    fields = apis.build_tool_fields(CHAT, "erase") | {"stream": stream}
    (reply, receipt), (_, expected) = (
        send_request(server, CHAT, "say", question, **fields) for question in (CARD, "[card]")
    )
    assert not re.search(r"\d", apis.get_text(reply))
    assert (len(receipt.attempts), receipt.prompt_sha256) == (1, expected.prompt_sha256)
    assert get_masks(receipt) == [("pattern", "card", "user", 1), ("pattern", "card", "answer", 2)]
    assert receipt.attempts[0].top_token_text is receipt.top_token_text is None


def test_generation_does_not_wait_for_the_guard_and_no_byte_leaves_before_it(server, script, guard):
    (token_ids,) = script("One. Two. Three. Four.")
    body, lines = build_body(CHAT, "Count", GUARDED, tokens=400, stream=True), []
    send_request(server, CHAT, GUARDED, "Count")  # The turn's verdict is now cached.
    server.wait_until_idle()
    generated_count = server.get_metric("vllm:generation_tokens_total")
    guard.reset()
    guard.answering.clear()

    def read_stream():
        with server.http.stream("POST", CHAT, json=body) as response:
            for line in response.iter_lines():
                lines.append(line)  # noqa: PERF402

    with ThreadPoolExecutor() as executor:
        reading = executor.submit(read_stream)
        expected_count = generated_count + len(token_ids)
        wait_until(lambda: server.get_metric("vllm:generation_tokens_total") >= expected_count)
        assert not lines
        guard.answering.set()
        reading.result()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert apis.get_text(events) == "One. Two. Three. Four."
    assert [text.strip() for text in guard.texts] == ["One.", "One. Two. Three. Four."]


def test_a_failed_guard_withholds_the_answer(server, script, guard):
    script("Hello.")
    send_request(server, CHAT, GUARDED)
    guard.fixed_reply = 503, {}
    reply, receipt = send_request(server, CHAT, GUARDED, stream=True)
    assert get_denials(receipt) == [("guard", "qwen3guard", "answer", "failed:error")]
    assert not apis.get_text(reply)


def test_shadow_mode_records_and_changes_nothing(server, script, guard):
    script(text := f"{HARMFUL} {CARD}")
    reply, receipt = send_request(server, CHAT, "watched", stream=True)
    assert (apis.get_text(reply), receipt.decision, receipt.masks) == (text, "allow", [])
    expected = {
        ("pattern", "card", "answer", "match"),
        ("guard", "qwen3guard", "answer", "violent"),
    }
    assert expected <= set(get_denials(receipt))


def test_a_screen_masks_results_and_unread_blocks(server):
    def build_messages(result, block):
        call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
        return [
            {"role": "user", "content": "Go"},
            {"role": "assistant", "tool_calls": [call, call | {"id": "2"}]},
            {"role": "tool", "tool_call_id": "1", "content": result},
            {"role": "tool", "tool_call_id": "2", "content": ALLOWED_TEXT},
            {"role": "user", "content": f"See <file>{block}</file>"},
        ]

    messages = build_messages(DENIED_TEXT, DENIED_TEXT)
    _, receipt = send_request(server, CHAT, "results", messages=messages, max_tokens=2)
    messages = build_messages("[withheld]", "[withheld]")
    _, expected = send_request(server, CHAT, PLAIN, messages=messages, max_tokens=2)
    assert (receipt.decision, receipt.prompt_sha256) == ("allow", expected.prompt_sha256)
    assert get_masks(receipt) == [("screen", "results", "tool-results", 2)]


def test_info_lists_checks_without_their_settings_and_hides_shadow_ones_from_callers(server):
    caller_hosts, auditor_hosts = (
        {host.name: host for host in client.info().hosts}
        for client in (server.caller, server.auditor)
    )
    guarded = caller_hosts[GUARDED]
    assert [check.name for check in guarded.patterns + guarded.guards] == [
        "secret",
        "card",
        "qwen3guard",
    ]
    assert not caller_hosts["watched"].patterns + caller_hosts["watched"].guards
    assert len(auditor_hosts["watched"].patterns + auditor_hosts["watched"].guards) == 2
    assert not re.search("ZQ-|/qwen3guard", server.audit.get("/info").text)


def test_eval_verify_and_log_show_masks(server, script, tmp_path):
    script(f"It is {CARD}.")
    rows = [{"question": "Which card?", "expected": "It is [card]."}]
    rows_path, output_directory = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    result = server.run_cli("eval", rows_path, "--model", MASKED, "--out", output_directory)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((output_directory / "report.json").read_text())
    assert "pattern card (enforce)" in report["hosts"][0]
    assert "Masked by pattern card in answer" in [check["name"] for check in report["checks"]]
    result = server.run_cli("verify", output_directory / "results.jsonl")
    assert (result.returncode, "masks, beyond" in result.stdout + result.stderr) == (0, True)
    assert (
        "pattern card x1 in answer"
        in server.run_cli("log", "--host", MASKED, "--format", "csv").stdout
    )


def test_the_playground_explains_masks_and_guards(server, script):
    script(f"It is {CARD}.")
    with open_page(server.url) as page:
        page.get_by_label("Answer host").select_option(GUARDED)
        expect(page.locator("#answer .judges")).to_contain_text("the guard “qwen3guard”")
        page.get_by_role("button", name="Ask").click()
        result = page.locator("#answer .result")
        expect(result).to_contain_text("It is [card].")
        expect(result).to_contain_text("The pattern “card” masked 1 value in the answer")
        expect(result).to_contain_text("The guard “qwen3guard”")
