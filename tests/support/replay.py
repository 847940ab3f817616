"""The real handlers, parsers and pipeline of a host, on an engine that replays given tokens."""

import json
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from tokenizers.decoders import DecodeStream
from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.logprobs import Logprob
from vllm.renderers import renderer_from_config

from logitgate.gate.answer.bound import PromptCertificate
from logitgate.gate.answer.boundary import EosResult
from logitgate.gate.checkpoint import Checkpoint
from logitgate.server.api.handlers import Handlers
from logitgate.server.audit.signer import ReceiptSigner
from logitgate.server.auth.grants import Permission
from logitgate.server.config import AnswerConfig
from logitgate.server.engine.messages import EngineOutput
from logitgate.server.hosts.answer import AnswerHost
from logitgate.server.hosts.host import HostServices
from logitgate.server.hosts.rendered import RequestOptions
from logitgate.server.http.pipeline import run_pipeline
from logitgate.server.http.writer import ReplyWriter
from logitgate.server.metrics import Metrics
from logitgate.server.request_context import RequestContext
from tests.unit.test_hosts import FakeAuditLog, build_policy

_EOS_LOWERED = EosResult(1.0, -500.0, 9, 5.0, 4.0, "", True)


class ReplayEngine:
    """Yields `chunks` of token ids, and detokenizes them as vLLM does."""

    dtype, context, max_sequences, health_error = "float32", 4096, 8, None

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.chunks, self.finish_reason, self.last_request = [], "stop", None

    async def compute_certificate(self, eos):
        return PromptCertificate(100.0, 100.0)

    async def pause_for_batch(self):
        pass

    async def run_request(self, request):
        self.last_request, params = request, request.sampling_params
        stream = DecodeStream(skip_special_tokens=params.skip_special_tokens)
        backend = self._tokenizer.backend_tokenizer
        for index, token_ids in enumerate(self.chunks):
            finish_reason = self.finish_reason if index == len(self.chunks) - 1 else None
            visible_ids = token_ids[:-1] if finish_reason == "stop" else token_ids
            text = "".join(stream.step(backend, token_id) or "" for token_id in visible_ids)
            output = EngineOutput(None if index else _EOS_LOWERED, token_ids, text, finish_reason)
            if params.logprobs is not None:
                logprobs = [{id_: Logprob(-1.0, 1, backend.decode([id_]))} for id_ in token_ids]
                output = output._replace(logprobs=logprobs)
            yield output


@cache
def load_frontend(directory):
    """Return the parts of vLLM's `AsyncLLM` that `Handlers` reads. Grammars are not compiled."""
    model_config = ModelConfig(str(directory), max_model_len=4096, dtype="float32")
    vllm_config = VllmConfig(model_config=model_config, device_config=DeviceConfig("cpu"))
    return SimpleNamespace(
        model_config=model_config,
        vllm_config=vllm_config,
        renderer=renderer_from_config(vllm_config),
        input_processor=SimpleNamespace(process_inputs=lambda *_: None),
    )


class ReplayHost:
    """An answer host whose model writes the tokens that a test gives it."""

    async def start(self, directory, **settings):
        config = AnswerConfig(kind="answer", model=str(directory), **settings)
        self.llm = load_frontend(directory)
        self.tokenizer = self.llm.renderer.tokenizer
        self.engine = ReplayEngine(self.tokenizer)
        self.host = AnswerHost("a", config, Checkpoint.fetch(config.model))
        signer = ReceiptSigner(Ed25519PrivateKey.generate(), FakeAuditLog())
        await self.host.attach_engine(
            self.engine, HostServices(signer, Metrics(), lambda: False, None)
        )
        self.handlers, self._policy = Handlers(self.host, self.llm), build_policy(self.host)
        return self

    def encode(self, pieces):
        """Tokenize each of `pieces` separately, so that a token boundary follows each."""
        return [token_id for piece in pieces for token_id in self.host.chat.encode(piece)]

    async def send(self, path, body, token_ids, finish_reason="stop", chunk_size=1):
        """Return the reply, or the events of a stream, and the full receipt."""
        if finish_reason == "stop" and token_ids[-1] not in self.stop_token_ids:
            token_ids = [*token_ids, self.host.chat.eos]
        starts = range(0, len(token_ids), chunk_size)
        self.engine.chunks = [token_ids[start : start + chunk_size] for start in starts]
        self.engine.finish_reason, parts = finish_reason, []

        async def send_message(message):
            parts.append(message.get("body", b""))

        context = RequestContext(path, body=json.loads(json.dumps(body)))
        request = self.handlers.parse_body(context)
        options = RequestOptions(self._policy, Permission(None, None))
        options = replace(options, stream=bool(request.stream))
        async with self.host.open_request(context, options) as gated:
            prepared = await self.handlers.prepare_request(request, gated)
            await run_pipeline(gated, prepared, ReplyWriter(gated, prepared.encoder, send_message))
        data = b"".join(parts)
        if not request.stream:
            return json.loads(data), gated.receipt
        lines = [line for line in data.split(b"\n") if line.startswith(b"data: {")]
        return [json.loads(line.removeprefix(b"data: ")) for line in lines], gated.receipt

    stop_token_ids = ()
    """Tokens other than EOS that end an output."""
