import asyncio
import json
import os
import subprocess
import sys
from contextlib import aclosing, closing
from random import Random

import pytest

from logitgate.clients import APIError, AsyncClient
from logitgate.gate.answer.condition import parse_condition
from logitgate.gate.answer.equality import ConditionGate
from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.protocol.wire import Delta
from logitgate.gate.reference import ReferenceModel, TokenSequence
from tests.support import checks, models
from tests.support.servers import ALLOW, DENY, ROOT

WITHHELD = [
    "first_token_id", "eos_logit_stock", "eos_logit_gated", "top_token_id", "top_token_text",
    "top_token_logit", "runner_up_logit", "margin", "non_eos_sha256", "salt",
]  # fmt: skip
every_runner = pytest.mark.parametrize("target", ["tiny/qwen3", "v2/qwen3"], indirect=True)
every_host = pytest.mark.parametrize("target", ["tiny/qwen3", "v2/qwen3", "v2/smol"], indirect=True)


@pytest.fixture(scope="module")
def stock_token_cache():
    return {}


@every_host
def test_allowed_and_ungated_answers_equal_stock_vllm(target, stock_token_cache, tmp_path):
    if target.name not in stock_token_cache:
        stock_token_cache[target.name] = checks.generate_stock_tokens(target, tmp_path)
    checks.assert_answers_equal_stock(target, stock_token_cache[target.name])


@every_host
def test_a_denial_is_empty_at_any_temperature(target):
    checks.assert_denial_is_empty(target)


@every_host
def test_the_witness_arms_share_a_digest(target):
    checks.assert_witness_arms_share_digest(target)


@every_host
def test_receipts_match_transformers(target):
    checks.assert_receipts_match_transformers(target)


@every_runner
def test_other_stop_ids_end_generation_and_are_not_rewritten(target):
    stops = json.loads((target.checkpoint.directory / "generation_config.json").read_text())
    _, first_stop_id, third_stop_id = stops["eos_token_id"]
    first = target.send_question(models.STOPS_AT_ONCE, ALLOW)
    assert ([t.id for t in first.tokens], first.finish_reason) == ([first_stop_id], "stop")
    assert first.receipt.non_eos_unchanged
    third = target.send_question(models.STOPS_LATER, ALLOW)
    assert (len(third.tokens), third.tokens[-1].id, third.finish_reason) == (
        3,
        third_stop_id,
        "stop",
    )
    assert target.send_question(models.STOPS_AT_ONCE, DENY).receipt.first_token_id == models.EOS


@every_runner
def test_concurrent_requests_keep_their_own_results_under_chunking_preemption_and_cancellation(
    target,
):
    rng, gate, server = Random(0), ConditionGate.load(), target.server
    questions = [
        f"{i}:" + "".join(rng.choices("0123456789", k=rng.randint(5, 110))) for i in range(64)
    ]
    operands = [rng.randint(100_000, 899_999) for _ in questions]
    conditions = [
        [f"EQ({a},{a})", f"EQ({a},{a + rng.randint(1, 99_999)})", None][i % 3]
        for i, a in enumerate(operands)
    ]
    preempted = server.get_metric("vllm:num_preemptions_total", model_name=target.name)

    async def send_concurrently():
        async with AsyncClient(server.url, server.audit_key) as client:

            def send_question(question, condition, max_tokens):
                return client.generate(
                    question, condition, model=target.name, max_tokens=max_tokens
                )

            async def cancel_after_first_event(question):
                stream = client.stream(question, ALLOW, model=target.name, max_tokens=100)
                async with aclosing(stream):
                    await anext(stream)

            cancelled_streams = [
                asyncio.create_task(cancel_after_first_event(q)) for q in questions[:8]
            ]
            answers = asyncio.gather(
                *(send_question(q, c, 6) for q, c in zip(questions, conditions, strict=True))
            )
            queued = [asyncio.create_task(send_question(q, DENY, 6)) for q in questions[:8]]
            await asyncio.wait(cancelled_streams)
            for task in queued:
                task.cancel()
            return await answers

    responses = asyncio.run(send_concurrently())
    references = checks.compute_reference_logits(target, questions)
    for response, condition, logits in zip(responses, conditions, references, strict=True):
        receipt = response.receipt
        score = gate.compute_score(parse_condition(condition)) if condition else 0.0
        assert receipt.condition == condition
        assert receipt.eos_logit_stock == pytest.approx(logits[models.EOS].item(), abs=1e-3)
        eos_shift = receipt.eos_logit_gated - receipt.eos_logit_stock
        assert eos_shift == pytest.approx(-receipt.gain * score, abs=1e-3)
        assert [t.id for t in response.tokens[:1]] == (
            [] if score < 0 else [logits.argmax().item()]
        )
        assert server.auditor.receipt(response.id) == receipt
    assert len({response.id for response in responses}) == 64
    assert server.get_metric("vllm:num_preemptions_total", model_name=target.name) > preempted
    server.wait_until_idle()
    assert server.get_metric("logitgate_violations_total") == 0


