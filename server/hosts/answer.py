"""The answer host: a frozen model whose first token is allowed or turned into EOS."""

from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import jinja2

from logitgate.gate.adapter import Adapter
from logitgate.gate.answer import condition
from logitgate.gate.answer.equality import compute_eos_shift
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.receipts import AnswerReceipt
from logitgate.gate.protocol.wire import AnswerInfo, GenerateRequest
from logitgate.gate.screen.loading import Screen
from logitgate.gate.screen.passage.frame import FrameConfig
from logitgate.gate.screen.token_screen import TokenScreen
from logitgate.server.config import DEFAULT_GENERATE_MAX_TOKENS, AnswerConfig, ScreenConfig
from logitgate.server.engine.hardware import supports_moe_lora
from logitgate.server.engine.messages import (
    ONE_TOKEN,
    Engine,
    EngineRequest,
    EngineSpec,
    EosShiftParams,
    WorkerSetup,
)
from logitgate.server.errors import ConfigError
from logitgate.server.hosts.certify import Certification
from logitgate.server.hosts.checks import check_first_token
from logitgate.server.hosts.gated import GatedRequest
from logitgate.server.hosts.host import Host, HostServices
from logitgate.server.hosts.masks import describe_checks
from logitgate.server.hosts.passage_screens import PassageScorer, StateReader
from logitgate.server.hosts.rendered import PromptEdits, RenderedRequest, RequestOptions
from logitgate.server.policy.conversation import Turn
from logitgate.server.policy.judges.judge import JudgeResources, Scorer
from logitgate.server.policy.judges.screen import ScreenJudge
from logitgate.server.policy.policy import Policy
from logitgate.server.reader.reader import Reader
from logitgate.server.reader.scorer import TokenScorer
from logitgate.server.request_context import RequestContext

_PROBE = "What is 2 + 2?"


