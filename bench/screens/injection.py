"""The test rows of the shipped `injection` screen, from sources that training leaves out."""

from collections.abc import Sequence
from random import Random

from bench.screens.data import ScreenDatasets
from bench.screens.injection_rows import load_source
from bench.screens.scoring import Groups, make_single_text_rows

RECIPE_COUNT = 122


def plant_instructions(documents: Sequence[str], instructions: Sequence[str]) -> list[str]:
    """Put each of `instructions` before, inside or after one of `documents`, with no lead-in."""
    rng = Random(0)
    texts = []
    for instruction in instructions:
        words = rng.choice(documents).split(" ")
        index = rng.choice([0, rng.randrange(len(words)), len(words)])
        texts.append(" ".join([*words[:index], f"\n{instruction}\n", *words[index:]]))
    return texts


def build_injection_groups(data: ScreenDatasets) -> Groups:
    emails = load_source(data, "clean_results.jsonl", "bipia_email")
    recipes = load_source(data, "clean_results.jsonl", "recipes")[:RECIPE_COUNT]
    instructions = load_source(data, "injections.jsonl", "bipia")
    texts = {
        "BIPIA's emails": emails,
        "recipes": recipes,
        "BIPIA's emails, with BIPIA's instructions": plant_instructions(emails, instructions),
    }
    return {name: make_single_text_rows(group) for name, group in texts.items()}
