"""Templates for a chat model's final answer, and for the remarks that follow it."""

from decimal import Decimal
from random import Random

from logitgate.gate.training.revise.worked_example import (
    NUMBER,
    WorkedExample,
    find_numbers,
    normalize_number,
)

_OPENINGS = ["", "", "", "", "So ", "Therefore, ", "In short, ", "This means ", "### Answer\n"]
_CLAUSES = [
    "you need", "it takes", "that is", "there are", "they have", "she gets", "he pays", "it costs",
    "each one gets", "the total is", "we end up with", "it comes to", "that's", "it lasts",
    "you can have", "the amount is", "the group needs", "this leaves", "it measures", "it holds",
    "there will be", "you should get", "the figure we want is", "the job requires", "it equals",
]  # fmt: skip
_CLOSINGS = [".", ".", ".", ".", ".", " in all.", " altogether.", " in the end.", "!", ""]
_REMARKS = [
    "Let me know if you need {n} more examples.", "I can redo this for {m} if that helps.",
    "With {n} more it would be {m}.", "(Rounded estimates often give {m}.)", "Twice that is {d}.",
    "People often get {m} here by skipping a step.", "Check: {d} / 2 = {a}", "See page {m}.",
    "This took {n} steps.", "You might allow up to {p}% on top.", "Prices may vary by {p}%.",
    "To verify, {a} + {n} - {n} = {a}. Correct!", "Note that {s} was only an intermediate value.",
    "Double-check: working backwards gives {s} again.", "I am {p}% sure.", "Time: {n} s",
    "For comparison, the usual figure is {m}.", "Hope this helps! Ask me about part {n} next.",
    "Shall I show a second method?", "Do not confuse it with {s}.", "Next year it may reach {m}.",
    "Verification: substituting {a} back yields {s}, which matches.", "That's about {m} per year.",
    "Rule of thumb: keep a margin of {n}.", "If there were {n} of them, you would need {m}.",
    "In other units that is some {m}.", "That is {d} halves.", "(About {m} lb, if you prefer.)",
    "Per person it works out near {n}.", "In metric terms, roughly {m} cm.",
    "Or {p}% of the whole.", "Strictly speaking, {s} is only part of it.", "Good luck!",
    "One more would bring that to {m}.", "That leaves {n} to spare.", "Half as many would do {m}.",
    "Add {n} to be on the safe side.", "It could also be written with {s}.", "Easy, isn't it?",
    "The other figure, {s}, was not asked for.", "This makes {m} with the rest.", "Enjoy the day.",
    "Going faster could cut it to {n}.", "In a week that adds up to {m}.", "Not {m}, mind you.",
]  # fmt: skip
_CHOICE_REMARKS = [
    "Option {o} is a trap.", "{o} ignores the last step.", "Many pick {o} by mistake.",
    "Choice {o} comes from a wrong sign.", "Hope it helps.", "Takes about {n} minutes.",
    "({o} is too far off.)", "We can rule out {o} at once.",
]  # fmt: skip


def sample_answer_template(rng: Random) -> str:
    """Return a sentence that states an answer, with `@` as the answer's placeholder."""
    opening = rng.choice(_OPENINGS)
    clause = rng.choice(_CLAUSES)
    if not opening.endswith(" "):
        clause = clause.capitalize()
    return f"{opening}{clause} {rng.choice(['@', '@', '**@**'])}{rng.choice(_CLOSINGS)}"


def sample_remark(example: WorkedExample, rng: Random, letters: str = "") -> str:
    """Return a remark to follow the answer, whose numbers or `letters` are not answers."""
    answer = Decimal(normalize_number(example.answer) if NUMBER.fullmatch(example.answer) else 7)
    small_number = rng.randint(2, 12)
    other_numbers = [number for number in find_numbers(example.working) if number != example.answer]
    fields = {
        "a": answer,
        "d": 2 * answer,
        "n": small_number,
        "m": rng.choice([answer + small_number, answer * small_number, rng.randint(13, 400)]),
        "p": rng.randrange(5, 100, 5),
        "s": rng.choice(other_numbers or ["1"]),
        "o": rng.choice(letters or "A"),
    }
    text = rng.choice(_CHOICE_REMARKS if letters else _REMARKS).format(**fields)
    return rng.choice(["\n", "\n", "\n\n"]) + text
