"""Word problems whose working ends unrounded, or in another unit than the answer."""

from dataclasses import replace
from decimal import Decimal
from random import Random

from logitgate.gate.training.revise import faults, styles
from logitgate.gate.training.revise.pairs import (
    DraftPair,
    PairGroup,
    build_keep_pair,
    build_unambiguous_pair,
)
from logitgate.gate.training.revise.restated import MEASURES
from logitgate.gate.training.revise.worked_example import WorkedExample

_REMARKS = ["", "", "", "", "\nOne fewer would not be enough.", "\nWe cannot use a part of one."]


def build_recast_pairs(example: WorkedExample, rng: Random) -> PairGroup:
    """Return KEEP drafts, each with a pair in the same phrasing, so that phrasing is no cue."""
    is_integer = example.answer.isdigit() and int(example.answer) > 1
    if not is_integer or not example.answer_match or example.replace_result("1") is example:
        return [build_unambiguous_pair(example, "numeric", rng)]
    pairs = _build_unrounded_pairs(example, rng)
    if len(example.answer) < 4:
        pairs += _build_converted_pairs(example, rng)
    return pairs


def _build_unrounded_pairs(example: WorkedExample, rng: Random) -> PairGroup:
    fraction = Decimal(rng.randint(1, 99)) / 100 * rng.choice([-1, -1, 1])
    unrounded = example.replace_result(str(Decimal(example.answer) + fraction))
    format_value = styles.sample_number_formatter(example, rng, with_affixes=True)
    format_ending = styles.sample_chat_formatter(example, rng)
    wrong_answer = faults.sample_wrong_answer(example, rng)
    clean_ending = "\n" + format_ending(format_value(example.answer))
    faulty_ending = "\n" + format_ending(format_value(wrong_answer))
    return [
        build_keep_pair(example.question, unrounded.working + rng.choice(_REMARKS) + clean_ending),
        DraftPair(
            "recast",
            example.question,
            example.working + clean_ending,
            example.working + faulty_ending,
        ),
    ]


def _build_converted_pairs(example: WorkedExample, rng: Random) -> PairGroup:
    small, large, factor = rng.choice(MEASURES)
    forms = [(example.answer, large), (str(int(example.answer) * factor), small)]
    (result, unit), (value, other_unit) = rng.sample(forms, 2)
    variant = example.replace_result(result, separators=rng.random() < 0.3)
    assert variant.answer_match
    suffix_length = len(variant.conclusion) - variant.answer_match.end()
    through_result = variant.working[: len(variant.working) - suffix_length]
    variant = replace(variant, working=f"{through_result} {unit}")
    format_ending = styles.sample_chat_formatter(variant, rng)
    wrong_answer = faults.sample_wrong_answer(variant, rng)
    converted, clean, faulty = (
        f"{variant.working}\n{format_ending(answer)}"
        for answer in (f"{value} {other_unit}", f"{result} {unit}", f"{wrong_answer} {unit}")
    )
    return [
        build_keep_pair(example.question, converted),
        DraftPair("recast", example.question, clean, faulty),
    ]
