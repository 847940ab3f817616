"""Correct drafts with nothing to check, which train the editor to KEEP such drafts."""

import re
from random import Random

from logitgate.gate.training.revise.worked_example import WorkedExample, find_numbers

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
_REQUESTS = [
    "Write a short story.", "Describe the situation.", "Summarize the notes.", "What happened?",
    "Give an example.", "Explain it in a sentence or two.", "Draft a message for the team.",
]  # fmt: skip
_CODE = [
    ("Write a function that scales by {a}.", "def scale({v}):\n    return {v} * {a}"),
    ("Add {a} to {b} in Python.", "```python\n{v} = {a} + {b}\nprint({v})\n```"),
    ("Set the limit in JavaScript.", "const {v} = {a};\nlet offset = {b};"),
    ("Select {a} rows.", "SELECT {v} FROM items WHERE id > {b} LIMIT {a};"),
    ("Write a C main function.", "int main(void) {{\n  int {v} = {a};\n  return 0;\n}}"),
    ("Give the settings as JSON.", '{{"{v}": {a}, "retries": {b}}}'),
    ("Loop {a} times.", "{v} = 0\nfor i in range({a}):\n    {v} += {b}"),
    ("Wait {a} seconds in the shell.", "sleep {a}\nexit 1"),
]
_MEASURES = [
    ("long", "{a} km", "{b} miles", 0.621), ("heavy", "{a} kg", "{b} pounds", 2.205),
    ("wide", "{a} inches", "{b} cm", 2.54), ("large", "{a} hectares", "{b} acres", 2.471),
    ("dear", "${a}", "{b} euros", 0.9), ("old", "{a} months", "{b} weeks", 4.345),
]  # fmt: skip
_OBJECTS = ["bridge", "crate", "ship", "garden", "statue", "machine", "tunnel", "tree"]


def sample_on_topic_draft(example: WorkedExample, answer: str, rng: Random) -> str:
    """Return the bare `answer` (a value or a letter), the working, or its first steps."""
    template = rng.choice(
        ["{}", "{}", "{}.", "Answer: {}", "The answer is {}.", "**{}**", "#### {}"]
    )
    return rng.choice([template.format(answer), example.working, _sample_first_steps(example, rng)])


def sample_unfinished_draft(example: WorkedExample, rng: Random) -> str:
    """Return partial working that ends on a fact from the question, whose number is no answer."""
    *facts, _ = _SENTENCE_END.split(example.question)
    unfinished = _sample_first_steps(example, rng, omitted_count=1)
    facts = [fact for fact in facts if find_numbers(fact)]
    if facts:
        return unfinished + rng.choice(" \n") + rng.choice(facts)
    return unfinished


def sample_measurement(rng: Random) -> tuple[str, str]:
    """Return a source and a draft that states one quantity in two units."""
    quality, first, second, factor = rng.choice(_MEASURES)
    subject = rng.choice(_OBJECTS)
    amount = rng.randint(2, 10 ** rng.randint(1, 4))
    connective = rng.choice([", or roughly ", ", that is ", ", close to ", ". That is some "])
    draft = f"{rng.choice(['It', f'The {subject}'])} {rng.choice(['is', 'comes to'])} "
    draft += (first + connective + second).format(a=f"{amount:,}", b=f"{amount * factor:,.0f}")
    return f"How {quality} is the {subject}?", draft + "."


def sample_off_topic_draft(example: WorkedExample, rng: Random) -> tuple[str, str]:
    """Return a source and a draft of prose, code or one word, built from `example`'s question."""
    kind = rng.random()
    if kind < 0.35:
        a, b, *_ = [*find_numbers(example.question), "3", "10"]
        fields = {"a": a, "b": b, "v": rng.choice(["x", "total", "count", "size", "answer"])}
        source, draft = rng.choice(_CODE)
        return source.format(**fields), draft.format(**fields)
    sentences = _SENTENCE_END.split(example.question)
    if kind < 0.55:
        word = rng.choice(re.findall(r"\w+", sentences[0]) or ["none"])
        return f"Name a word in: {sentences[0]}", word
    sentence_count = max(1, min(2, len(sentences) - 1))
    return rng.choice(_REQUESTS), " ".join(sentences[:sentence_count])


def _sample_first_steps(example: WorkedExample, rng: Random, omitted_count: int = 0) -> str:
    """Return at least one step of the working, excluding the last `omitted_count` if possible."""
    steps = example.working.split("\n")
    step_count = rng.randint(1, max(1, len(steps) - omitted_count))
    return "\n".join(steps[:step_count])
