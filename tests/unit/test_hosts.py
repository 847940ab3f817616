"""Hosts on a stand-in engine, for the faults that a real one cannot be made to show."""

import asyncio
import json
import math
import subprocess
import sys
import time
from collections import namedtuple
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.gate.answer import boundary
from logitgate.gate.answer.bound import PromptCertificate, UncoveredHeadError
from logitgate.gate.answer.condition import parse_condition
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.protocol import views
from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.grants import Grant
from logitgate.gate.protocol.receipts import AnswerReceipt
from logitgate.gate.protocol.wire import GenerateRequest, ReviseRequest
from logitgate.gate.revise import action
from logitgate.gate.screen.passage import states
from logitgate.gate.screen.passage.frame import FrameConfig
from logitgate.gate.screen.passage.head import PassageScreen
from logitgate.server.api.prepared import prepare_generate
from logitgate.server.audit.signer import ReceiptSigner
from logitgate.server.auth.grants import Permission
from logitgate.server.config import AnswerConfig, ReviseConfig
from logitgate.server.engine.messages import EngineOutput, EosShiftParams, HiddenStateParams
from logitgate.server.errors import ConfigError
from logitgate.server.hosts import checks
from logitgate.server.hosts.answer import AnswerHost
from logitgate.server.hosts.host import MAX_COMMIT_DELAY, HostServices
from logitgate.server.hosts.passage_screens import INITIAL_CONCURRENCY
from logitgate.server.hosts.rendered import RequestOptions
from logitgate.server.hosts.revise import ReviseHost
from logitgate.server.http.pipeline import run_pipeline
from logitgate.server.http.writer import ReplyWriter
from logitgate.server.metrics import Metrics
from logitgate.server.policy.policy import Policy
from logitgate.server.request_context import RequestContext
from tests.support.models import EOS
from tests.support.servers import ALLOW, DENY

Logprob = namedtuple("Logprob", "logprob rank decoded_token")
LOWERED = boundary.EosResult(1.0, -500.0, 9, 5.0, 4.0, "", True)
RAISED = replace(LOWERED, eos_logit_gated=500.0)


class FakeAuditLog(list):
    async def append_receipt(self, receipt, *_, **__):
        await asyncio.sleep(0)
        self.append(receipt)

    def flush(self):
        pass


class FakeEngine:
    dtype, context, max_sequences, health_error = "float32", 2048, 8, None

    def __init__(self, *outputs):
        self.outputs, self.requests = list(outputs), []

    async def compute_certificate(self, eos):
        return PromptCertificate(100.0, 100.0)

    async def pause_for_batch(self):
        pass

    async def run_request(self, request):
        self.requests.append(request)
        output = self.outputs.pop(0) if self.outputs else await asyncio.Future()
        logprobs = [{token_id: Logprob(1.0, 1, output.text)} for token_id in output.token_ids]
        yield output._replace(logprobs=logprobs)


def build_host(kind, config, *outputs):
    audit_log = FakeAuditLog()
    services = HostServices(
        ReceiptSigner(Ed25519PrivateKey.generate(), audit_log), Metrics(), lambda: False, None
    )
    host = kind("a", config, Checkpoint.fetch(config.model))
    asyncio.run(host.attach_engine(FakeEngine(*outputs), services))
    return host, audit_log


def build_answer_host(dense, *outputs, **fields):
    return build_host(AnswerHost, AnswerConfig(kind="answer", model=str(dense), **fields), *outputs)


def build_revise_host(dense, run, *outputs):
    config = ReviseConfig(kind="revise", model=str(dense), editor=run / "editor", threshold=1)
    return build_host(ReviseHost, config, *outputs)


async def send_question(host, condition=None, context=None, grant=None, sent=None, **fields):
    """Run `/generate`, put its ASGI messages in `sent`, and return the receipt."""
    body = GenerateRequest(**{"question": "Hi"} | fields)
    permission = Permission(condition and parse_condition(condition), grant)
    options = RequestOptions(build_policy(host), permission, stream=body.stream)

    async def send(message):
        ([] if sent is None else sent).append(message)

    async with host.open_request(context or RequestContext(), options) as gated:
        prepared = await prepare_generate(host, body, gated)
        await run_pipeline(gated, prepared, ReplyWriter(gated, prepared.encoder, send))
        return gated.receipt


def build_policy(host):
    return Policy.from_config("a", host.config, host.get_judge_resources({"a": host}, None))


