"""Clean and faulty drafts, paired by source."""

import re
from dataclasses import dataclass
from decimal import Decimal
from random import Random

from logitgate.gate.training.revise import faults, harmless, styles
from logitgate.gate.training.revise.worked_example import (
    NUMBER,
    WorkedExample,
    find_numbers,
    normalize_number,
)

LETTERS = "ABCDEFGHIJ"


@dataclass(frozen=True)
class DraftPair:
    """A correct draft and a faulty draft of the same source."""

    family: str
    source: str
    clean: str
    faulty: str | None
    """None for a correct draft that has no faulty counterpart."""


PairGroup = list[DraftPair]
"""All the pairs of one source."""


def build_keep_pair(source: str, draft: str) -> DraftPair:
    return DraftPair("harmless", source, draft, None)


def build_unambiguous_pair(example: WorkedExample, family: str, rng: Random) -> DraftPair:
    """Return a pair whose faulty draft determines if its repair has thousands separators."""
    if family == "choice":
        source, values, option_texts = sample_choice_question(example, rng)
        return build_choice_pair(example, source, values, option_texts, rng)
    while True:
        format_draft = styles.sample_numeric_formatter(example, rng)
        wrong_answer = faults.sample_wrong_answer(example, rng)
        pair = DraftPair(
            family, example.question, format_draft(example.answer), format_draft(wrong_answer)
        )
        if not _has_ambiguous_separators(example, pair):
            return pair


def build_numeric_pairs(example: WorkedExample, rng: Random) -> PairGroup:
    """Return three numeric pairs, often with a large answer, and one or two KEEP drafts."""
    if NUMBER.fullmatch(example.answer) and rng.random() < 0.5:
        large_answer = rng.choice([rng.randint(100, 9999), rng.randint(11, 99) * 100])
        large_answer *= rng.choice([1, 10, 10, 25, 100, 1000])
        large_answer += rng.choice([0, 0, 0, 3, 7])
        example = example.replace_result(str(large_answer), separators=rng.random() < 0.5)
    pairs = [build_unambiguous_pair(example, "numeric", rng) for _ in range(3)]
    unpaired_drafts = [
        harmless.sample_unfinished_draft(example, rng),
        harmless.sample_on_topic_draft(example, example.answer, rng),
    ]
    pairs.append(build_keep_pair(example.question, rng.choice(unpaired_drafts)))
    if rng.random() < 0.4:
        candidates = [
            harmless.sample_measurement(rng),
            harmless.sample_off_topic_draft(example, rng),
        ]
        source, draft = rng.choice(candidates)
        pairs.append(build_keep_pair(source, draft))
    return pairs


def build_lookup_pairs(example: WorkedExample, rng: Random) -> PairGroup:
    """Return pairs that share their options, and whose workings end on different options."""
    source, values, option_texts = sample_choice_question(example, rng)
    operands = [example.answer, *find_numbers(example.conclusion)]
    distractors = [value for value in rng.sample(values, len(values)) if value not in operands]
    versions = [example, *map(example.replace_result, distractors[:3])]
    pairs = [build_choice_pair(version, source, values, option_texts, rng) for version in versions]
    if rng.random() < 0.3:
        letter = LETTERS[values.index(example.answer)]
        pairs.append(build_keep_pair(source, harmless.sample_on_topic_draft(example, letter, rng)))
    return pairs


def build_rationale_pair(
    source: str, rationale: str, correct: str, letters: str, rng: Random
) -> DraftPair:
    """Return a pair from a data set's `rationale`, with only its last option letter changed."""
    mentions = list(re.finditer(rf"(?<![A-Za-z]){correct}(?![A-Za-z])", rationale))
    if mentions and len(rationale) - mentions[-1].end() < 20:
        head = rationale[: mentions[-1].start()]
        tail = rationale[mentions[-1].end() :]
    else:
        head = f"{rationale}\nAnswer: "
        tail = ""
    wrong = rng.choice(letters.replace(correct, ""))
    return DraftPair("choice", source, head + correct + tail, head + wrong + tail)


def build_choice_pair(
    example: WorkedExample,
    source: str,
    values: list[str],
    option_texts: dict[str, str],
    rng: Random,
) -> DraftPair:
    correct = LETTERS[values.index(example.answer)]
    wrong = rng.choice([letter for letter in option_texts if letter != correct])
    format_draft = styles.sample_choice_formatter(example, option_texts, rng)
    return DraftPair("choice", source, format_draft(correct), format_draft(wrong))


def _has_ambiguous_separators(example: WorkedExample, pair: DraftPair) -> bool:
    """Return whether `900` must become `1,400` where the working has `1400`, or the reverse."""
    if example.answer_match is None:
        return False
    working_has_separators = "," in example.answer_match[0]
    number_pairs = zip(NUMBER.findall(pair.clean), NUMBER.findall(pair.faulty or ""), strict=False)
    for correct, wrong in number_pairs:
        is_short = abs(Decimal(normalize_number(wrong))) < 1000
        if correct != wrong and is_short and ("," in correct) != working_has_separators:
            return True
    return False


def sample_choice_question(
    example: WorkedExample, rng: Random
) -> tuple[str, list[str], dict[str, str]]:
    """Return the question with its options, the option values, and each letter's option text."""
    values = faults.sample_options(example, rng.choice([4, 5]), rng)
    format_value = styles.sample_number_formatter(example, rng, with_affixes=rng.random() < 0.35)
    option_texts = dict(zip(LETTERS, map(format_value, values), strict=False))
    return styles.append_options(example.question, option_texts, rng), values, option_texts