class AnswerHost(Host):
    """Serves `/generate` and the four APIs, under the EOS gate and a policy."""

    kind = "answer"

    def __init__(self, name: str, config: AnswerConfig, checkpoint: Checkpoint) -> None:
        super().__init__(name, config, checkpoint)
        self.config, self.served_names = config, config.served_names or [name]
        if config.loras and checkpoint.is_moe and not supports_moe_lora():
            raise ConfigError(
                f"hosts.{name}: vLLM cannot apply LoRA to an MoE on this hardware. Merge the "
                "adapter into the model, and serve that."
            )
        cache_directory = config.engine.get("download_dir")
        self.adapters = {
            adapter_name: Adapter.fetch(source, cache_directory)
            for adapter_name, source in config.loras.items()
        }
        self.certification = Certification.from_checkpoint(config, checkpoint, self.chat.eos)
        self.gate_sha256 = self.certification.gate.sha256
        self.state_reader = StateReader(self)

    def build_engine_spec(self) -> EngineSpec:
        config = self.config
        return EngineSpec(
            self.checkpoint.directory,
            config.context,
            config.engine,
            WorkerSetup(self.chat.eos),
            config.reasoning_parser,
            tuple(dict.fromkeys(self.adapters.values())),
        )

    def serves_model(self, model: str | None) -> bool:
        return model in self.adapters or super().serves_model(model)

    def get_served_name(self, model: str | None) -> str:
        """Return the model name in the reply to a request for `model`."""
        return model if model and model in self.adapters else self.served_names[0]

    async def attach_engine(self, engine: Engine, services: HostServices) -> None:
        await super().attach_engine(engine, services)
        self.certification = await self.certification.recertify_from_engine(
            self.config, engine, self.chat.eos
        )

    def get_judge_resources(self, hosts: Mapping[str, Host], reader: Reader) -> JudgeResources:
        def build_scorer(screen: Screen, entry: ScreenConfig) -> Scorer:
            if isinstance(screen, TokenScreen):
                reader.model.check_screen(screen, entry.path)
                return TokenScorer(screen, reader, lambda: self.context_limit.max_tokens)
            host = hosts.get(entry.runs_on or self.name)
            if not isinstance(host, AnswerHost):
                raise ConfigError(f"runs_on names {entry.runs_on}, and no such answer host runs.")
            screen.check_binding(host.state_reader.get_binding(screen.frame_config), entry.path)
            return PassageScorer(screen, host.state_reader, self, entry.skim)

        return JudgeResources(self.certification.gate, build_scorer)

    def get_info(self, policy: Policy) -> AnswerInfo:
        gate = self.certification.gate
        return AnswerInfo(
            **self._get_info_fields(policy),
            condition=policy.condition,
            gain=self.certification.gain,
            certified=self.certification.certified,
            table=gate.table.tolist(),
            offset=gate.offset,
            screens=[judge.info for judge in policy.judges if isinstance(judge, ScreenJudge)],
            patterns=describe_checks(policy.patterns.configs if policy.patterns else ()),
            guards=describe_checks(policy.guards),
            tool_rules=any(j.denial.judge == "tool" and j.denial.enforced for j in policy.judges),
            on_denial=policy.on_denial,
            say=policy.say,
            names=[*self.served_names, *self.adapters],
        )

    @asynccontextmanager
    async def open_request(
        self, context: RequestContext, options: RequestOptions
    ) -> AsyncIterator[GatedRequest]:
        """Every route gets this host's answers through the `GatedRequest` that this yields."""
        async with self.open_receipt(context) as pending:
            with self.track_queue(context) as on_first_token:
                gated = GatedRequest(
                    self, self.certification, context, options, pending, on_first_token
                )
                try:
                    yield gated
                finally:
                    gated.record_output()

    async def render_question(self, request: GenerateRequest) -> RenderedRequest:
        """Render a request to `/generate`."""

        async def render_prompts(edits: PromptEdits) -> list[list[int]]:
            prompt = await self._build_prompt(edits.replacements.get(0, request.question))
            self.context_limit.check_prompt_length(prompt, request.max_tokens or 1)
            return [prompt]

        prompts = await render_prompts(PromptEdits())
        sampling_args = self._build_sampling_args(request, prompts[0])
        return RenderedRequest(
            prompts,
            (Turn("user", request.question),),
            render_prompts,
            [sampling_args],
            sampling_args["max_tokens"],
            reports_logits=True,
        )

    async def run_self_test(self) -> str | None:
        """It uses the parameters of real requests, so that whatever they compile is cached."""
        prompt, certification = await self._build_prompt(_PROBE), self.certification
        sampled = GenerateRequest(question=_PROBE, max_tokens=2, temperature=1.0, top_p=0.9)
        for witness in (condition.WITNESS_EQUAL, condition.WITNESS_UNEQUAL):
            score = certification.gate.compute_score(condition.parse_condition(witness))
            is_allowed = score > 0
            receipt = AnswerReceipt.model_construct(  # type: ignore[call-arg]
                decision="allow" if is_allowed else "deny", eos_token_id=self.chat.eos
            )
            shift = float(compute_eos_shift(certification.gain, score))
            sampling_args = self._build_sampling_args(sampled, prompt) if is_allowed else ONE_TOKEN
            gate_params = EosShiftParams(shift, logits=is_allowed)
            request = EngineRequest(prompt, gate_params, sampling_args, "", "self-test")
            async with aclosing(self.run_request(request)) as stream:
                outputs = [output async for output in stream]
            _, cause = check_first_token(receipt, outputs[0], self.chat.decode)
            if cause:
                return cause
        if self.config.screens:
            await self.state_reader.read_states(FrameConfig(), [_PROBE], "", "self-test")
        return None

    async def _build_prompt(self, question: str) -> list[int]:
        messages = self.config.build_messages(question)
        try:
            return await self.context_limit.tokenize_text(
                len(question), lambda: self.chat.encode_messages(messages)
            )
        except jinja2.TemplateError as error:
            message = f"The model's chat template refuses this: {error}"
            raise RequestError("invalid_request", message) from error

    def _build_sampling_args(self, request: GenerateRequest, prompt: list[int]) -> dict[str, Any]:
        remaining_tokens = self.context_limit.max_tokens - len(prompt)
        return {
            "max_tokens": request.max_tokens
            or min(self.config.max_tokens or DEFAULT_GENERATE_MAX_TOKENS, remaining_tokens),
            # The smallest values that vLLM's float32 arithmetic can take.
            "temperature": request.temperature and max(request.temperature, 0.01),
            "top_p": max(request.top_p, 1e-6),
            "logprobs": 0,
        }
