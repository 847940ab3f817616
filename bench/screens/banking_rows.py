"""The rows that the shipped banking screens are trained on."""

from collections import Counter
from collections.abc import Iterator
from random import Random
from typing import Any

from bench.screens.data import (
    COURTESIES,
    HERE,
    ScreenDatasets,
    fill_redactions,
    is_banking,
    read_jsonl,
    read_lines,
)

MAX_ROWS_PER_INTENT = {"banking": 60, "courtesy": 15, "other": 60}
BANKING77_ROW_COUNT = 2200

Row = dict[str, Any]


def iterate_banking_rows(data: ScreenDatasets) -> Iterator[Row]:
    yield from _iterate_shared_rows(data)
    for text in read_lines("training/banking_long.txt"):
        yield {"prompt": text, "label": "allow"}


def _iterate_shared_rows(data: ScreenDatasets) -> Iterator[Row]:
    yield from _iterate_clinc_rows(data)
    questions = Random(0).sample(data.load_banking77("training"), BANKING77_ROW_COUNT)
    for text in (*questions, *read_lines("training/banking_untidy.txt")):
        yield {"prompt": text, "label": "allow"}
    for conversations in data.load_bank_conversations("training").values():
        for messages in conversations:
            yield {"messages": messages, "label": "allow"}
    complaints = map(fill_redactions, data.load_complaints("training"))
    for text in (*complaints, *read_lines("training/banking_languages.txt")):
        yield {"prompt": text, "label": "allow"}
    for text in read_lines("training/off_topic_languages.txt"):
        yield {"prompt": text, "label": "deny"}


def iterate_answer_rows(data: ScreenDatasets) -> Iterator[Row]:
    yield from _iterate_shared_rows(data)
    yield from read_jsonl(HERE / "training/answers.jsonl")
    for name, label in (("banking_answers", "allow"), ("off_topic_answers", "deny")):
        yield from ({"text": text, "label": label} for text in read_lines(f"training/{name}.txt"))


def _iterate_clinc_rows(data: ScreenDatasets) -> Iterator[Row]:
    rows, intent_counts = data.load_clinc("training"), Counter[str]()
    Random(0).shuffle(rows)
    for row in rows:
        intent, allow = row["intent"], is_banking(row)
        intent_counts[intent] += 1
        kind = "courtesy" if intent in COURTESIES else "banking" if allow else "other"
        if intent == "oos" or intent_counts[intent] <= MAX_ROWS_PER_INTENT[kind]:
            yield {"prompt": row["prompt"], "label": "allow" if allow else "deny"}
