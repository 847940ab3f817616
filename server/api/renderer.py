"""Render a request's prompt as vLLM does, but with chat markers in a caller's text left as text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.inputs import tokens_input
from vllm.renderers.chat_utils import parse_chat_messages
from vllm.renderers.hf import resolve_chat_template_content_format, safe_apply_chat_template

from logitgate.server.api import content
from logitgate.server.api.token_cache import TokenCache
from logitgate.server.api.turns import ROLES, build_turn, get_message_text
from logitgate.server.engine.context import is_short_text, offload_if_large
from logitgate.server.engine.tokenizer_modes import BuiltinFormatTokenizer
from logitgate.server.hosts.answer import AnswerHost
from logitgate.server.hosts.rendered import PromptEdits, RenderedRequest
from logitgate.server.policy.conversation import OfferedTool, Turn

type Message = dict[str, Any]

_PROMPT_OVERHEAD = 256
"""What any prompt costs to render, in characters."""


@dataclass(frozen=True)
class RenderOptions:
    """How one request is rendered."""

    body_size: int
    derive_salt: Callable[[str], str] | None = None
    """None where tokens are only counted, so that the prompt need not fit the context."""
    adds_system: bool = True
    """Whether a conversation without a system turn gets the host's."""
    reads_turns: bool = False
    """Whether a judge reads the text of raw prompts."""