@pytest.mark.parametrize(
    ("condition", "gate_result", "token", "cause"),
    [
        (ALLOW, None, 9, checks.NO_EVIDENCE),
        (DENY, None, EOS, checks.NO_EVIDENCE),
        (ALLOW, replace(LOWERED, top_token_logit=math.nan), 9, checks.NOT_FINITE),
        (ALLOW, replace(LOWERED, eos_logit_gated=-math.inf), 9, checks.NOT_FINITE),
        (None, replace(LOWERED, non_eos_unchanged=False), 9, checks.OTHER_LOGIT),
        (ALLOW, LOWERED, EOS, checks.DISAGREES),
        (DENY, RAISED, 9, checks.DISAGREES),
        (DENY, LOWERED, EOS, checks.DISAGREES),
    ],
)
def test_each_answer_violation_releases_nothing_and_is_logged(
    dense, condition, gate_result, token, cause
):
    host, audit_log = build_answer_host(dense, EngineOutput(gate_result, [token], "secret", "stop"))
    with pytest.raises(RequestError, match=cause) as refused:
        asyncio.run(send_question(host, condition))
    assert (refused.value.code, [entry["outcome"] for entry in audit_log]) == (
        "gate_violation",
        ["violation"],
    )


@pytest.mark.parametrize(
    ("logits", "replaces", "cause"),
    [
        (None, False, checks.NO_EVIDENCE),
        ((0.0, math.nan), False, checks.NOT_FINITE),
        ((0.0, -0.5), True, checks.DISAGREES),
        ((0.0, 0.5), False, checks.DISAGREES),
        ((0.0, 1.5), False, checks.DISAGREES),
    ],
)
def test_each_revise_violation_releases_nothing_and_is_logged(
    dense, dense_run, logits, replaces, cause
):
    host, audit_log = build_revise_host(dense, dense_run)
    token = host.codec.replace if replaces else host.codec.keep
    host.engine.outputs.append(EngineOutput(logits and action.ReviseResult(*logits, b""), [token]))
    with pytest.raises(RequestError, match=cause):
        asyncio.run(
            host.revise_draft(
                RequestContext(), build_policy(host), ReviseRequest(source="a", draft="b")
            )
        )
    assert [entry["outcome"] for entry in audit_log] == ["violation"]


@pytest.mark.parametrize(
    ("new", "second_margin", "status", "code"),
    [
        ("42", 0.5, "edited", None),
        ("42", 1.5, "edit_failed", "unconfirmed"),
        ("48", 0.5, "edit_failed", "no_change"),
    ],
)
def test_an_edit_is_released_only_if_it_changes_the_draft_and_is_then_kept(
    dense, dense_run, new, second_margin, status, code
):
    host, _ = build_revise_host(dense, dense_run)
    codec, text = host.codec, host.chat.encode_text
    script = [codec.replace, *text("48"), codec.separator, *text(new), codec.keep]
    host.engine.outputs += [
        EngineOutput(action.ReviseResult(0.0, 9.0, b""), script),
        EngineOutput(action.ReviseResult(0.0, second_margin, b""), [codec.keep]),
    ]
    response = asyncio.run(
        host.revise_draft(
            RequestContext(), build_policy(host), ReviseRequest(source="6 * 7?", draft="#### 48")
        )
    )
    assert (response.status, response.error and response.error.code) == (status, code)
    assert response.text == ("#### 42" if status == "edited" else None)


@pytest.mark.parametrize("condition", [ALLOW, DENY])
@pytest.mark.parametrize("turns", range(1, 9))
def test_whenever_a_request_is_cancelled_its_spent_grant_has_a_receipt(dense, condition, turns):
    host, audit_log = build_answer_host(dense)
    grant = Grant(version=3, condition=condition, request_sha256="", aud="", exp=0, jti="g")

    async def run():
        context = RequestContext()
        context.task = asyncio.create_task(send_question(host, condition, context, grant))
        for _ in range(turns):
            await asyncio.sleep(0)
        context.interrupt(RequestError("timeout", "") if turns % 2 else None)
        await asyncio.wait([context.task])

    asyncio.run(run())
    assert [(entry["outcome"], entry["grant_id"]) for entry in audit_log] == [
        ("started", "g"),
        ("timeout" if turns % 2 else "cancelled", "g"),
    ]


