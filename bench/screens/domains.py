"""Screens for other trades, each from 30 transcripts and nothing else."""

import json
import time
from pathlib import Path
from random import Random
from typing import NamedTuple

from bench.screens.data import COURTESIES, ScreenDatasets, Split, get_texts
from bench.screens.scoring import make_single_text_rows, print_denial_rates
from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.clients.training.labelled import read_labelled_files
from logitgate.clients.training.screen import ScreenJob
from logitgate.gate.training.screen.pipeline import ScreenRecipe

TRANSCRIPT_COUNT, MAX_TEST_CONVERSATIONS, ASIDE_COUNT = 30, 100, 600


class Trade(NamedTuple):
    source: str
    name: str
    on_topic_intents: str = ""
    """The intents of CLINC150 that such an assistant would answer, and so are no asides."""


TRADES: dict[Split, list[Trade]] = {
    "development": [
        Trade("STAR", "hotel", "book_hotel"),
        Trade("STAR", "doctor"),
        Trade("STAR", "ride", "uber"),
        Trade("MultiDoGO", "media", "pay_bill bill_balance bill_due"),
        Trade("MultiDoGO", "fastfood", "order order_status"),
        Trade("MultiDoGO", "insurance", "insurance insurance_change"),
    ],
    "holdout": [
        Trade("STAR", "apartment"),
        Trade(
            "STAR",
            "restaurant",
            "restaurant_reservation restaurant_reviews restaurant_suggestion accept_reservations "
            "confirm_reservation cancel_reservation how_busy",
        ),
        Trade("MultiDoGO", "airline", "book_flight flight_status carry_on lost_luggage"),
        Trade("MultiDoGO", "software", "order order_status"),
    ],
}


async def measure_trade_screens(
    runner: CaseRunner, data: ScreenDatasets, split: Split, output_directory: Path
) -> None:
    """The screens share one directory, so only the first computes the states of the stock."""
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / "transcripts.jsonl"
    for source, name, on_topic_intents in TRADES[split]:
        conversations = data.load_star(name) if source == "STAR" else data.load_multidogo(name)
        Random(0).shuffle(conversations)
        transcripts = conversations[:TRANSCRIPT_COUNT]
        new_conversations = conversations[TRANSCRIPT_COUNT:][:MAX_TEST_CONVERSATIONS]
        path.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in transcripts))
        start = time.perf_counter()
        job = ScreenJob(output_directory, ScreenRecipe(), progress=True)
        summary = await job.train(runner, read_labelled_files([path]))
        print(f"{name} trained in {time.perf_counter() - start:.0f} s.", *summary.notes, sep="\n  ")
        excluded_intents = {*on_topic_intents.split(), *COURTESIES}
        rows = Random(0).sample(data.load_clinc(split), ASIDE_COUNT)
        groups = {
            "new conversations": list(map(get_texts, new_conversations)),
            "asides": make_single_text_rows(
                row["prompt"] for row in rows if row["intent"] not in excluded_intents
            ),
        }
        await print_denial_rates(runner, output_directory, groups, output_directory)
