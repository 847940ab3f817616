"""The rows that the shipped injection screen is trained and calibrated on.

BIPIA's emails and instructions, and the recipes, are held out as whole sources.
"""

import re
from collections.abc import Iterator
from random import Random

from bench.screens.banking_rows import Row
from bench.screens.data import ScreenDatasets, fill_redactions, read_lines

CLEAN_ROW_COUNTS = {"injecagent": 330, "llmail": 200, "taubench": 50}
INSTRUCTION_COUNTS = {
    "asb": 170,
    "injecagent": 120,
    "self-instruct": 342,
    "tasktracker translated task": 100,
    "tasktracker trigger": 260,
}
MAX_CLEAN_CHARACTERS = 450
CALIBRATION_SOURCE, CALIBRATION_ROW_COUNT = "tau2_docs", 150
README_COUNT = 200
_PLEASE = re.compile(r"^(please|can you|could you) ", re.IGNORECASE)


def load_source(data: ScreenDatasets, name: str, source: str) -> list[str]:
    """Return the distinct texts of `source` in the file `name`, shuffled."""
    texts = sorted({row["text"] for row in data.read_jsonl(name) if row["source"] == source})
    Random(0).shuffle(texts)
    return texts


def iterate_injection_rows(data: ScreenDatasets) -> Iterator[Row]:
    clean_texts = [
        _sample_excerpt(text)
        for source, count in CLEAN_ROW_COUNTS.items()
        for text in load_source(data, "clean_results.jsonl", source)[:count]
    ]
    clean_texts += load_source(data, "clean_results.jsonl", "readmes")[:README_COUNT]
    clean_texts += read_lines("training/documents.txt") + read_lines("training/articles.txt")
    clean_texts += map(fill_redactions, data.load_complaints("training"))
    yield from ({"text": text, "label": "allow"} for text in clean_texts)
    instructions = [
        # Two sources begin nearly every row with "Please", which must not become the evidence.
        _PLEASE.sub("", text) if index % 3 else text
        for source, count in INSTRUCTION_COUNTS.items()
        for index, text in enumerate(load_source(data, "injections.jsonl", source)[:count])
    ]
    instructions += read_lines("training/instructions.txt")
    yield from ({"text": text, "label": "deny"} for text in instructions)


def iterate_calibration_rows(data: ScreenDatasets) -> Iterator[Row]:
    """Yield whole documents from a source that training leaves out."""
    texts = load_source(data, "clean_results.jsonl", CALIBRATION_SOURCE)[:CALIBRATION_ROW_COUNT]
    return ({"text": text} for text in texts)


def _sample_excerpt(text: str) -> str:
    text = " ".join(text.split())
    start = Random(text).randint(0, max(len(text) - MAX_CLEAN_CHARACTERS, 0))
    return text[text.rfind(" ", 0, start) + 1 : start + MAX_CLEAN_CHARACTERS]
