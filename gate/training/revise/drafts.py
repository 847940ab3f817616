"""Training pairs made by injecting faults into drafts that a real model wrote."""

import re
from dataclasses import dataclass
from random import Random

from logitgate.gate.training.revise import faults, plans
from logitgate.gate.training.revise.pairs import (
    DraftPair,
    PairGroup,
    build_keep_pair,
    build_unambiguous_pair,
)
from logitgate.gate.training.revise.worked_example import (
    NUMBER,
    WorkedExample,
    find_numbers,
    find_sentence_starts,
    normalize_number,
)


@dataclass(frozen=True)
class Draft:
    """A real model's working and final answer for `source`, labelled correct or incorrect."""

    source: str
    working: str
    answer: str
    is_correct: bool

    @property
    def text(self) -> str:
        return f"{self.working}\nAnswer: {self.answer}"

    @property
    def conclusion(self) -> str:
        return self.working[find_sentence_starts(self.working)[-1] :]

    @property
    def worked_example(self) -> WorkedExample | None:
        """The draft as an example, if its answer is one number that its last sentence states."""
        answer_numbers = find_numbers(self.answer)
        if len(answer_numbers) == 1 and answer_numbers[0] in find_numbers(self.conclusion):
            return WorkedExample(self.source, self.working, answer_numbers[0])
        return None

    @property
    def is_consistent(self) -> bool:
        """Whether KEEP is certainly correct. A wrong answer after an equation may be a fault."""
        return self.is_correct or self.worked_example is not None or "=" not in self.conclusion


def inject_fault(draft: Draft, rng: Random) -> DraftPair | None:
    """Pair `draft` with a copy whose answer is a different number in the same format."""
    example = draft.worked_example
    if not example:
        return None
    while True:
        wrong_answer = faults.sample_wrong_answer(example, rng)
        # A wrong answer below 1,000 would not show that its repair needs a thousands separator.
        if "," not in draft.answer or len(wrong_answer.partition(".")[0]) > 3:
            break

    def replace_number(match: re.Match[str]) -> str:
        original = match[0]
        if normalize_number(original) == wrong_answer:
            return original
        decimal_places = max(len(number.partition(".")[2]) for number in (original, wrong_answer))
        separator = "," if "," in original else ""
        return f"{float(wrong_answer):{separator}.{decimal_places}f}"

    answer = NUMBER.sub(replace_number, draft.answer)
    return DraftPair("real", draft.source, draft.text, f"{draft.working}\nAnswer: {answer}")


def build_draft_pairs(draft: Draft, rng: Random, *, short: bool) -> PairGroup:
    """Return the pairs for `draft`, using only its last two or three steps if `short`."""
    if short:
        step_count = rng.choice([2, 3])
        shortened = WorkedExample(draft.source, draft.working, "").keep_last_steps(step_count)
        draft = Draft(shortened.question, shortened.working, draft.answer, draft.is_correct)
    example = draft.worked_example
    if not example:
        return [build_keep_pair(draft.source, draft.text), *_build_pairs_with_result(draft, rng)]
    pairs = [inject_fault(draft, rng), build_unambiguous_pair(example, "numeric", rng)]
    if short and rng.random() < 0.3:
        pairs.append(build_unambiguous_pair(example, "choice", rng))
    if plan := plans.remove_result(example, rng):
        pairs.append(build_keep_pair(draft.source, f"{plan.working}\nAnswer: {draft.answer}"))
    return [pair for pair in pairs if pair]


def _build_pairs_with_result(draft: Draft, rng: Random) -> PairGroup:
    """Append the result to the working of `draft`, so that a fault can be injected."""
    prefix = rng.choice(["This gives", "That comes to", "The result is", "So we get"])
    working = f"{draft.working} {prefix} {draft.answer}."
    pair = inject_fault(Draft(draft.source, working, draft.answer, draft.is_correct), rng)
    return [pair] if pair and len(draft.answer) < 16 else []
