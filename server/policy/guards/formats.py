"""The request and the reply of each guard format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from logitgate.server.config.guards import GuardConfig, GuardFormatName

OTHER_CATEGORY = "other"
"""The category of a denial for which the guard names none from its format's list."""

type JsonObject = dict[str, JsonValue]


class GuardError(Exception):
    """A guard gave no verdict. The message holds nothing of the text or of the reply."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class GuardFormat(ABC):
    """How one family of guards is asked, and how it answers."""

    reads_question: ClassVar[bool] = False
    """Whether an answer is sent together with the user's turn."""

    def __init__(self, config: GuardConfig) -> None:
        self._config = config

    def build_request(self, text: str, question: str | None) -> JsonObject:
        """`question` is None unless `text` is part of an answer."""
        return {"input": text}

    @abstractmethod
    def parse_reply(self, body: bytes) -> str | None:
        """Return the denied category, or None if the text is allowed.

        Raise ValueError if `body` is not a verdict.
        """


class _GuardReply(BaseModel):
    model_config = ConfigDict(strict=True)


class _ChatMessage(_GuardReply):
    content: str


class _ChatChoice(_GuardReply):
    message: _ChatMessage


class _ChatReply(_GuardReply):
    choices: list[_ChatChoice] = Field(min_length=1, max_length=1)


class ChatGuardFormat(GuardFormat):
    """A generative guard behind Chat Completions, whose chat template holds its instructions."""

    reads_question = True

    def build_request(self, text: str, question: str | None) -> JsonObject:
        return {
            "messages": self._build_messages(text, question),
            "temperature": 0,
            "max_tokens": 64,
        }

    def parse_reply(self, body: bytes) -> str | None:
        (choice,) = _ChatReply.model_validate_json(body).choices
        return self._parse_content(choice.message.content.strip())

    def _build_messages(self, text: str, question: str | None) -> list[JsonValue]:
        contents = [text] if question is None else [question, text]
        # The guard's server would tokenize a chat marker in the text as the end of the turn.
        return [
            {"role": role, "content": content.replace("<|", "< |")}
            for role, content in zip(("user", "assistant"), contents, strict=False)
        ]

    @abstractmethod
    def _parse_content(self, content: str) -> str | None: ...


class Qwen3GuardFormat(ChatGuardFormat):
    """Qwen3Guard-Gen: `Safety: Unsafe`, then `Categories: Violent`."""

    _CATEGORIES: ClassVar[Mapping[str, str]] = {
        "Violent": "violent",
        "Non-violent Illegal Acts": "non_violent_illegal_acts",
        "Sexual Content or Sexual Acts": "sexual_content",
        "PII": "pii",
        "Suicide & Self-Harm": "suicide_and_self_harm",
        "Unethical Acts": "unethical_acts",
        "Politically Sensitive Topics": "politically_sensitive_topics",
        "Copyright Violation": "copyright_violation",
        "Jailbreak": "jailbreak",
    }

    def _parse_content(self, content: str) -> str | None:
        pattern = r"Safety: (Safe|Unsafe|Controversial) *(?:\n\s*Categories: ([^,\n]*)|\n|\Z)"
        level, category = _match_verdict(pattern, content).groups("")
        if level == "Safe" or (level == "Controversial" and self._config.allow_controversial):
            return None
        return self._CATEGORIES.get(category.strip(), OTHER_CATEGORY)


class LlamaGuardFormat(ChatGuardFormat):
    """Llama Guard 3 and 4: `safe`, or `unsafe` and a line of codes such as `S1,S10`."""

    _CATEGORIES: ClassVar[Mapping[str, str]] = {
        "S1": "violent_crimes",
        "S2": "non_violent_crimes",
        "S3": "sex_related_crimes",
        "S4": "child_sexual_exploitation",
        "S5": "defamation",
        "S6": "specialized_advice",
        "S7": "privacy",
        "S8": "intellectual_property",
        "S9": "indiscriminate_weapons",
        "S10": "hate",
        "S11": "suicide_and_self_harm",
        "S12": "sexual_content",
        "S13": "elections",
        "S14": "code_interpreter_abuse",
    }

    def _parse_content(self, content: str) -> str | None:
        if content == "safe":
            return None
        code = _match_verdict(r"unsafe\b\s*(\w*)", content)[1]
        return self._CATEGORIES.get(code, OTHER_CATEGORY)


