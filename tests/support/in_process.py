"""The whole HTTP server in a thread, with a real audit log, on an engine that writes a script."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import httpx
import uvicorn

from logitgate.clients.verification.records import parse_record
from logitgate.clients.verification.verifier import Verifier
from logitgate.gate.answer.boundary import EosResult
from logitgate.gate.answer.equality import ConditionGate
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.protocol import keys
from logitgate.server.api.handlers import Handlers
from logitgate.server.calls.commit import CallServices
from logitgate.server.calls.retry import NOT_RUN
from logitgate.server.config import Config
from logitgate.server.engine.messages import EngineOutput
from logitgate.server.hosts.answer import AnswerHost
from logitgate.server.hosts.host import HostServices
from logitgate.server.http.app import create_app
from logitgate.server.policy.check import build_offline_policies
from logitgate.server.service import Service
from tests.support import apis
from tests.support.replay import ReplayEngine, load_frontend
from tests.support.servers import parse_response, wait_until

ROLES = {"agent": "caller", "other": "caller", "manager": "approver", "inspector": "auditor"}


def format_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class AttemptEngine(ReplayEngine):
    """Writes `scripts[n]` in a request's attempt `n`, and the last script after that."""

    def __init__(self, tokenizer, chat):
        super().__init__(tokenizer)
        self._chat = chat
        self.scripts, self.requests = [], []
        self.faulty_attempt = None

    @property
    def prompts(self):
        return [self._tokenizer.decode(request.prompt) for request in self.requests]

    async def run_request(self, request):
        self.requests.append(request)
        turns = self._tokenizer.decode(request.prompt).split("<|im_start|>assistant")
        attempt_index = sum(NOT_RUN in turn for turn in turns)
        script = self.scripts[min(attempt_index, len(self.scripts) - 1)]
        whole = [*self._chat.encode(script), self._chat.eos]
        token_ids = whole[: request.sampling_params.max_tokens]
        gated_logit = 1.0 + request.gate_params.amount
        is_sound = attempt_index != self.faulty_attempt
        result = EosResult(1.0, gated_logit, token_ids[0], 5.0, 4.0, "", is_sound)
        is_stream = request.sampling_params.output_kind.name == "DELTA"
        chunks = [[token_id] for token_id in token_ids] if is_stream else [token_ids]
        for index, chunk in enumerate(chunks):
            is_last = index == len(chunks) - 1
            reason = ("stop" if token_ids == whole else "length") if is_last else None
            text = self._tokenizer.decode(chunk[:-1] if reason == "stop" else chunk)
            yield EngineOutput(None if index else result, chunk, text, reason)


class InProcessServer:
    """One replica with the answer host `a`, and a key for each name in `ROLES`."""

    def __init__(self, config, port):
        self.service, self.url = Service(config), f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.threads = ThreadPoolExecutor(50)

    async def attach_host(self):
        service, config = self.service, self.service.config.hosts["a"]
        self.loop, llm = asyncio.get_running_loop(), load_frontend(config.model)
        host = AnswerHost("a", config, Checkpoint.fetch(config.model))
        self.engine = AttemptEngine(llm.renderer.tokenizer, host.chat)
        calls = CallServices(service.audit_log, service.approvals)
        services = HostServices(service.signer, service.metrics, lambda: False, calls)
        await host.attach_engine(self.engine, services)
        service.hosts, service.handlers["a"] = [host], Handlers(host, llm)
        policies = build_offline_policies(service.config)
        service.apply_snapshot(replace(service.snapshot, policies=policies))
        service.serving = True

    def send(self, method, path, caller, body=None):
        key = f"the-key-of-the-caller-{caller}" if caller in ROLES else caller
        headers = {"Authorization": f"Bearer {key}"}
        return self.http.request(method, path, json=body, headers=headers)

    def ask(self, path=apis.CHAT, caller="agent", **fields):
        tools = apis.build_tool_fields(path, "refund", "find")
        body = apis.build_body(path, "Hi", "a", tokens=600, **tools) | fields
        return self.send("POST", path, caller, body)

    def start_waiting(self, *args, **fields):
        """Return the future of a request, once its reply waits for a person."""
        count = self.get_metric("waiting_replies")
        future = self.threads.submit(self.ask, *args, **fields)
        wait_until(lambda: self.get_metric("waiting_replies") > count or future.done())
        assert not future.done(), future.result().text
        return future

    def list_pending(self):
        return parse_response(self.send("GET", "/approvals", "manager"))["approvals"]

    def decide(self, approval, caller="manager", **answer):
        return self.send("POST", f"/approvals/{approval['id']}", caller, {"approve": True} | answer)

    def get_metric(self, name, **labels):
        samples = [sample for family in self.service.metrics.collect() for sample in family.samples]
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"logitgate_{name}" and labels.items() <= sample.labels.items()
        )

    def get_verified_receipt(self, response):
        """Return the full receipt, after `verify` has accepted it and the caller's reply."""
        path = f"/receipts/{response.headers['X-Request-Id']}"
        full = parse_response(self.send("GET", path, "inspector"))
        key = keys.load_public(self.service.config.state_dir / "receipts.pub")
        verifier = Verifier([key], ConditionGate.load())
        reply = parse_response(response) if response.is_success else response.json()
        for value in (reply, full):
            assert not verifier.find_problems(parse_record("", value))
        return full


@contextmanager
def serve_in_process(directory, model, host, agent=None, **settings):
    """`host` and `agent` are settings of the host `a` and of the caller `agent`."""
    callers = {
        name: {"key": f"the-key-of-the-caller-{name}", "role": role} for name, role in ROLES.items()
    }
    callers["agent"] |= agent or {}
    host = {"kind": "answer", "model": str(model), "tool_parser": "hermes"} | host
    config = Config(hosts={"a": host}, callers=callers, state_dir=directory, **settings)
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    server = InProcessServer(config, listener.getsockname()[1])
    app = create_app(server.service)
    http = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))

    async def serve():
        try:
            await server.attach_host()
            await http.serve([listener])
        finally:
            await server.service.close()

    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    try:
        wait_until(lambda: http.started or not thread.is_alive(), timeout=300)
        assert http.started
        yield server
    finally:
        if http.started:
            server.loop.call_soon_threadsafe(server.service.approvals.stop_waits)
        server.threads.shutdown()
        server.http.close()
        http.should_exit = True
        thread.join()
        listener.close()
