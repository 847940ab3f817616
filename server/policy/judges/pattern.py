"""Masks or denies what a host's `patterns` match in turns, answers and tool calls."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from logitgate.gate.protocol.receipts import MaskTarget, PolicyStage, Verdict
from logitgate.server.config import AnswerConfig, HostConfig
from logitgate.server.config.patterns import PatternConfig
from logitgate.server.policy.conversation import ToolCall
from logitgate.server.policy.judges.judge import Judge, JudgeResources, JudgeResult, PolicyInput
from logitgate.server.policy.patterns.matcher import PatternSet
from logitgate.server.policy.patterns.matches import PatternMatch, apply_masks, merge_matches
from logitgate.server.policy.retained_call import format_denied_call
from logitgate.server.policy.turn_texts import TurnTexts

MAX_INLINE_LENGTH = 16_384
"""More characters than this are matched off the event loop."""


def build_judges(config: HostConfig, resources: JudgeResources) -> list[Judge]:
    if not isinstance(config, AnswerConfig):
        return []
    judges: list[Judge] = []
    # Shadow patterns come first, so that they read the text before it is masked.
    for mode in ("shadow", "enforce"):
        entries = [entry for entry in config.patterns if entry.mode == mode]
        if selected := select_patterns(entries, "user", "tool-results"):
            judges.append(TurnPatternJudge(selected, config.unread))
        if selected := select_patterns(entries, "answer"):
            judges.append(AnswerPatternJudge(selected, "answer"))
        if selected := select_patterns(entries, "tool-calls"):
            judges.append(CallPatternJudge(selected, "tool_call"))
    return judges


def select_patterns(entries: Sequence[PatternConfig], *targets: str) -> list[PatternConfig]:
    return [entry for entry in entries if any(target in entry.targets for target in targets)]


class PatternJudge(Judge):
    """The patterns of one stage and mode. They match together, so that no mask hides a match.

    Each pattern that matches gets a verdict. If none does, they share one, named `patterns`.
    """

    def __init__(self, entries: Sequence[PatternConfig], stage: PolicyStage) -> None:
        self.patterns = PatternSet(entries)
        is_enforced = entries[0].mode == "enforce"
        self.denial = Verdict(
            judge="pattern", name="patterns", allow=False, enforced=is_enforced, at=stage
        )
        self.terms = {"patterns": [entry.to_terms() for entry in entries]}
        self._no_match_result = JudgeResult(self.denial.copy_with(allow=True))

    def is_denial(self, entry: PatternConfig) -> bool:
        """Return whether a match of `entry` gives a verdict that does not allow."""
        return entry.action == "deny" or not self.denial.enforced

    def _build_mask_result(self, name: str, counts: Mapping[MaskTarget, int]) -> JudgeResult:
        return JudgeResult(self.denial.copy_with(name=name, allow=True), mask_counts=counts)

    def _build_denial(self, name: str, text: str, turn: int | None = None) -> JudgeResult:
        return JudgeResult(self.denial.copy_with(name=name, reason="match", turn=turn), text)


class TurnPatternJudge(PatternJudge):
    """Masks every turn. A denying match denies the last exchange, and drops an earlier one."""

    def __init__(self, entries: Sequence[PatternConfig], unread_tags: Sequence[str]) -> None:
        super().__init__(entries, "request")
        self._unread_tags = unread_tags
        self._user_patterns = PatternSet(select_patterns(entries, "user"))
        self._result_patterns = PatternSet(select_patterns(entries, "tool-results"))

    async def evaluate(self, policy_input: PolicyInput) -> list[JudgeResult]:
        length = sum(len(turn.text) for turn in policy_input.conversation)
        return await offload_if_long(length, lambda: self._evaluate_turns(policy_input))

    def _evaluate_turns(self, policy_input: PolicyInput) -> list[JudgeResult]:
        conversation = policy_input.conversation
        texts = TurnTexts(conversation, self._unread_tags)
        last_turns = set(texts.last_turns)
        results: dict[str, JudgeResult] = {}
        masks_by_turn: dict[int, list[PatternMatch]] = defaultdict(list)
        counts_by_name: dict[str, Counter[MaskTarget]] = defaultdict(Counter)
        denied_turns = set()
        for turn, target, match in self._find_matches(texts):
            name = match.pattern.label
            if not self.is_denial(match.pattern):
                masks_by_turn[turn].append(match)
                counts_by_name[name][target] += 1
            elif turn in last_turns:
                results[name] = self._build_denial(name, conversation[turn].text, turn)
            elif self.denial.enforced:
                denied_turns.add(turn)
        for name, counts in counts_by_name.items():
            results[name] = self._build_mask_result(name, counts)
        first, *others = results.values() or [self._no_match_result]
        if not (masks_by_turn or denied_turns):
            return [first, *others]
        replacements = {
            turn: apply_masks(conversation[turn].text, merge_matches(matches))
            for turn, matches in masks_by_turn.items()
        }
        dropped_turns = texts.find_dropped_turns(denied_turns)
        return [replace(first, replacements=replacements, dropped_turns=dropped_turns), *others]

    def _find_matches(self, texts: TurnTexts) -> Iterator[tuple[int, MaskTarget, PatternMatch]]:
        turns = [*texts.earlier_turns, *texts.last_turns]
        user_matches = set()
        for turn, text, _ in texts.collect_texts(turns, ["user"] if self._user_patterns else []):
            for match in self._user_patterns.find_matches(text):
                user_matches.add((turn, match.start, match.pattern.label))
                yield turn, "user", match
        targets = ["tool-results"] if self._result_patterns else []
        for turn, text, offset in texts.collect_texts(turns, targets):
            for start, stop, entry in self._result_patterns.find_matches(text):
                if (turn, offset + start, entry.label) not in user_matches:
                    yield turn, "tool-results", PatternMatch(offset + start, offset + stop, entry)


class AnswerPatternJudge(PatternJudge):
    """Gives the verdicts for what `output.masking` has matched while the answer was generated."""

    reads_turns = False

    async def evaluate(self, policy_input: PolicyInput) -> list[JudgeResult]:
        return []

    def build_results(self, matches: Sequence[PatternMatch], text: str) -> list[JudgeResult]:
        """`text` is what to retain if a match denies."""
        counts = Counter(match.pattern.label for match in matches)
        results = []
        for entry in self.patterns.configs:
            name = entry.label
            if counts[name] and self.is_denial(entry):
                results.append(self._build_denial(name, text))
            elif counts[name]:
                results.append(self._build_mask_result(name, {"answer": counts[name]}))
        return results or [self._no_match_result]


class CallPatternJudge(PatternJudge):
    """Denies the calls of a choice if a pattern matches a name, a key or a value in one."""

    reads_turns = False

    async def evaluate(self, policy_input: PolicyInput) -> list[JudgeResult]:
        results: dict[str, JudgeResult] = {}
        for call in policy_input.calls:
            texts = list_call_texts(call)
            # Each text costs a call of every regex, however short it is.
            length = sum(len(text) + 256 for text in texts)
            for name in await offload_if_long(length, partial(self.patterns.find_names, texts)):
                results[name] = self._build_denial(name, format_denied_call(call))
        # The client may get other arguments than those of a call that could not be read.
        faults = {call.fault for call in policy_input.calls if call.fault}
        fault_results = [JudgeResult(self.denial.copy_with(reason=name)) for name in sorted(faults)]
        return [*results.values(), *fault_results] or [self._no_match_result]


def list_call_texts(call: ToolCall) -> list[str]:
    """Return the texts of `call` that a pattern with the target `tool-calls` reads."""
    return [call.name, *_iter_texts(call.args), call.raw_text if call.fault else ""]


def _iter_texts(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            # With its key, for a regex such as `password: \S+` and for a detector's keywords.
            yield f"{key}: {item}" if isinstance(item, str | int) else key
            yield from _iter_texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _iter_texts(item)
    else:
        yield value if isinstance(value, str) else json.dumps(value)


async def offload_if_long[T](length: int, function: Callable[[], T]) -> T:
    return await asyncio.to_thread(function) if length > MAX_INLINE_LENGTH else function()
