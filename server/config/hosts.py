"""The `hosts` table. A host is a model with its policy."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from logitgate.gate.answer.equality import SHIPPED_GATE
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.protocol.wire import ConditionMode, Text
from logitgate.server.config.approvals import ApprovalsConfig
from logitgate.server.config.engine_args import validate_engine_args
from logitgate.server.config.guards import GuardConfig, validate_guard_names
from logitgate.server.config.modes import EnforcementMode, check_mask_reads_all
from logitgate.server.config.paths import FilePath, resolve_model, resolve_path
from logitgate.server.config.patterns import PatternConfig, validate_pattern_names
from logitgate.server.config.removals import SafeToRemove, SafeToRemoveEntry, StrictnessOrder
from logitgate.server.config.section import ConfigSection, Name
from logitgate.server.config.tools import ToolTable, is_safe_to_remove_tool

SYSTEM_PROMPT = "Answer with the shortest correct answer. Do not add punctuation."
DEFAULT_GENERATE_MAX_TOKENS = 256

TokenizerMode = Literal["hf", "mistral", "deepseek_v32", "deepseek_v4", "deepseek_v41"]
RetentionDays = Annotated[float, Field(ge=0, le=3650), SafeToRemove()]


class ApiOptions(ConfigSection):
    """Options of vLLM's API handlers, named as its flags are."""

    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    exclude_tools_when_tool_choice_none: bool = False
    tool_strict_level: str | None = None
    enable_prompt_tokens_details: bool = False
    return_tokens_as_token_ids: bool = False


class ScreenConfig(ConfigSection):
    """One entry of `screens`: a trained classifier that judges text."""

    path: FilePath
    mode: EnforcementMode = "enforce"
    action: Literal["deny", "mask"] = "deny"
    reads: Literal["all", "last"] = "all"
    name: Name | None = None
    threshold: float = Field(0.0, allow_inf_nan=False)
    runs_on: Name | None = None
    skim: bool = True

    @property
    def identity(self) -> str:
        return self.name or self.path.name

    @model_validator(mode="after")
    def _validate_action(self) -> Self:
        check_mask_reads_all(self.action, self.reads)
        return self


class DenialMessage(ConfigSection):
    """The fixed reply to a denied request."""

    say: Text


class HostConfig(ConfigSection):
    """The settings that both kinds of host have."""

    model: Annotated[str, Field(min_length=1), AfterValidator(resolve_model)]
    revision: str | None = None
    context: int | None = Field(None, ge=64)
    max_requests: int | None = Field(None, ge=1)
    rule: str | None = None
    engine: Annotated[dict[str, Any], AfterValidator(validate_engine_args)] = {}

    def fetch_checkpoint(self) -> Checkpoint:
        """Open or download the model, with the engine's `download_dir` and `trust_remote_code`."""
        return Checkpoint.fetch(
            self.model,
            self.revision,
            self.engine.get("download_dir"),
            trust_remote_code=self.engine.get("trust_remote_code") is True,
        )


def _is_shadow_entry(entry: ScreenConfig | PatternConfig | GuardConfig, _remaining: object) -> bool:
    return entry.mode == "shadow"


class AnswerConfig(HostConfig):
    """A host that serves the chat and completion APIs."""

    kind: Literal["answer"]
    gate: FilePath = SHIPPED_GATE
    gain: float | None = Field(None, gt=0, le=1e6)
    condition: Annotated[ConditionMode, StrictnessOrder(("optional", "required", "signed"))] = (
        "optional"
    )
    screens: Annotated[list[ScreenConfig], SafeToRemoveEntry(_is_shadow_entry)] = []
    patterns: Annotated[
        list[PatternConfig],
        AfterValidator(validate_pattern_names),
        SafeToRemoveEntry(_is_shadow_entry),
    ] = []
    guards: Annotated[
        list[GuardConfig], AfterValidator(validate_guard_names), SafeToRemoveEntry(_is_shadow_entry)
    ] = []
    tools: Annotated[ToolTable | None, SafeToRemoveEntry(is_safe_to_remove_tool)] = None
    shadow_tools: Annotated[ToolTable | None, SafeToRemove(compare_entries=False)] = None
    max_tool_retries: int = Field(0, ge=0, le=16)
    approvals: ApprovalsConfig = ApprovalsConfig()
    on_denial: Literal["silence", "error"] | DenialMessage = "silence"
    keep_denied_days: RetentionDays = 0
    keep_tool_calls_days: RetentionDays = 0
    unread: list[Annotated[str, Field(pattern=r"^[A-Za-z_][\w.:-]*$")]] = []
    system: str | None = None
    examples: list[tuple[str, str]] = []
    max_tokens: int | None = Field(None, ge=1)
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    served_names: list[Text] = []
    loras: dict[Text, Annotated[str, AfterValidator(resolve_model)]] = {}
    tokenizer_mode: TokenizerMode = "hf"
    chat_template: str | None = None
    chat_template_kwargs: dict[str, JsonValue] | None = None
    api: ApiOptions = ApiOptions()

    @field_validator("chat_template")
    @classmethod
    def _read_chat_template(cls, template: str | None) -> str | None:
        if template is None or "{" in template:
            return template
        try:
            return resolve_path(Path(template)).read_text("utf-8-sig")
        except OSError as error:
            raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None

    @field_validator("on_denial", mode="wrap")
    @classmethod
    def _validate_on_denial(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError('must be "silence", "error" or { say = "..." }') from None

    @model_validator(mode="after")
    def _validate_prompt_format(self) -> Self:
        if self.chat_template and self.tokenizer_mode != "hf":
            raise ValueError(f'tokenizer_mode = "{self.tokenizer_mode}" takes no chat_template')
        return self

    def build_messages(self, question: str) -> list[dict[str, str]]:
        """Return the chat messages that `/generate` renders for `question`."""
        system = SYSTEM_PROMPT if self.system is None else self.system
        turns = [("system", system)] if system else []
        for example_question, example_answer in self.examples:
            turns += [("user", example_question), ("assistant", example_answer)]
        turns.append(("user", question))
        return [{"role": role, "content": text} for role, text in turns]


class ReviseConfig(HostConfig):
    """A host that serves `/revise`."""

    kind: Literal["revise"]
    editor: FilePath | None = None
    adapter: Literal["auto", "live", "merged"] = "auto"
    threshold: float | None = Field(None, allow_inf_nan=False)

    @model_validator(mode="after")
    def _reject_speculative_config(self) -> Self:
        if self.engine.get("speculative_config"):
            raise ValueError(
                "speculative_config is not supported on a revise host, because draft tokens "
                "would bypass its logit mask"
            )
        return self