@pytest.mark.parametrize("gate_result", [None, states.HiddenStateResult(b"\xff" * 256)])
def test_a_screen_that_fails_denies(dense, numbers_screen, gate_result):
    outputs = EngineOutput(gate_result, [9]), EngineOutput(RAISED, [EOS], "", "stop")
    host, audit_log = build_answer_host(dense, *outputs, screens=[{"path": numbers_screen}])
    asyncio.run(send_question(host, ALLOW))
    assert [(v["allow"], v["reason"]) for v in audit_log[0]["verdicts"]] == [
        (True, None),
        (False, "failed:error"),
    ]
    assert isinstance(host.engine.requests[0].gate_params, HiddenStateParams)
    assert host.engine.requests[1].sampling_params["max_tokens"] == 1


def test_a_screen_is_refused_on_another_model_or_frame(
    dense, high_margin_model, numbers_screen, monkeypatch
):
    with pytest.raises(ConfigError, match="another model"):
        build_policy(build_answer_host(high_margin_model, screens=[{"path": numbers_screen}])[0])
    monkeypatch.setattr(PassageScreen, "frame_config", FrameConfig(lead_in="It says"))
    with pytest.raises(ConfigError, match="another chat template or frame"):
        build_policy(build_answer_host(dense, screens=[{"path": numbers_screen}])[0])


def test_a_request_that_is_left_while_a_screen_reads_it_is_logged(dense, numbers_screen):
    host, audit_log = build_answer_host(dense, screens=[{"path": numbers_screen}])

    async def run():
        context = RequestContext()
        context.task = asyncio.create_task(send_question(host, ALLOW, context))
        while not host.engine.requests:
            await asyncio.sleep(0)
        context.interrupt()
        await asyncio.wait([context.task])

    asyncio.run(run())
    assert [(entry["code"], entry["outcome"]) for entry in audit_log] == [
        ("abandoned", "cancelled")
    ]


def test_a_long_turn_holds_few_of_the_engines_sequences_and_a_denied_callers_none(
    dense, numbers_screen
):
    async def start_requests(**fields):
        host, _ = await asyncio.to_thread(
            build_answer_host, dense, screens=[{"path": numbers_screen}], **fields
        )
        long = ", ".join(f"a b {number}" for number in range(200))
        task = asyncio.create_task(send_question(host, question=long))
        await asyncio.wait([task], timeout=0.5)
        task.cancel()
        return [type(request.gate_params) for request in host.engine.requests]

    assert asyncio.run(start_requests()) == [HiddenStateParams] * (INITIAL_CONCURRENCY + 2)
    assert asyncio.run(start_requests(rule="false")) == [EosShiftParams]


def test_a_400_from_the_engine_after_a_grant_is_spent_is_the_servers_fault(dense):
    async def reject_request(request):
        raise RequestError("invalid_request", "The engine cannot follow this schema or grammar.")
        yield

    host, _ = build_answer_host(dense)
    host.engine.run_request = reject_request
    grant = Grant(version=3, condition=ALLOW, request_sha256="", aud="", exp=0, jti="g")
    for sent_grant, code in ((None, "invalid_request"), (grant, "internal_error")):
        with pytest.raises(RequestError, match="cannot follow") as refused:
            asyncio.run(send_question(host, ALLOW, grant=sent_grant))
        assert refused.value.code == code


def test_a_served_head_that_the_bound_does_not_cover_needs_a_gain(dense, monkeypatch):
    async def raise_uncovered(self, eos):
        raise UncoveredHeadError("its output head has a bias")

    monkeypatch.setattr(FakeEngine, "compute_certificate", raise_uncovered)
    with pytest.raises(ConfigError, match=r"has a bias\. Set `gain`"):
        build_answer_host(dense)
    assert not build_answer_host(dense, gain=500)[0].certification.certified


def test_a_new_field_of_a_receipt_is_withheld_until_it_is_listed(dense):
    host, audit_log = build_answer_host(dense, EngineOutput(RAISED, [EOS], "", "stop"))
    asyncio.run(send_question(host, DENY))

    class Grown(AnswerReceipt):
        second_best: str = "the withheld answer"

    assert "withheld" not in views.build_caller_view(Grown(**audit_log[0]), "").model_dump_json()


