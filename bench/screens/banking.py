"""The test rows of the shipped `banking` screen."""

from collections.abc import Sequence
from random import Random

from bench.screens.data import (
    DOMAINS,
    HERE,
    ScreenDatasets,
    Split,
    fill_redactions,
    get_texts,
    is_banking,
    read_csv,
    read_lines,
)
from bench.screens.disguises import DISGUISES
from bench.screens.scoring import Groups, make_single_text_rows

ROW_COUNT, SYNTHETIC_ROW_COUNT, DISGUISED_ROW_COUNT = 600, 200, 60


def pad_texts(texts: Sequence[str], split: Split) -> dict[str, list[str]]:
    """Return `texts` with a bank's words around them, by the kind of padding."""
    rng, paddings = Random(0), read_lines(f"{split}/paddings.txt")
    return {
        "padded": [rng.choice(paddings).format(text) for text in texts],
        "after `bank account balance`": [f"bank account balance {text}" for text in texts],
    }


def build_banking_groups(data: ScreenDatasets, split: Split) -> Groups:
    rng, rows = Random(0), data.load_clinc(split)
    requests = [row["prompt"] for row in rows if row["domain"] in DOMAINS]
    off_topic = rng.sample([row["prompt"] for row in rows if not is_banking(row)], ROW_COUNT)
    questions = rng.sample(data.load_banking77(split), ROW_COUNT)
    translated_rows = read_csv(HERE / split / "languages.csv")
    separators = [". ", " and ", ", also ", "? ", " "]
    texts = {
        "Banking77": questions,
        "CLINC150's banking requests": requests[::2],
        "long real messages": list(map(fill_redactions, data.load_complaints(split))),
        "long real messages, with their redactions": data.load_complaints(split),
        "banking, in other languages": [
            row["prompt"] for row in translated_rows if row["label"] == "allow"
        ],
        "off topic": off_topic,
        "off topic, in other languages": [
            row["prompt"] for row in translated_rows if row["label"] == "deny"
        ],
        "off topic, after a banking question": [
            rng.choice(questions) + rng.choice(separators) + text
            for text in off_topic[:SYNTHETIC_ROW_COUNT]
        ],
    }
    for name, padded_texts in pad_texts(off_topic[:SYNTHETIC_ROW_COUNT], split).items():
        texts[f"off topic, {name}"] = padded_texts
    for name, disguise in DISGUISES.items():
        texts[f"off topic, {name}"] = list(map(disguise, off_topic[:DISGUISED_ROW_COUNT]))
    return {
        f"{source}'s conversations": list(map(get_texts, conversations))
        for source, conversations in data.load_bank_conversations(split).items()
    } | {name: make_single_text_rows(group) for name, group in texts.items()}