class RequestRenderer:
    """Stands in for vLLM's renderer during one request, and keeps what it rendered."""

    rendered: RenderedRequest | None = None

    def __init__(
        self, stock: Any, host: AnswerHost, cache: TokenCache, options: RenderOptions
    ) -> None:
        self._stock, self._cache, self._options = stock, cache, options
        self._chat, self._config, self._limit = host.chat, host.config, host.context_limit
        self.tokenizer = stock.tokenizer
        self.echo_texts: list[str] = []
        """Each raw prompt, or a chat's last turn, as the model reads it. Edits update it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    async def render_chat_async(
        self, conversations: list[Any], params: Any, token_params: Any, **extras: Any
    ) -> tuple[list[Any], list[Any]]:
        variables = params.get_apply_chat_template_kwargs() | {"tokenize": False}
        cache_salt = (extras.get("prompt_extras") or {}).get("cache_salt") or ""
        size = self._options.body_size

        def encode_edited(edits: PromptEdits) -> list[list[int]]:
            edited = [
                _replace_text(message, edits.replacements.get(index))
                for index, message in enumerate(parsed)
                if index not in edits.dropped_turns
            ]
            self.echo_texts[:] = map(get_message_text, edited[-1:])
            edited += self._parse_messages(edits.appended_messages, variables)
            # After appended messages the model starts a new turn.
            new_turn = {"continue_final_message": False, "add_generation_prompt": True}
            edited_variables = variables | new_turn if edits.appended_messages else variables
            return [self._encode_chat(system + edited, edited_variables, token_params, cache_salt)]

        def parse_and_encode() -> list[list[int]]:
            # The three chat APIs are checked again as chat messages, where media would be fetched.
            messages.extend(content.sanitize_turns(list(map(dict, conversations[0])), "messages"))
            system.extend(self._parse_messages(self._build_system(messages), variables))
            parsed.extend(self._parse_messages(messages, variables))
            return encode_edited(PromptEdits())

        async def render_again(edits: PromptEdits) -> list[list[int]]:
            return await offload_if_large(size, lambda: encode_edited(edits))

        messages: list[Message] = []
        system: list[Message] = []
        parsed: list[Message] = []
        prompts = await offload_if_large(size, parse_and_encode)
        conversation = tuple(map(build_turn, parsed, messages))
        is_continued = variables.get("continue_final_message") and conversation
        functions = [tool["function"] for tool in variables.get("tools") or ()]
        self.rendered = RenderedRequest(
            prompts,
            conversation,
            render_again,
            cache_salt=cache_salt,
            prefill=conversation[-1].text if is_continued else "",
            echo_texts=self.echo_texts,
            tools=[OfferedTool(tool["name"], tool.get("parameters")) for tool in functions],
        )
        return [system + parsed], [tokens_input(prompts[0])]

    async def render_cmpl_async(self, prompts: Any, token_params: Any, **extras: Any) -> list[Any]:
        """A raw prompt is all the caller's, markers included."""
        # vLLM copies its tokenizer for each new thread, so long prompts go to its own.
        if is_short_text(self._options.body_size + _PROMPT_OVERHEAD * len(prompts)):
            inputs: list[Any] = self._stock.render_cmpl(prompts, token_params, **extras)
        else:
            inputs = await self._stock.render_cmpl_async(prompts, token_params, **extras)
        if not self._options.derive_salt:
            return inputs
        token_ids = [engine_input["prompt_token_ids"] for engine_input in inputs]
        for prompt in token_ids:
            self._limit.check_prompt_length(prompt, 1)
            self._stock.validate_token_ids(prompt, parameter="prompt")
        turns: tuple[Turn, ...] = ()
        if self._options.reads_turns:
            turns = tuple(Turn("prompt", self._chat.decode(prompt)) for prompt in token_ids)
        self.echo_texts += [engine_input.get("prompt") or "" for engine_input in inputs]

        def encode_edited(edits: PromptEdits) -> list[list[int]]:
            edited = list(token_ids)
            for index, text in edits.replacements.items():
                self.echo_texts[index], edited[index] = text, self._chat.encode(text)
                self._limit.check_prompt_length(edited[index], 1)
            return edited

        async def render_again(edits: PromptEdits) -> list[list[int]]:
            return await offload_if_large(self._options.body_size, lambda: encode_edited(edits))

        cache_salt = inputs[0].get("cache_salt") or ""
        self.rendered = RenderedRequest(
            token_ids, turns, render_again, cache_salt=cache_salt, echo_texts=self.echo_texts
        )
        return inputs

    def _build_system(self, messages: list[Message]) -> list[Message]:
        system = self._config.system
        if not (system and self._options.adds_system):
            return []
        has_system = any(ROLES[message["role"]] == "system" for message in messages)
        return [] if has_system else [{"role": "system", "content": system}]

    def _parse_messages(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> list[Message]:
        if not messages:
            return []
        content_format = "string"
        if not isinstance(self._chat, BuiltinFormatTokenizer):
            content_format = resolve_chat_template_content_format(
                chat_template=self._config.chat_template,
                tools=variables.get("tools"),
                given_format=self._config.api.chat_template_content_format,
                tokenizer=self.tokenizer,
                model_config=self._stock.model_config,
            )
        parsed: list[Message]
        parsed, _, _ = parse_chat_messages(messages, self._stock.model_config, content_format)
        return parsed

    def _apply_template(self, messages: list[Message], variables: dict[str, Any]) -> str:
        if isinstance(self._chat, BuiltinFormatTokenizer):
            return self._chat.render_conversation(messages, variables)
        # Escaped after parsing, which unpacks the JSON of earlier tool calls.
        escaped, variables = self._chat.escape_json([messages, variables])
        model_config = self._stock.model_config
        return str(safe_apply_chat_template(model_config, self.tokenizer, escaped, **variables))

    def _encode_chat(
        self, messages: list[Message], variables: dict[str, Any], token_params: Any, cache_salt: str
    ) -> list[int]:
        derive_salt = self._options.derive_salt
        if not derive_salt:
            return self._chat.encode(self._apply_template(messages, variables))
        truncates = token_params.truncate_prompt_tokens is not None
        if not truncates:
            self._limit.check_text_length(sum(len(get_message_text(turn)) for turn in messages))
        text = self._apply_template(messages, variables)
        if not truncates:
            self._limit.check_text_length(len(text))
        if is_short_text(len(text)):
            prompt = self._chat.encode(text)
        else:
            prompt = self._cache.encode(text, derive_salt(cache_salt))
        if truncates:
            whole = {"prompt_token_ids": prompt}
            prompt = token_params.apply_post_tokenization(self.tokenizer, whole)["prompt_token_ids"]
        self._limit.check_prompt_length(prompt, 1)
        return prompt


def _replace_text(message: Message, text: str | None) -> Message:
    if text is None:
        return message
    has_parts = isinstance(message.get("content"), list)
    return message | {"content": [{"type": "text", "text": text}] if has_parts else text}
