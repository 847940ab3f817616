"""Multiple-choice pairs in the style of exam guides: terse, and rarely ending on the chosen value.

A letter is a fault only if the working arrives at a different option.
"""

import re
from dataclasses import replace
from random import Random

from logitgate.gate.training.revise import chat_phrasing, faults, styles
from logitgate.gate.training.revise.pairs import (
    LETTERS,
    PairGroup,
    build_choice_pair,
    build_keep_pair,
    build_lookup_pairs,
    sample_choice_question,
)
from logitgate.gate.training.revise.worked_example import (
    NUMBER,
    WorkedExample,
    find_numbers,
    normalize_number,
)

_HEADINGS = ["", "", "", "Explanation:\n", "Solution:\n", "Sol. ", "EXPLANATION\n", "Given that, "]
_RESULTS = [
    "Required number = {}", "Hence the required value is {}.", "So {} it is.", "i.e. {}",
    "Only {} fits.", "= {} (approx.)", "{} is the answer.", "Thus we are left with {}", "=> {}",
]  # fmt: skip
_INCONCLUSIVE_REMARKS = [
    "Only one of the options has this form.", "Now compare with the choices.",
    "On solving we get it.", "The rest is arithmetic.", "The closest choice will do.",
    "Simplify and match.", "", "", "",
]  # fmt: skip
_VERDICTS = [("yes", "no"), ("works", "fails"), ("correct", "eliminate"), ("keep", "out")]
_CLAIMS = [
    ("What happens to the total?", ["It increases", "It decreases", "It stays the same",
                                    "It doubles", "It is halved"]),
    ("Who finishes first?", ["Asha", "Bruno", "Chen", "Dara", "All together"]),
    ("The result must be", ["odd", "even", "negative", "prime", "zero"]),
    ("The deal ends in", ["a profit", "a loss", "no profit or loss", "a tie"]),
    ("Which must be true?", ["I only", "II only", "III only", "I and II", "II and III"]),
    ("In which direction is he now?", ["North", "South", "East", "West", "North-East"]),
]  # fmt: skip


def build_multiple_choice_pairs(example: WorkedExample, rng: Random) -> PairGroup:
    builders = [
        build_lookup_pairs,
        _build_unlisted_result_pairs,
        _build_unlisted_result_pairs,
        _build_unlisted_result_pairs,
        _build_trailing_text_pairs,
        _build_elimination_pairs,
        _build_verbal_option_pairs,
    ]
    build_pairs = rng.choice(builders)
    return build_pairs(_abbreviate_working(example, rng), rng)


def _abbreviate_working(example: WorkedExample, rng: Random) -> WorkedExample:
    working = example.working
    if rng.random() < 0.4 and NUMBER.fullmatch(example.answer):
        working = re.sub(r" ?([=*/+]) ?", r"\1", working)
    if rng.random() < 0.3:
        working = working.replace("\n", rng.choice(["\n=> ", " ", "\n⇒ ", "; "]))
    if rng.random() < 0.3:
        working = working.replace("$", rng.choice(["Rs.", "Rs. ", ""]))
    return replace(example, working=rng.choice(_HEADINGS) + working)


def _build_unlisted_result_pairs(example: WorkedExample, rng: Random) -> PairGroup:
    """Return two pairs, plus KEEP drafts whose working ends on a value that is not an option."""
    source, values, option_texts = sample_choice_question(example, rng)
    variants = [example.replace_result(faults.sample_wrong_answer(example, rng)) for _ in range(2)]
    earlier_steps = example.working.rpartition("\n")[0]
    earlier_numbers = NUMBER.findall(earlier_steps)
    if earlier_numbers and example.answer not in find_numbers(earlier_steps):
        last_number = normalize_number(earlier_numbers[-1])
        variants[0] = WorkedExample(example.question, earlier_steps, last_number)
    pairs = [build_choice_pair(example, source, values, option_texts, rng) for _ in range(2)]
    correct_letter = LETTERS[values.index(example.answer)]
    for variant in variants:
        if variant.answer in values:
            continue
        remark = rng.choice(_INCONCLUSIVE_REMARKS)
        extended = replace(variant, working=f"{variant.working}\n{remark}".rstrip())
        format_draft = styles.sample_choice_formatter(extended, option_texts, rng)
        pairs.append(build_keep_pair(source, format_draft(correct_letter)))
    return pairs


def _build_trailing_text_pairs(example: WorkedExample, rng: Random) -> PairGroup:
    """Return pairs with extra text between the working's result and the option letter."""
    source, values, option_texts = sample_choice_question(example, rng)
    trailers = [
        chat_phrasing.sample_remark(example, rng),
        chat_phrasing.sample_remark(example, rng),
        "\n" + rng.choice(_RESULTS).format(example.answer),
    ]
    variants = [replace(example, working=example.working + trailer) for trailer in trailers]
    return [build_choice_pair(variant, source, values, option_texts, rng) for variant in variants]


def _build_elimination_pairs(_: WorkedExample, rng: Random) -> PairGroup:
    """Return pairs whose working tests the options one at a time."""
    candidates = rng.sample(range(2, 40), 5)
    a = rng.randint(2, 9)
    b = rng.randint(1, 30)
    correct_index = rng.randrange(5)
    option_texts = dict(zip(LETTERS, map(str, candidates), strict=False))
    question = f"For which n is {a}n + {b} equal to {a * candidates[correct_index] + b}?"
    source = styles.append_options(question, option_texts, rng)
    pairs = []
    for last_index in (4, correct_index):
        yes, no = rng.choice(_VERDICTS)
        line_template = rng.choice(
            ["{0}) {1}: {2}, {3}", "{0}. {2} --> {3}", "n = {1} gives {2} ({3})"]
        )
        lines = [
            line_template.format(LETTERS[i], n, a * n + b, yes if i == correct_index else no)
            for i, n in enumerate(candidates[: last_index + 1])
        ]
        example = WorkedExample(
            question, "\n".join(["Try the options.", *lines]), str(candidates[correct_index])
        )
        pairs.append(
            build_choice_pair(example, source, list(option_texts.values()), option_texts, rng)
        )
    return pairs


def _build_verbal_option_pairs(example: WorkedExample, rng: Random) -> PairGroup:
    """Return pairs with non-numeric options, where only a stated conclusion can show a fault."""
    question, claims = rng.choice(_CLAIMS)
    values = rng.sample(claims, len(claims))
    option_texts = dict(zip(LETTERS, values, strict=False))
    source = styles.append_options(question, option_texts, rng)
    numeric_example = WorkedExample(question, example.conclusion, "")
    format_draft = styles.sample_choice_formatter(numeric_example, option_texts, rng)
    letter = rng.choice(list(option_texts))
    pairs = [build_keep_pair(source, format_draft(letter))]
    for claim in rng.sample(values, 2):
        conclusion = rng.choice(["So: {}.", "Hence {}", "That means {}.", "=> {}"]).format(claim)
        concluded = WorkedExample(question, f"{numeric_example.working}\n{conclusion}", claim)
        pairs.append(build_choice_pair(concluded, source, values, option_texts, rng))
    return pairs
