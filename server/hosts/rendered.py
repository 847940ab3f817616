"""A request to an answer host, in the same form for every route."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from logitgate.gate.adapter import Adapter
from logitgate.server.auth.grants import Permission
from logitgate.server.policy.conversation import Conversation, OfferedTool
from logitgate.server.policy.policy import Policy


@dataclass(frozen=True)
class PromptEdits:
    """Changes to a conversation before the model reads it. Keys are indices of its turns."""

    dropped_turns: Collection[int] = ()
    replacements: Mapping[int, str] = field(default_factory=dict)
    """The whole new text of each turn that changes."""
    appended_messages: Sequence[Mapping[str, Any]] = ()
    """Chat messages to add at the end."""


@dataclass(frozen=True)
class RenderedRequest:
    """A request's prompts, what its judges read, and how to sample each choice."""

    prompts: list[list[int]]
    conversation: Conversation
    render_again: Callable[[PromptEdits], Awaitable[list[list[int]]]]
    """Returns the prompts of the edited conversation."""
    sampling_params: Sequence[Any] = ()
    """For each choice, as `EngineRequest` takes them. A prompt's choices are consecutive."""
    max_tokens: int = 0
    """The greatest of any choice."""
    cache_salt: str = ""
    """The request's own."""
    prefill: str = ""
    """The start of the answer, where the caller wrote it."""
    echo_texts: list[str] = field(default_factory=list)
    """The list from which the encoder reads what `echo` repeats."""
    tools: Sequence[OfferedTool] = ()
    is_steered: bool = False
    """Whether the caller's mask, bias or grammar may change the first token."""
    reports_logits: bool = False
    generate_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def expand_prompts(self, prompts: list[list[int]]) -> list[list[int]]:
        """Return the prompt of each choice."""
        choices_per_prompt = len(self.sampling_params) // len(prompts)
        return [prompt for prompt in prompts for _ in range(choices_per_prompt)]


@dataclass(frozen=True)
class RequestOptions:
    """What is known about a request before its prompt is rendered."""

    policy: Policy
    permission: Permission
    model: str = ""
    """The model name in the reply."""
    adapter: Adapter | None = None
    stream: bool = False
    intervention: str | None = None
