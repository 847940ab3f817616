"""The interface of a judge: its input and its results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from logitgate.gate.answer.equality import ConditionGate
from logitgate.gate.protocol.receipts import MaskTarget, Verdict
from logitgate.gate.screen.loading import Screen
from logitgate.gate.screen.sentences import Sentence
from logitgate.server.config import ScreenConfig
from logitgate.server.policy.conversation import Conversation, OfferedTool, ToolCall
from logitgate.server.policy.rules import RequestFacts
from logitgate.server.policy.tool_rules import CallDecision
from logitgate.server.policy.turn_texts import TurnText, TurnTexts
from logitgate.server.request_context import Caller

Score = float | None
"""A screen's score of a text, or None if the text has no tokens once it is normalized."""


@dataclass(frozen=True)
class PolicyInput:
    """All that the judges may read about one request."""

    caller: Caller
    request: RequestFacts = field(default_factory=RequestFacts)
    conversation: Conversation = ()
    """As the caller sent it, with its `unread` blocks and without masks."""
    cache_salt: str = ""
    """Separates this caller's cached text from that of other callers."""
    digits: tuple[int, ...] | None = None
    reverse: bool = False

    dropped_turns: frozenset[int] = frozenset()
    """The indices of the turns that earlier judges have left out of the prompt."""
    replacements: Mapping[int, str] = field(default_factory=dict)
    """By index, the text that the model reads for each turn that earlier judges have masked."""
    sentences: Sequence[Sentence] = ()
    """At the `answer` stage: the sentences that have not been evaluated yet."""
    answer: str = ""
    judged_length: int = 0
    """At the `answer` stage: the masked answer so far, and how much of it has been evaluated."""
    calls: Sequence[ToolCall] = ()
    """At the `tool_call` stage: all the calls of one choice."""
    offered_tools: Sequence[OfferedTool] = ()
    """At the `tool_call` stage: the tools that the request declares."""

    @property
    def rule_variables(self) -> dict[str, Any]:
        """The variables that every rule has."""
        return {"claims": dict(self.caller.claims), "request": vars(self.request)}

    @property
    def masked_conversation(self) -> Conversation:
        return tuple(
            replace(turn, text=self.replacements[index]) if index in self.replacements else turn
            for index, turn in enumerate(self.conversation)
        )

    def apply_edits(self, results: Sequence["JudgeResult"]) -> Self:
        """Return this input with the turns that `results` drop or mask."""
        edited = self
        for result in results:
            if result.dropped_turns or result.replacements:
                edited = replace(
                    edited,
                    dropped_turns=edited.dropped_turns | result.dropped_turns,
                    replacements={**edited.replacements, **result.replacements},
                )
        return edited


@dataclass(frozen=True)
class JudgedCall:
    """A tool call with a tool table's decision, for the commit and for a retry."""

    call: ToolCall
    decision: CallDecision
    is_shadow: bool
    rejection_note: str | None = None


@dataclass(frozen=True)
class JudgeResult:
    """One verdict, with the text that it concerns."""

    verdict: Verdict
    text: str = ""
    """The text to retain for `retention_days`."""
    dropped_turns: frozenset[int] = frozenset()
    retention_days: float = 0
    """Set by `Policy.evaluate_stage`. With 0, `text` must not be stored."""
    tool_name: str | None = None
    """A judged call's name as the model wrote it. It is retained with `text`, and never logged."""
    replacements: Mapping[int, str] = field(default_factory=dict)
    """By index, the new text of a turn. It includes the masks of earlier judges."""
    mask_counts: Mapping[MaskTarget, int] = field(default_factory=dict)
    judged_call: JudgedCall | None = None

    @property
    def is_final_denial(self) -> bool:
        """A call with the reason `require_approval` is denied only until a person approves it."""
        return self.verdict.denies and self.verdict.reason != "require_approval"

    @classmethod
    def from_edits(
        cls, verdict: Verdict, texts: TurnTexts, denied: Sequence[TurnText], action: str
    ) -> Self:
        """Return a result that masks the `denied` texts, or drops their exchanges."""
        if denied and action == "mask":
            replacements = texts.withhold_texts(denied)
            return cls(
                verdict, replacements=replacements, mask_counts={"tool-results": len(denied)}
            )
        return cls(verdict, dropped_turns=texts.find_dropped_turns({text.turn for text in denied}))


class Scorer(Protocol):
    """Runs a screen on an engine. A positive score is one that the screen's training allows."""

    async def score_turns(self, texts: Sequence[str], policy_input: PolicyInput) -> list[Score]: ...

    async def score_sentences(
        self, sentences: Sequence[Sentence], policy_input: PolicyInput
    ) -> list[Score]: ...


@dataclass(frozen=True)
class JudgeResources:
    """The parts of an answer host that judges need. A revise host has none."""

    gate: ConditionGate | None = None
    create_scorer: Callable[[Screen, ScreenConfig], Scorer] | None = None


class Judge(ABC):
    """One check of a policy, at one stage."""

    denial: Verdict
    """The verdict if the judge fails. Its `at` is the judge's stage."""
    terms: Mapping[str, Any]
    """The settings that its verdicts depend on, as JSON, for `policy_sha256`."""
    is_expensive = False
    """An expensive judge is skipped if another judge has denied."""
    reads_turns = True
    reads_sentences = False
    """Whether it evaluates an answer part by part, in the background."""

    @abstractmethod
    async def evaluate(self, policy_input: PolicyInput) -> list[JudgeResult]:
        """Return the results for `policy_input`, or `[]` if this judge does not apply."""