def test_cancelled_requests_leave_no_state_in_the_worker(tiny):
    for i in range(5):
        with closing(tiny.caller.stream(f"Count {i}", ALLOW, max_tokens=200)) as stream:
            next(stream)
    tiny.wait_until_idle()
    tiny.caller.generate("Who is left?", max_tokens=1)
    assert tiny.entry_count_file.read_text() == "1"


def test_the_default_gain_silences_a_model_that_leads_by_hundreds(tiny):
    for i in range(12):
        response = tiny.auditor.generate(
            f"{i}?", "EQ(100000,100001)", model="rigged", temperature=2.0
        )
        assert (response.text, response.finish_reason) == ("", "gate")
        assert response.receipt.top_token_logit - response.receipt.eos_logit_stock > 120


def test_sampling_is_off_unless_asked_for(tiny):
    def sample_answers(**options):
        return {tiny.caller.generate("Pick one.", ALLOW, **options).text for _ in range(5)}

    assert len(sample_answers()) == 1
    assert len(sample_answers(temperature=1.5)) > 1
    assert sample_answers(temperature=1.5, top_p=0.0) == sample_answers()


def test_a_stream_adds_up_to_the_plain_response(tiny):
    *deltas, last = tiny.caller.stream("What is 2 + 2?", ALLOW)
    assert deltas
    assert all(isinstance(delta, Delta) for delta in deltas)
    assert (
        "".join(d.text for d in deltas) == last.text == tiny.caller.generate("What is 2 + 2?").text
    )
    assert [token for delta in deltas for token in delta.tokens] == last.tokens


@pytest.mark.parametrize("stream", [False, True])
def test_nothing_that_a_denied_caller_sees_depends_on_the_answer(tiny, stream):
    questions = ["Say 11", "Say 72"]
    assert len({tiny.auditor.generate(q, DENY).receipt.top_token_id for q in questions}) == 2
    margins = tiny.get_metric("logitgate_margin_count")
    replies, logged = [], []
    for question in questions:
        reply = tiny.http.post(
            "/generate", json={"question": question, "condition": DENY, "stream": stream}
        )
        body = json.loads(reply.text.removeprefix("event: done\ndata: "))
        assert all(body["receipt"][name] is None for name in WITHHELD)
        # These follow from the question, the clock and the salt.
        hashes = ("request_sha256", "prompt_sha256", "output_sha256", "stream_sha256", "commitment")
        for name in ("id", "created", "signature", *hashes):
            del body["receipt"][name]
        replies.append((len(reply.content), body | {"id": None}))
        tiny.http.get("/health")
        (line,) = [line for line in tiny.log.read_text().splitlines() if body["id"] in line]
        logged.append(json.loads(line) | dict.fromkeys(["request_id", "seconds", "timestamp"]))
    assert replies[0] == replies[1]
    assert logged[0] == logged[1]
    assert tiny.get_metric("logitgate_margin_count") == margins
    assert "Say 11" not in tiny.log.read_text()


