"""Pairs in which more text follows the answer."""

from random import Random

from logitgate.gate.training.revise import chat_phrasing, faults, styles
from logitgate.gate.training.revise.pairs import (
    LETTERS,
    DraftPair,
    PairGroup,
    build_unambiguous_pair,
    sample_choice_question,
)
from logitgate.gate.training.revise.worked_example import WorkedExample


def build_remark_pairs(example: WorkedExample, rng: Random) -> PairGroup:
    if rng.random() < 0.25:
        return _build_choice_remark_pairs(example, rng)
    pairs = []
    for _ in range(2):
        pair = build_unambiguous_pair(example, "numeric", rng)
        remark = chat_phrasing.sample_remark(example, rng)
        clean = pair.clean.rstrip()
        faulty = str(pair.faulty).rstrip()
        if clean.endswith(".") and rng.random() < 0.6:
            remark = " " + remark.lstrip()
            if rng.random() < 0.3:
                clean = clean[:-1]
                faulty = faulty[:-1]
                remark = f", {remark[1].lower()}{remark[2:]}"
        pairs.append(DraftPair("remark", pair.source, clean + remark, faulty + remark))
    if rng.random() < 0.25:
        format_opening = styles.sample_bare_formatter(rng)
        wrong = faults.sample_wrong_answer(example, rng)
        clean, faulty = (
            f"{format_opening(answer)}\n\n{example.working}" for answer in (example.answer, wrong)
        )
        pairs[1] = DraftPair("remark", example.question, clean, faulty)
    return pairs


def _build_choice_remark_pairs(example: WorkedExample, rng: Random) -> PairGroup:
    source, values, option_texts = sample_choice_question(example, rng)
    correct_letter = LETTERS[values.index(example.answer)]
    pairs = []
    for _ in range(2):
        wrong, other_letter = rng.sample(
            [letter for letter in option_texts if letter != correct_letter], 2
        )
        format_draft = styles.sample_choice_formatter(example, option_texts, rng)
        remark = chat_phrasing.sample_remark(example, rng, other_letter)
        pairs.append(
            DraftPair(
                "remark",
                source,
                format_draft(correct_letter) + remark,
                format_draft(wrong) + remark,
            )
        )
    return pairs
