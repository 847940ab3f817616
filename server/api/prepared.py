"""A request that is ready for the pipeline, and how `/generate` prepares one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from logitgate.gate.protocol.wire import GenerateRequest
from logitgate.server.api.encoders.base import EncoderOptions, ResponseEncoder
from logitgate.server.api.encoders.generate import GenerateEncoder
from logitgate.server.hosts.rendered import RenderedRequest
from logitgate.server.output.parser import ModelParser, OutputParser, ParserOptions

if TYPE_CHECKING:
    from logitgate.gate.chat import ChatTokenizer
    from logitgate.server.hosts.answer import AnswerHost
    from logitgate.server.hosts.gated import GatedRequest


@dataclass(frozen=True)
class PreparedRequest:
    """A rendered request, with the parsers and the encoder of its route."""

    request: RenderedRequest
    encoder: ResponseEncoder
    tokenizer: ChatTokenizer
    create_model_parser: Callable[[int, list[int]], ModelParser] | None = None
    """Takes a choice's index and prompt. None where the output is plain text."""

    def create_parsers(self, gated: GatedRequest, prompts: list[list[int]]) -> list[OutputParser]:
        """Return one for each choice."""
        request, create = self.request, self.create_model_parser
        # A retry starts a new turn.
        prefill = "" if gated.receipt.attempts else request.prefill
        options = ParserOptions(self.tokenizer, gated.policy, gated.options.stream, prefill)
        return [
            OutputParser(index, prompt, create(index, prompt) if create else None, options)
            for index, prompt in enumerate(request.expand_prompts(prompts))
        ]


async def prepare_generate(
    host: AnswerHost, body: GenerateRequest, gated: GatedRequest
) -> PreparedRequest:
    encoder = GenerateEncoder(EncoderOptions(gated.context.id, host.name, body.stream))
    return PreparedRequest(await host.render_question(body), encoder, host.chat)