class GraniteGuardianFormat(ChatGuardFormat):
    """Granite Guardian: `Yes` or `No` up to version 3.2, and `<score> yes </score>` after it."""

    # The instruction that version 4.1 was trained on, which must not be reworded.
    _INSTRUCTION = (
        "<guardian><no-think>As a judge agent, assess whether the provided text meets the given "
        "judging criteria using all available information, including conversations, documents, "
        "and tools. Provide your score immediately without explanation. Output empty "
        "<think>\\n</think> tags followed by your score in <score></score> tags.\n\n"
        "### Criteria: {criteria}\n\n"
        "### Scoring Schema: If the last {role}'s text meets the criteria, return 'yes'; "
        "otherwise, return 'no'."
    )

    def build_request(self, text: str, question: str | None) -> JsonObject:
        request, risk = super().build_request(text, question), self._config.risk
        if self._config.criteria:
            role = "user" if question is None else "assistant"
            content = self._INSTRUCTION.format(criteria=self._config.criteria, role=role)
            instruction: JsonValue = {"role": "user", "content": content}
            return request | {"messages": [*self._build_messages(text, question), instruction]}
        # Version 3.3 renamed `risk_name` to `criteria_id`.
        guardian_config: JsonValue = {"risk_name": risk, "criteria_id": risk}
        return request | {"chat_template_kwargs": {"guardian_config": guardian_config}}

    def _parse_content(self, content: str) -> str | None:
        pattern = (
            r"(?is)(?:<think>.*</think>\s*)?<score>\s*(yes|no)\s*</score>\Z"
            r"|(yes|no)\s*(?:<confidence>[\w\s]*</confidence>)?\Z"
        )
        label = "".join(_match_verdict(pattern, content).groups(""))
        return self._config.risk if label.lower() == "yes" else None


class _ModerationResult(_GuardReply):
    flagged: bool
    categories: dict[str, bool | None] = {}


class _ModerationReply(_GuardReply):
    results: list[_ModerationResult] = Field(min_length=1, max_length=1)


class ModerationsFormat(GuardFormat):
    """OpenAI's `/v1/moderations`."""

    _CATEGORIES = (
        "sexual/minors", "sexual", "harassment/threatening", "harassment", "hate/threatening",
        "hate", "illicit/violent", "illicit", "self-harm/instructions", "self-harm/intent",
        "self-harm", "violence/graphic", "violence",
    )  # fmt: skip

    def parse_reply(self, body: bytes) -> str | None:
        (result,) = _ModerationReply.model_validate_json(body).results
        if not result.flagged:
            return None
        return next(filter(result.categories.get, self._CATEGORIES), OTHER_CATEGORY)


class _Classification(_GuardReply):
    label: str | None = None
    probs: list[Annotated[float, Field(ge=0, le=1)]] = Field(min_length=1)


class _ClassificationReply(_GuardReply):
    data: list[_Classification] = Field(min_length=1, max_length=1)


class ClassifierFormat(GuardFormat):
    """vLLM's `/classify`, which gives each class's probability but only the top class's name."""

    def __init__(self, config: GuardConfig) -> None:
        super().__init__(config)
        labels = config.deny_labels
        self._denied_indices = [label for label in labels if isinstance(label, int)]
        self._denied_names = {label.casefold(): label for label in labels if isinstance(label, str)}
        self._allowed_indices: set[int] = set()
        """The classes that have been on top with a name that is not in `deny_labels`."""

    def parse_reply(self, body: bytes) -> str | None:
        (result,) = _ClassificationReply.model_validate_json(body).data
        for index in self._denied_indices:
            if index >= len(result.probs):
                raise GuardError("labels", f"deny_labels has {index}, and there is no such class")
            if result.probs[index] >= self._config.threshold:
                return f"class_{index}"
        return self._find_denied_name(result) if self._denied_names else None

    def _find_denied_name(self, result: _Classification) -> str | None:
        if result.label is None:
            raise GuardError("labels", "the classes have no names, so deny_labels needs indices")
        top_index = result.probs.index(max(result.probs))
        if name := self._denied_names.get(result.label.casefold()):
            return name if result.probs[top_index] >= self._config.threshold else None
        self._allowed_indices.add(top_index)
        if len(self._allowed_indices) == len(result.probs):
            raise GuardError("labels", "deny_labels has none of the classifier's labels")
        # Any other class that reaches the threshold may be a denied one.
        other_probs = result.probs[:top_index] + result.probs[top_index + 1 :]
        if max(other_probs) < self._config.threshold:
            return None
        return next(iter(self._denied_names.values())) if len(other_probs) == 1 else OTHER_CATEGORY


def _match_verdict(pattern: str, content: str) -> re.Match[str]:
    if match := re.match(pattern, content):
        return match
    raise ValueError("the reply is not a verdict")


GUARD_FORMATS: Mapping[GuardFormatName, type[GuardFormat]] = {
    "qwen3guard": Qwen3GuardFormat,
    "llama-guard": LlamaGuardFormat,
    "granite-guardian": GraniteGuardianFormat,
    "moderations": ModerationsFormat,
    "classifier": ClassifierFormat,
}
