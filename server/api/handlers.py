"""The four APIs of one host: from a JSON body to a request that is ready for the pipeline."""

import asyncio
import copy
import inspect
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.tokenize.serving import ServingTokenization
from vllm.renderers.online_renderer import OnlineRenderer

from logitgate.gate.protocol import wire
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.api import bounds
from logitgate.server.api.encoders.base import EncoderOptions, ResponseEncoder
from logitgate.server.api.encoders.chat import ChatEncoder
from logitgate.server.api.encoders.completions import CompletionsEncoder
from logitgate.server.api.encoders.messages import MessagesEncoder
from logitgate.server.api.encoders.responses import ResponsesEncoder
from logitgate.server.api.model_parser import ParserSetup
from logitgate.server.api.parsers import HostParsers
from logitgate.server.api.prepared import PreparedRequest
from logitgate.server.api.renderer import RenderOptions, RequestRenderer
from logitgate.server.api.requests import demands_format, get_max_tokens_field, parse_request
from logitgate.server.api.sampling import SamplingBuilder
from logitgate.server.api.token_cache import TokenCache
from logitgate.server.api.turns import find_qualified_names, qualify_calls
from logitgate.server.api.validation import to_request_error, translate_vllm_errors
from logitgate.server.engine.context import is_short_text
from logitgate.server.engine.messages import Engine, EngineRequest, EosShiftParams
from logitgate.server.errors import ConfigError
from logitgate.server.hosts.answer import AnswerHost
from logitgate.server.hosts.gated import GatedRequest
from logitgate.server.hosts.rendered import RenderedRequest
from logitgate.server.request_context import RequestContext

_WARMUP_BODY = {
    "messages": [{"role": "user", "content": "Hi"}],
    "max_tokens": 1,
    "logprobs": True,
    "response_format": {"type": "json_object"},
}


class _AnyModel(OpenAIServingModels):  # type: ignore[misc]
    """The host has already been found by its name, and the gate applies any adapter."""

    def is_base_model(self, model_name: str) -> bool:
        return True


