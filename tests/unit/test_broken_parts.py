"""Guards against faults of vLLM and of the server itself, which stand-ins have to cause."""

import asyncio
import importlib
import logging
import signal
from contextlib import closing, contextmanager
from types import SimpleNamespace as Fake
from unittest.mock import MagicMock

import pydantic
import pytest
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.wire import CHAT_PATH
from logitgate.server import cli
from logitgate.server.api import handlers
from logitgate.server.api.encoders.base import EncoderOptions
from logitgate.server.api.encoders.chat import ChatEncoder
from logitgate.server.api.validation import translate_vllm_errors
from logitgate.server.config import AnswerConfig, Config
from logitgate.server.errors import ConfigError
from logitgate.server.http.middleware import RequestMiddleware, _has_allowed_origin
from logitgate.server.output.segments import ChoiceEnd, ChoiceStart
from logitgate.server.peers import PeerFrontends
from logitgate.server.policy.check import build_offline_policies
from logitgate.server.policy.conversation import Turn
from logitgate.server.policy.judges.judge import PolicyInput
from logitgate.server.process.launch import ServerProcess
from logitgate.server.request_context import Caller
from logitgate.server.service import Service
from tests.support.servers import make_answer_config


def test_a_prompt_that_the_gates_renderer_did_not_make_is_not_run():
    async def render_elsewhere(_):
        return [], [{"prompt_token_ids": [1]}]

    online_renderer = MagicMock(render_chat=render_elsewhere, renderer=Fake(rendered=None))
    with pytest.raises(RequestError, match="own renderer"):
        asyncio.run(handlers._render_request(CHAT_PATH, None, online_renderer))


def test_a_request_that_vllm_refuses_to_render_is_the_callers_fault():
    async def reject_request(_):
        return create_error_response("It has no such turn.")

    with pytest.raises(RequestError, match="no such turn") as rejected:
        asyncio.run(
            handlers._render_request(CHAT_PATH, None, MagicMock(render_chat=reject_request))
        )
    assert rejected.value.code == "invalid_request"


def test_a_request_that_a_handler_cannot_convert_is_the_callers_fault():
    with pytest.raises(RequestError, match="integer") as rejected, translate_vllm_errors():
        pydantic.create_model("Request", n=int)(n="two")
    assert rejected.value.code == "invalid_request"


def test_metrics_are_refused_while_a_process_is_missing(tmp_path):
    with pytest.raises(RequestError, match="Not all"):
        asyncio.run(PeerFrontends(tmp_path, 0, 2).collect_metrics())


@contextmanager
def run_failing_app(tmp_path, error):
    """Yields a function that sends a request to an app that raises, and returns what is sent."""

    async def app(*_):
        raise error

    async def run(host=b"localhost"):
        sent = []

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "path": "/info", "method": "GET", "headers": [(b"host", host)]}
        await RequestMiddleware(app, service)(scope, asyncio.Future, send)
        return sent

    service = Service(
        Config(hosts={"a": make_answer_config("m")}).model_copy(update={"state_dir": tmp_path})
    )
    with closing(service.audit_log):
        yield lambda *more: asyncio.run(run(*more))


def test_an_unexpected_error_is_logged_and_its_words_stay_there(tmp_path, caplog):
    with run_failing_app(tmp_path, KeyError("a secret")) as call, caplog.at_level(logging.ERROR):
        start, body = call()
        assert (start["status"], b"secret" in body["body"]) == (500, False)
        assert "a secret" in caplog.text
        assert call(b"[::1")[0]["status"] == 403


def test_a_caller_who_has_left_gets_nothing_and_a_foreign_cancellation_goes_on(tmp_path):
    with run_failing_app(tmp_path, ClientDisconnect()) as call:
        assert call() == []
    with (
        run_failing_app(tmp_path, asyncio.CancelledError()) as call,
        pytest.raises(asyncio.CancelledError),
    ):
        call()


def test_a_keyless_server_lets_in_only_the_origins_that_it_lists():
    config = Config(hosts={"a": make_answer_config("m")}, cors={"origins": ["https://app.example"]})
    for origin, known in (("https://app.example", True), ("https://other.example", False)):
        headers = Headers({"host": "localhost", "origin": origin})
        assert _has_allowed_origin(headers, config) == known


def test_an_unknown_tool_parser_is_named(dense):
    config = AnswerConfig(kind="answer", model=str(dense), tool_parser="nonesuch")
    host = Fake(name="a", config=config, chat=None, context_limit=None)
    with pytest.raises(ConfigError, match=r"hosts\.a: .*nonesuch"):
        handlers.Handlers(host, MagicMock())


def test_a_choice_that_has_ended_does_not_end_again_when_another_is_withheld():
    options = EncoderOptions("id", "model", stream=True, choice_count=2, choices_per_prompt=2)
    encoder = ChatEncoder(options, ChatCompletionRequest(messages=[]), "assistant", ())
    encoder.add_segments([ChoiceStart(0), ChoiceStart(1), ChoiceEnd(0)])
    (event,) = encoder.add_denial("", [1], 0)
    assert [choice["index"] for choice in event["choices"]] == [1]


def test_a_child_that_does_not_stop_is_killed(tmp_path, monkeypatch):
    child = ServerProcess(["sleep", "60"], 0, tmp_path / "log", {})
    wait = child.process.wait
    monkeypatch.setattr(child.process, "terminate", lambda: None)
    monkeypatch.setattr(child.process, "wait", lambda timeout=None: wait(timeout and 0))
    child.stop()
    assert child.process.returncode == -signal.SIGKILL


def test_a_command_whose_extra_is_missing_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(cli, "app", lambda prog_name: importlib.import_module("nonesuch"))
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert "needs nonesuch" in capsys.readouterr().err


def test_a_policy_that_was_only_checked_denies(numbers_screen):
    config = Config(hosts={"a": make_answer_config("m", screens=[{"path": str(numbers_screen)}])})
    case = PolicyInput(Caller("c"), conversation=(Turn("user", "1 2 3"),))
    (finding,) = asyncio.run(build_offline_policies(config)["a"].evaluate_stage("request", case))
    assert finding.verdict.reason == "failed:error"