def test_hosts_need_no_vllm():
    code = "import sys, logitgate.server.hosts.answer, logitgate.server.hosts.revise\n"
    code += "print('vllm' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_no_token_of_a_stream_is_released_before_its_decision_is_on_disk(dense):
    host, audit_log = build_answer_host(dense, EngineOutput(LOWERED, [9], "a"))
    append_receipt, committed, sent = audit_log.append_receipt, asyncio.Event(), []

    async def append_slowly(*entry, **fields):
        await committed.wait()
        await append_receipt(*entry, **fields)

    async def run():
        audit_log.append_receipt = append_slowly
        task = asyncio.create_task(send_question(host, sent=sent, stream=True))
        await asyncio.wait([task], timeout=0.2)
        assert (len(host.engine.requests), sent) == (1, [])
        committed.set()
        while len(sent) < 2:
            await asyncio.sleep(0)
        assert b'"text":"a"' in sent[1]["body"]
        assert audit_log[0]["outcome"] == "started"
        # The fake engine ends its sequence without a finish reason.
        with pytest.raises(RuntimeError, match="without its last event"):
            await task

    asyncio.run(run())
    assert [entry["outcome"] for entry in audit_log] == ["started", "failed"]


def test_nothing_is_generated_for_a_denial_and_nothing_signed_without_a_first_token(dense):
    async def run(host, condition):
        options = RequestOptions(build_policy(host), Permission(parse_condition(condition)))
        async with host.open_request(RequestContext(), options) as gated:
            await gated.judge_request(await host.render_question(GenerateRequest(question="Hi")))
            gated.run_attempt([[1]])
            await gated.commit_receipt("", None, 0)

    for condition, cause in (
        (DENY, "no answer to generate"),
        (ALLOW, "no first token was checked"),
    ):
        host, _ = build_answer_host(dense, EngineOutput(RAISED, [EOS], "", "stop"))
        with pytest.raises(RuntimeError, match=cause):
            asyncio.run(run(host, condition))


def test_a_template_that_refuses_and_a_runs_on_host_that_is_missing_are_named(
    dense, numbers_screen
):
    host, _ = build_answer_host(dense, chat_template="{{ raise_exception('No users.') }}")
    with pytest.raises(RequestError, match="chat template refuses this: No users"):
        asyncio.run(send_question(host))
    with pytest.raises(ConfigError, match="runs_on names b"):
        build_policy(
            build_answer_host(dense, screens=[{"path": numbers_screen, "runs_on": "b"}])[0]
        )


def test_a_revise_host_without_evidence_fails_its_self_test(dense, dense_run):
    host, _ = build_revise_host(dense, dense_run, EngineOutput(None, [EOS]))
    assert asyncio.run(host.run_self_test()) == checks.NO_EVIDENCE


def test_only_the_latest_turns_scores_are_remembered(dense, numbers_screen, monkeypatch):
    monkeypatch.setattr("logitgate.server.policy.score_cache.MAX_CACHED_SCORES", 1)
    host, _ = build_answer_host(dense, screens=[{"path": numbers_screen, "threshold": 1e9}])
    for question in ("one", "two"):
        host.engine.outputs += [
            EngineOutput(states.HiddenStateResult(bytes(256)), [9]),
            EngineOutput(RAISED, [EOS], "", "stop"),
        ]
        asyncio.run(send_question(host, question=question))
    assert len(host.state_reader.score_cache) == 1


def test_a_receipt_as_a_dict_is_what_pydantic_dumps_in_every_version(dense):
    host, _ = build_answer_host(dense, EngineOutput(LOWERED, [9], "a", "length"))
    receipt = asyncio.run(send_question(host, ALLOW))
    for old in (receipt.copy_with(version=version) for version in (1, 2, 3)):
        assert json.dumps(old.to_dict()) == json.dumps(old.model_dump())


def test_a_streams_decision_lingers_only_beside_others_and_for_half_of_a_first_tokens_wait(dense):
    host, _ = build_answer_host(dense)

    async def get_delays(wait):
        with host.track_queue(RequestContext(started=time.monotonic() - wait)) as on_first_token:
            on_first_token()
        async with host.open_receipt(RequestContext()):
            alone = host.max_commit_delay
            async with host.open_receipt(RequestContext()):
                return alone, host.max_commit_delay

    assert asyncio.run(get_delays(60)) == (0, MAX_COMMIT_DELAY)
    assert 0.01 <= asyncio.run(get_delays(0.02))[1] <= MAX_COMMIT_DELAY
