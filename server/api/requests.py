"""Validate a JSON body as one of vLLM's request models."""

from collections.abc import Mapping
from typing import Any

from vllm.entrypoints.anthropic.protocol import (
    AnthropicCountTokensRequest,
    AnthropicMessagesRequest,
)
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.tokenize.protocol import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)

from logitgate.gate.protocol import wire
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.api import content
from logitgate.server.api.fields import ROUTE_FIELDS
from logitgate.server.api.paths import GENERATION_PATHS
from logitgate.server.api.responses_request import ResponsesRequest
from logitgate.server.api.validation import translate_vllm_errors, validate_request
from logitgate.server.hosts.answer import AnswerHost

REQUEST_MODELS = {
    wire.CHAT_PATH: ChatCompletionRequest,
    wire.COMPLETIONS_PATH: CompletionRequest,
    wire.RESPONSES_PATH: ResponsesRequest,
    wire.MESSAGES_PATH: AnthropicMessagesRequest,
    wire.COUNT_PATH: AnthropicCountTokensRequest,
    wire.TOKENIZE_PATH: TokenizeCompletionRequest,
    wire.DETOKENIZE_PATH: DetokenizeRequest,
}
_MAX_TOKENS_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
"""In order of precedence."""


def parse_request(host: AnswerHost, path: str, body: Mapping[str, Any], is_greedy: bool) -> Any:
    """`is_greedy` says that the host's default temperature is 0."""
    fields = content.sanitize_body(ROUTE_FIELDS[path].select_accepted(body))
    if unknown := ROUTE_FIELDS[path].find_unknown(body):
        host.services.metrics.dropped_fields.labels(path).inc(len(unknown))
    if isinstance(fields.get("messages"), list):
        fields["messages"] = list(map(_remove_empty_fields, fields["messages"]))
    if path in GENERATION_PATHS:
        _adjust_fields(host, fields, is_greedy)
    model = REQUEST_MODELS[path]
    if path == wire.TOKENIZE_PATH and "messages" in fields:
        model = TokenizeChatRequest
    with translate_vllm_errors():
        return validate_request(model, fields | {"model": host.get_served_name(body.get("model"))})


def get_max_tokens_field(request: Any) -> int | None:
    values = map(vars(request).get, _MAX_TOKENS_FIELDS)
    return next((value for value in values if value is not None), None)


def demands_format(body: Mapping[str, Any]) -> bool:
    """Return whether the request asks for JSON, a schema or a grammar."""
    sections = [body.get("text"), body.get("output_config")]
    formats = [section.get("format") for section in sections if isinstance(section, dict)]
    return bool(body.get("structured_outputs")) or any(
        isinstance(output_format, dict) and output_format.get("type") != "text"
        for output_format in (body.get("response_format"), *formats)
    )


def _adjust_fields(host: AnswerHost, fields: dict[str, Any], is_greedy: bool) -> None:
    """Change the values that clients send and vLLM would refuse."""
    if "tools" in fields and not host.config.tool_parser and fields.get("tool_choice") != "none":
        message = f"tools: the host {host.name} has no tool_parser. Its operator can name one."
        raise RequestError("invalid_request", message)
    for name in _MAX_TOKENS_FIELDS:
        if isinstance(fields.get(name), int):
            fields[name] = min(fields[name], host.context_limit.max_tokens)
    if fields.get("top_p") == 0:
        fields["top_p"] = 1e-6
    if is_greedy and fields.get("n", 1) != 1:
        # Greedy choices would all be the same.
        fields.setdefault("temperature", 1.0)


def _remove_empty_fields(message: dict[str, Any]) -> dict[str, Any]:
    """An SDK's own reply, sent back as a turn, has nulls that vLLM's models refuse."""
    fields = {name: value for name, value in message.items() if value is not None and value != []}
    return {"content": ""} | fields
