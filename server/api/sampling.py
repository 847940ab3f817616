"""The sampling parameters of each choice, checked before any judge runs or any grant is spent."""

import asyncio
import copy
from typing import Any

from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.inputs import tokens_input

from logitgate.server.api import bounds
from logitgate.server.config import AnswerConfig


class SamplingBuilder:
    """Converts vLLM's request models to `SamplingParams`, with one host's defaults."""

    def __init__(self, config: AnswerConfig, llm: Any, max_tokens_override: int | None) -> None:
        self._llm, self._max_tokens_override = llm, max_tokens_override
        self.is_greedy = "generation_config" not in config.engine
        self._defaults = {"temperature": 0.0} if self.is_greedy else {}
        self._defaults |= llm.model_config.get_diff_sampling_param()
        if config.max_tokens:
            self._defaults["max_tokens"] = config.max_tokens

    async def build_params(
        self, request: Any, max_tokens: int | None, prompts: list[list[int]]
    ) -> list[Any]:
        """Return the parameters of each choice, or raise whatever the engine would."""
        context_length = self._llm.model_config.max_model_len
        choices: list[Any] = []
        for prompt in prompts:
            limit = get_max_tokens(
                context_length, max_tokens, len(prompt), self._defaults, self._max_tokens_override
            )
            params = request.to_sampling_params(limit, self._defaults)
            bounds.fit_logprobs(params, prompts)
            if not choices:
                await self._check_params(params, prompts)
                first = params
            # The check of a grammar selects its backend, so every prompt has the checked one.
            params.structured_outputs = first.structured_outputs
            choices += [_copy_for_choice(params, index) for index in range(params.n)]
        return choices

    async def _check_params(self, params: Any, prompts: list[list[int]]) -> None:
        llm = self._llm
        vocabulary_size = llm.model_config.get_vocab_size()
        if not bounds.is_steered(params):
            bounds.check_sampling_params(params, len(prompts), vocabulary_size)
            speculation = llm.vllm_config.speculative_config
            params.verify(llm.model_config, speculation, None, llm.renderer.tokenizer)
            return

        def process_inputs() -> None:
            """Masks and grammars need all of the engine's checks, which can be slow."""
            bounds.check_sampling_params(params, len(prompts), vocabulary_size)
            llm.input_processor.process_inputs("", tokens_input(prompts[0]), params, ("generate",))

        await asyncio.to_thread(process_inputs)


def _copy_for_choice(params: Any, index: int) -> Any:
    """Seed the choices of one request as vLLM does."""
    if params.n == 1:
        return params
    single = copy.copy(params)
    single.n = 1
    if params.seed is not None:
        single.seed = (params.seed + index + 2**63) % 2**64 - 2**63
    return single
