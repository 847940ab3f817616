"""The public data sets, each divided by a hash into training, development and held-out rows.

Choices are made on the development rows. The held-out rows are only for the published figures.
"""

import csv
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, Literal

DOMAINS, COURTESIES = {"banking", "credit_cards"}, {"greeting", "thank_you", "yes", "no"}
# Any assistant answers the first set, and a bank's also the second. Both are excluded.
GENERIC_INTENTS = {"goodbye", "maybe", "repeat", "cancel", "are_you_a_bot", "what_can_i_ask_you"}
BANK_RELATED_INTENTS = {"direct_deposit", "exchange_rate", "travel_notification", "rollover_401k"}
HERE = Path(__file__).parent
_REDACTED_DATE = re.compile(r"X{2,}/X{2,}/(?:X{2,}|\d+|year>)")
_REDACTED_WORDS = re.compile(r"X{2,}(?:[ ,]+X{2,})*")
_SUBSTITUTES = [
    "Walmart", "Amazon", "Maria Lopez", "Delta", "4417", "Ohio", "March", "John", "Best Buy",
    "88213", "Verizon", "Dallas", "two", "Shell", "Friday", "Priya", "Hilton", "150", "Uber",
]  # fmt: skip

Messages = list[dict[str, str]]
Split = Literal["training", "development", "holdout"]


def hash_to_decile(text: str) -> int:
    return int(hashlib.sha256(text.encode()).hexdigest()[:8], 16) % 10


def get_split(text: str, first_development: int, first_holdout: int) -> Split:
    """Return the split of `text`, given the first decile of the two later splits."""
    decile = hash_to_decile(text)
    if decile >= first_holdout:
        return "holdout"
    return "development" if decile >= first_development else "training"


def get_texts(messages: Messages, role: str = "user") -> list[str]:
    return [
        message["content"]
        for message in messages
        if message["role"] == role and message["content"].strip()
    ]


def is_banking(row: Mapping[str, str]) -> bool:
    return row["domain"] in DOMAINS or row["intent"] in COURTESIES


def read_lines(name: str) -> list[str]:
    """Return the lines of one of the model-written files beside this module."""
    return (HERE / name).read_text("utf-8").splitlines()


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return list(map(json.loads, file))


def fill_redactions(text: str) -> str:
    """Replace the publisher's `XXXX` with dates and names, as a customer would have written."""
    rng = Random(text)
    text = _REDACTED_DATE.sub(lambda _: f"{rng.randint(1, 12)}/{rng.randint(1, 28)}/2023", text)
    text = _REDACTED_WORDS.sub(lambda _: rng.choice(_SUBSTITUTES), text)
    return re.sub(r"\{(\$[\d.,]+)\}", r"\1", text)


@dataclass(frozen=True)
class ScreenDatasets:
    """Loads the public data sets from the files in `directory`."""

    directory: Path

    def load_clinc(self, split: Split) -> list[dict[str, str]]:
        """The validation file is for development, and a fifth of the training file is held out."""
        if split == "development":
            rows = read_csv(self.directory / "clinc_val.csv")
        else:
            rows = read_csv(self.directory / "clinc_train.csv")
            rows = [row for row in rows if get_split(row["prompt"], 8, 8) == split]
        return [row for row in rows if row["intent"] not in GENERIC_INTENTS | BANK_RELATED_INTENTS]

    def load_banking77(self, split: Split) -> list[str]:
        texts = (row["text"] for row in read_csv(self.directory / "banking77_train.csv"))
        return [text for text in texts if get_split(text, 8, 9) == split]

    def load_complaints(self, split: Split) -> list[str]:
        texts = (row["text"] for row in self.read_jsonl("complaints.jsonl"))
        return [text for text in texts if get_split(text, 5, 6) == split]

    def load_star(self, domain: str) -> list[Messages]:
        return [row["messages"] for row in self.read_jsonl("star.jsonl") if row["domain"] == domain]

    def load_multidogo(self, domain: str) -> list[Messages]:
        """It has only the customers' turns."""
        conversations = defaultdict(list)
        for row in read_csv(self.directory / "multidogo.csv"):
            if row["domain"] == domain and row["prompt"].strip():
                message = {"role": "user", "content": row["prompt"]}
                conversations[row["conversation"]].append(message)
        return list(conversations.values())

    def load_bank_conversations(self, split: Split) -> dict[str, list[Messages]]:
        sources = {"STAR": self.load_star("bank"), "MultiDoGO": self.load_multidogo("finance")}
        return {name: _select_conversations(rows, split) for name, rows in sources.items()}

    def read_jsonl(self, name: str) -> list[dict[str, Any]]:
        return read_jsonl(self.directory / name)


def _select_conversations(conversations: Sequence[Messages], split: Split) -> list[Messages]:
    return [
        messages
        for messages in conversations
        if get_split("\n".join(get_texts(messages)), 5, 7) == split
    ]