class Handlers:
    """Uses vLLM's request models, their conversions and its parsers. It never calls the engine."""

    def __init__(self, host: AnswerHost, llm: Any) -> None:
        self._host, config = host, host.config
        self._stock_renderer, self._cache = llm.renderer, TokenCache(host.chat)
        # Without a reasoning parser, a model's reasoning would be part of its answer.
        variables: Mapping[str, Any] = {} if config.reasoning_parser else {"enable_thinking": False}
        if config.chat_template_kwargs is not None:
            variables = config.chat_template_kwargs
        # It has no `generate`, so that no handler of vLLM's can bypass the gate.
        shared = ("model_config", "vllm_config", "renderer", "input_processor")
        client = SimpleNamespace(**{name: getattr(llm, name) for name in shared})
        self._arguments = config.api.model_dump(exclude_none=True) | {
            "model_config": llm.model_config,
            "renderer": llm.renderer,
            "engine_client": client,
            "models": _AnyModel(client, [BaseModelPath(name=host.name, model_path=host.name)]),
            "request_logger": None,
            "response_role": "assistant",
            "chat_template": config.chat_template,
            "default_chat_template_kwargs": variables,
            "enable_auto_tools": bool(config.tool_parser),
            "tool_parser": config.tool_parser,
            "reasoning_parser": config.reasoning_parser or "",
        }
        try:
            self._online_renderer = self._construct(OnlineRenderer)
        except (KeyError, TypeError) as error:
            raise ConfigError(f"hosts.{host.name}: {error}") from error
        self._parsers = HostParsers(host, self._online_renderer)
        self._messages = self._construct(AnthropicServingMessages, self._online_renderer)
        self._messages.online_renderer = self._bind_renderer(RenderOptions(0))
        self._sampling = SamplingBuilder(config, llm, self._messages.override_max_tokens)

    def parse_body(self, context: RequestContext) -> Any:
        """Return vLLM's model of the request's body."""
        return parse_request(self._host, context.route, context.body, self._sampling.is_greedy)

    async def prepare_request(self, request: Any, gated: GatedRequest) -> PreparedRequest:
        context = gated.context
        options = RenderOptions(
            context.body_size or 0, gated.derive_salt, reads_turns=gated.policy.reads_turns
        )
        with translate_vllm_errors():
            return await self._prepare_request(context, request, options)

    async def count_tokens(self, context: RequestContext, request: Any) -> bytes:
        """Return the JSON reply of a route that runs no model."""
        with translate_vllm_errors():
            coroutine = self._count_tokens(context, request)
            if is_short_text(context.body_size or 0):
                return await coroutine
            # vLLM's handler does not yield while it converts the tokens.
            return await asyncio.to_thread(asyncio.run, coroutine)

    async def warm_up(self, engine: Engine) -> None:
        """Compile the template and a grammar, so that no caller waits for that."""
        context = RequestContext(wire.CHAT_PATH, body=_WARMUP_BODY)
        prepared = await self._prepare_request(
            context, self.parse_body(context), RenderOptions(0, derive_salt=str)
        )
        (prompt,), (params,) = prepared.request.prompts, prepared.request.sampling_params
        request = EngineRequest(prompt, EosShiftParams(0.0, steered=True), params, "", "self-test")
        async with aclosing(engine.run_request(request)) as outputs:
            async for _ in outputs:
                pass

    async def _prepare_request(
        self, context: RequestContext, request: Any, options: RenderOptions
    ) -> PreparedRequest:
        path, online_renderer = context.route, self._bind_renderer(options)
        if path == wire.MESSAGES_PATH:
            request = await self._convert_messages_request(request)
        rendered = await _render_request(path, request, online_renderer)
        setup = None
        if path != wire.COMPLETIONS_PATH:
            names = find_qualified_names(request) if path == wire.RESPONSES_PATH else {}
            if names:
                rendered = replace(
                    rendered, conversation=qualify_calls(rendered.conversation, names)
                )
            variables = online_renderer.effective_chat_template_kwargs(request)
            counts_reasoning = bool(self._host.config.reasoning_parser) and (
                path != wire.MESSAGES_PATH
            )
            setup = self._parsers.build_setup(
                request, rendered, variables, names, counts_reasoning=counts_reasoning
            )
        max_tokens = get_max_tokens_field(request)
        params = await self._sampling.build_params(request, max_tokens, rendered.prompts)
        rendered = replace(
            rendered,
            sampling_params=params,
            max_tokens=max(choice.max_tokens for choice in params),
            is_steered=bounds.is_steered(params[0]),
        )
        if setup and self._host.config.reasoning_parser and rendered.is_steered:
            arguments = _build_reasoning_arguments(setup, rendered.prompts[0], variables)
            rendered = replace(rendered, generate_kwargs=arguments)
        encoder = self._create_encoder(context, request, rendered, online_renderer.renderer)
        create_parser = partial(self._parsers.model_parser_class, setup) if setup else None
        return PreparedRequest(rendered, encoder, self._host.chat, create_parser)

    def _create_encoder(
        self,
        context: RequestContext,
        request: Any,
        rendered: RenderedRequest,
        renderer: RequestRenderer,
    ) -> ResponseEncoder:
        path, config = context.route, self._host.config
        has_parser = path != wire.COMPLETIONS_PATH and bool(self._online_renderer.parser)
        tokens_as_ids = getattr(request, "return_tokens_as_token_ids", None)
        if tokens_as_ids is None:
            tokens_as_ids = config.api.return_tokens_as_token_ids
        options = EncoderOptions(
            context.id,
            request.model,
            bool(request.stream),
            choice_count=len(rendered.sampling_params),
            choices_per_prompt=len(rendered.sampling_params) // len(rendered.prompts),
            fingerprint=self._messages.system_fingerprint,
            has_format=demands_format(context.body),
            reports_cache=config.api.enable_prompt_tokens_details,
            reports_reasoning=has_parser and bool(config.reasoning_parser),
            hides_tokens=has_parser and not request.include_reasoning,
            tokens_as_ids=tokens_as_ids,
            decode_tokens=self._host.chat.decode,
        )
        match path:
            case wire.COMPLETIONS_PATH:
                return CompletionsEncoder(options, request, renderer.echo_texts)
            case wire.RESPONSES_PATH:
                return ResponsesEncoder(options, request, rendered.sampling_params[0])
            case wire.MESSAGES_PATH:
                return MessagesEncoder(options)
        role = self._messages.get_chat_request_role(request)
        echoes = request.echo and request.messages[-1]["role"] == role
        return ChatEncoder(options, request, role, renderer.echo_texts if echoes else ())

    async def _count_tokens(self, context: RequestContext, request: Any) -> bytes:
        # Tokens can be decoded, and a caller who is denied an answer must not read the system turn.
        is_count = context.route == wire.COUNT_PATH
        online_renderer = self._bind_renderer(RenderOptions(0, adds_system=is_count))
        if is_count:
            request = await self._convert_messages_request(request)
            (prompt,) = (await _render_request(wire.CHAT_PATH, request, online_renderer)).prompts
            template = b'{"input_tokens":%d,"context_management":{"original_input_tokens":%d}}'
            return template % (len(prompt), len(prompt))
        handler = self._construct(ServingTokenization, online_renderer)
        if context.route == wire.TOKENIZE_PATH:
            result = await handler.create_tokenize(request, None)
        else:
            self._stock_renderer.validate_token_ids(request.tokens, parameter="tokens")
            result = await handler.create_detokenize(request, None)
        if isinstance(result, ErrorResponse):
            raise to_request_error(result)
        return bytes(result.model_dump_json(), "utf-8")

    async def _convert_messages_request(self, request: Any) -> Any:
        """Return the chat request that is equivalent to one of Anthropic's."""
        effort = "none"
        if request.thinking and request.thinking.type == "disabled":
            effort = await self._messages._get_disabled_thinking_effort()
        chat_request = self._messages.to_chat_completion_request(
            request,
            merge_inline_system=self._messages._merge_inline_system,
            disabled_thinking_effort=effort,
        )
        last = chat_request.messages[-1] if chat_request.messages else {}
        if last.get("role") == "assistant" and last.get("content") and not last.get("tool_calls"):
            # Anthropic's API continues a last turn of the assistant.
            chat_request.continue_final_message, chat_request.add_generation_prompt = True, False
        return chat_request

    def _bind_renderer(self, options: RenderOptions) -> Any:
        """Return a copy of vLLM's `OnlineRenderer` that renders with a new `RequestRenderer`."""
        bound = copy.copy(self._online_renderer)
        bound.renderer = RequestRenderer(self._stock_renderer, self._host, self._cache, options)
        return bound

    def _construct(self, handler_class: Any, online_renderer: Any = None) -> Any:
        arguments = self._arguments | {"online_renderer": online_renderer}
        names = inspect.signature(handler_class).parameters.keys() & arguments.keys()
        return handler_class(**{name: arguments[name] for name in names})


async def _render_request(path: str, request: Any, online_renderer: Any) -> RenderedRequest:
    render = {
        wire.COMPLETIONS_PATH: online_renderer.render_completion,
        wire.RESPONSES_PATH: online_renderer.render_responses,
    }.get(path, online_renderer.render_chat)
    result = await render(request)
    if isinstance(result, ErrorResponse):
        raise to_request_error(result)
    renderer: RequestRenderer = online_renderer.renderer
    if not renderer.rendered:
        raise RequestError("invalid_request", "This model's own renderer is not supported.")
    return renderer.rendered


def _build_reasoning_arguments(
    setup: ParserSetup, prompt: list[int], variables: Mapping[str, Any]
) -> dict[str, Any]:
    """The engine applies a grammar only after the reasoning, and must know where that ends."""
    arguments = {"reasoning_parser_kwargs": {"chat_template_kwargs": variables}}
    if resolve := getattr(setup.request, "resolve_reasoning_ended", None):
        arguments["reasoning_ended"] = resolve(setup.create_parser(), prompt)
    return arguments
