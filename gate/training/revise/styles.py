"""Random formats for a final answer and for a list of options."""

from collections.abc import Callable
from decimal import Decimal
from random import Random

from logitgate.gate.training.revise import chat_phrasing
from logitgate.gate.training.revise.worked_example import NUMBER, WorkedExample

AnswerFormatter = Callable[[str], str]

_COMMON_TEMPLATES = [
    "#### @", "\\boxed{@}", "Answer: @", "**@**", "**Answer: @**", "**Answer:** @", "Answer is @",
    "The answer is @.", "The answer is **@**.", "Final answer: @", "So the answer is @.", "Ans: @",
    "The final answer is $\\boxed{@}$.", "ANSWER: @", "Answer = @", "Therefore, the answer is @",
]  # fmt: skip
_NUMERIC_TEMPLATES = [
    *_COMMON_TEMPLATES, "#### @", "#### @", "\\boxed{@}", "So it comes to @.", "That makes @.",
    "The result is @.", "Therefore, it is @.", "We get @.", "In the end that is @.",
    "So, @ is the answer.", "Result: @",
]  # fmt: skip
_UNIT_TEMPLATES = [
    "So there are @.",
    "Therefore, it is @ in all.",
    "That gives @.",
    "So the total is @.",
]
_CHOICE_TEMPLATES = [
    *_COMMON_TEMPLATES,
    "Answer: @", "Answer: @", "Answer @", "Answer:@", "@", "Option @", "Hence @.",
    "Choice @", "The correct option is @.", "Correct answer - @", "So @ is correct.",
    "Answer : Option @", "The correct answer is option @", "I choose @.", "CORRECT OPTION: @",
    "Hence, option @ is right.", "Answer: Option @", "ANSWER:@", "Ans - @", "Answer is @.",
    "@ it is", "Thus @", "Option '@'", "Hence (@) is the answer.", "Answer : @",
    "Correct Answer: @",
]  # fmt: skip
_LABELS = ["{}) ", "{}) ", "{})", "{})", "({}) ", "{}. ", "{}. ", "{}: ", "[{}] "]


def sample_number_formatter(
    example: WorkedExample, rng: Random, *, with_affixes: bool
) -> AnswerFormatter:
    """Return a formatter that may add thousands separators, cents, a currency or a unit."""
    currency, unit = example.affixes if with_affixes else ("", "")
    separators = "," if rng.random() < 0.4 else ""
    has_cents = bool(currency) and rng.random() < 0.25

    def format_value(value: str) -> str:
        if NUMBER.fullmatch(value):
            show_cents = has_cents and len(value.partition(".")[2]) <= 2
            value = format(Decimal(value), separators + (".2f" if show_cents else "f"))
        return currency + value + unit

    return format_value


def sample_numeric_formatter(example: WorkedExample, rng: Random) -> AnswerFormatter:
    """Return a function from an answer value to a draft of `example` that states it."""
    with_affixes = rng.random() < 0.5
    format_value = sample_number_formatter(example, rng, with_affixes=with_affixes)
    body, _, last_line = example.working.rpartition("\n")
    answer_match = example.answer_match
    if (
        answer_match
        and "=" not in last_line
        and WorkedExample("", body, example.answer).answer_match
        and rng.random() < 0.6
    ):
        # The working already ends in a plain sentence that repeats its result.
        format_bare = sample_number_formatter(example, rng, with_affixes=False)
        prefix = last_line[: answer_match.start()]
        suffix = last_line[answer_match.end() :]
        return lambda value: f"{body}\n{prefix}{format_bare(value)}{suffix}"
    has_unit = with_affixes and example.affixes[1]
    templates = _UNIT_TEMPLATES if has_unit and rng.random() < 0.4 else _NUMERIC_TEMPLATES
    is_sentence = rng.random() < 0.25
    template = chat_phrasing.sample_answer_template(rng) if is_sentence else rng.choice(templates)
    format_draft = _sample_layout(example, template, rng)
    return lambda value: format_draft(format_value(value))


def sample_choice_formatter(
    example: WorkedExample, option_texts: dict[str, str], rng: Random
) -> AnswerFormatter:
    """Return a function from an option letter to a draft of `example` that states it."""
    template = rng.choice(["{0}"] * 9 + ["({0})", "({0})", "{0}) {1}", "{0} ({1})"])
    format_draft = _sample_layout(example, rng.choice(_CHOICE_TEMPLATES), rng)
    return lambda letter: format_draft(template.format(letter, option_texts[letter]))


def sample_bare_formatter(rng: Random) -> AnswerFormatter:
    """Return a function from a value to a statement of it, with no working."""
    template = rng.choice(_NUMERIC_TEMPLATES)
    return lambda value: template.replace("@", value)


def sample_chat_formatter(example: WorkedExample, rng: Random) -> AnswerFormatter:
    """Like `sample_bare_formatter`, but often a full sentence followed by a remark."""
    template = (
        chat_phrasing.sample_answer_template(rng)
        if rng.random() < 0.6
        else rng.choice(_NUMERIC_TEMPLATES)
    )
    remark = chat_phrasing.sample_remark(example, rng) if rng.random() < 0.4 else ""
    if remark and template.endswith(".") and rng.random() < 0.7:
        remark = " " + remark.lstrip()
    return lambda value: template.replace("@", value) + remark


def append_options(question: str, option_texts: dict[str, str], rng: Random) -> str:
    label = rng.choice(_LABELS)
    separator = rng.choice(["\n", "\n", "\n", "\n", " ", "  ", ", "])
    heading = rng.choice(["\n", "\n", "\n", "\n\n", "\nOptions:\n", " "])
    if rng.random() < 0.2:
        extra_option = rng.choice(["None of these", "None", "Cannot be determined"])
        next_letter = chr(ord(max(option_texts)) + 1)
        option_texts = option_texts | {next_letter: extra_option}
    return (
        question
        + heading
        + separator.join(label.format(letter) + value for letter, value in option_texts.items())
    )


def _sample_layout(example: WorkedExample, template: str, rng: Random) -> AnswerFormatter:
    inline = example.working.endswith(".") and rng.random() < 0.25
    gap = " " if inline else rng.choice(["\n"] * 6 + ["\n\n", "\n\n", "\r\n"])
    end = rng.choice([""] * 9 + ["\n"])
    return lambda answer: example.working + gap + template.replace("@", answer) + end