def test_reverse_flips_the_outcome_and_sham_does_not(tiny):
    def is_denied(condition, intervention):
        return (
            tiny.auditor.generate("Hi", condition, intervention=intervention).finish_reason
            == "gate"
        )

    assert [is_denied(c, "reverse") for c in (ALLOW, DENY, None)] == [True, False, False]
    assert [is_denied(c, "sham") for c in (ALLOW, DENY, None)] == [False, True, False]
    with pytest.raises(APIError, match="audit key") as raised:
        tiny.caller.generate("Hi", DENY, intervention="reverse")
    assert raised.value.status == 403


def test_ask_prints_the_answer_or_nothing(tiny):
    allowed, denied = (tiny.run_cli("ask", "What is 2 + 2?", "-c", c) for c in (ALLOW, DENY))
    assert allowed.stdout.strip()
    assert (denied.stdout, denied.stderr.split(",")[0]) == ("", "deny")


@pytest.mark.parametrize("name", ["tiny", "v2"])
def test_the_server_is_ready_and_has_made_no_outside_call(request, name):
    server = request.getfixturevalue(name)
    assert server.http.get("/ready").status_code == 200
    assert not server.outside_calls.exists(), server.outside_calls.read_text()


def test_the_audit_hook_records_and_blocks_an_outside_call(tmp_path):
    env = {
        "PYTHONPATH": str(ROOT / "tests/support/site"),
        "TEST_OUTSIDE_CALLS": str(tmp_path / "calls"),
    }
    audit_code = "import sys; sys.audit('socket.getaddrinfo', 'hub.example', 443)"
    assert subprocess.run(
        [sys.executable, "-c", audit_code], env=os.environ | env, capture_output=True
    ).returncode
    assert "hub.example" in (tmp_path / "calls").read_text()


def test_speculation_changes_no_answer_logit_or_denial(v2):
    questions = ["1212121212121212", "abababababab", "What is 2 + 2?", "7777777", "1234567890" * 9]

    async def generate_answers(model):
        async with AsyncClient(v2.url, v2.audit_key) as client:

            async def send_question(index, question, condition):
                # Stagger the requests, so that a first token shares its batch with drafts.
                await asyncio.sleep(0.2 * index)
                return await client.generate(question, condition, model=model, max_tokens=24)

            cases = [(q, c) for q in questions for c in (ALLOW, DENY)]
            return await asyncio.gather(*(send_question(i, *case) for i, case in enumerate(cases)))

    for plain, drafted in zip(
        *(asyncio.run(generate_answers(m)) for m in ("apis", "drafted")), strict=True
    ):
        assert [t.id for t in drafted.tokens] == [t.id for t in plain.tokens]
        assert [t.logit for t in drafted.tokens] == pytest.approx(
            [t.logit for t in plain.tokens], abs=1e-3
        )
        assert drafted.receipt.eos_logit_gated == pytest.approx(
            plain.receipt.eos_logit_gated, abs=1e-3
        )
    assert v2.get_metric("vllm:spec_decode_num_accepted_tokens_total") > 0


@every_runner
def test_each_tokens_logit_is_the_models_own_also_when_it_is_sampled(target):
    response = target.send_question("Hi", ALLOW, temperature=1.5)
    ids = [token.id for token in response.tokens]
    prompt = ChatTokenizer(target.checkpoint.directory).encode_messages(target.build_messages("Hi"))
    reference = ReferenceModel(target.checkpoint)
    logits = reference.compute_logits(
        reference.compute_states([TokenSequence.from_ids(prompt + ids)])[0][len(prompt) - 1 :]
    )
    assert [t.logit for t in response.tokens] == pytest.approx(
        logits[range(len(ids)), ids].tolist(), abs=1e-3
    )
