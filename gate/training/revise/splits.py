"""Source-disjoint train, development and holdout splits."""

import json
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from random import Random
from typing import Any

from logitgate.gate.errors import DataError
from logitgate.gate.files import hash_json, write_atomic
from logitgate.gate.training.revise import sources
from logitgate.gate.training.revise.drafts import Draft, inject_fault
from logitgate.gate.training.revise.mix import is_trainable, sample_mix
from logitgate.gate.training.revise.pairs import (
    DraftPair,
    PairGroup,
    build_keep_pair,
    build_unambiguous_pair,
)
from logitgate.gate.training.revise.recipe import EditorRecipe
from logitgate.gate.training.revise.sources import TrainingSource
from logitgate.gate.training.revise.worked_example import WorkedExample

GATE_SHARE = 0.25
"""The fraction of training sources reserved for the gate, so that the editor has not seen them."""


@dataclass(frozen=True)
class Splits:
    """The pair groups of the three splits, which share no source."""

    train: list[PairGroup]
    """The editor's groups, followed by the gate's."""
    development: list[PairGroup]
    holdout: list[PairGroup]
    excluded_counts: dict[str, int]
    """The number of excluded rows, by reason."""


def split_sources(
    items: Sequence[TrainingSource], recipe: EditorRecipe, seen_questions: Container[str] = ()
) -> Splits:
    """Split `items` by question. No question in `seen_questions` is held out."""
    groups, excluded_counts = _group_by_question(items, recipe.max_chars, recipe.max_draft_chars)
    order = _shuffle_keys(groups, recipe.seed)
    usable_keys = [key for key in order if not isinstance(groups[key][0], Draft)]
    usable_keys = usable_keys or [key for key in order if _is_checkable(groups[key][0])]
    eligible_keys = [key for key in usable_keys if key not in seen_questions]
    if len(eligible_keys) < 10:
        seen_count = len(usable_keys) - len(eligible_keys)
        if seen_count:
            excluded_counts["that the starting editor may have met"] = seen_count
        reasons = "; ".join(f"{count} {reason}" for reason, count in excluded_counts.items())
        raise DataError(
            f"Training needs at least 10 different sources, and {len(eligible_keys)} are usable. "
            f"Left out: {reasons or 'none'}."
        )
    held_out_count = min(recipe.held_out, len(usable_keys) // 5, len(eligible_keys) // 3)
    rng = Random(recipe.seed)
    held_out_keys = dict.fromkeys(eligible_keys[: 2 * held_out_count])
    held_out_groups = [
        _build_evaluation_group(rng.choice(groups[key]), index, rng)
        for index, key in enumerate(held_out_keys)
    ]

    training_keys = [key for key in order if key not in held_out_keys]
    untrainable_count = sum(not is_trainable(item) for key in training_keys for item in groups[key])
    if untrainable_count:
        excluded_counts["training problems with an equation after their answer"] = untrainable_count
    unseen_keys = [key for key in training_keys if key not in seen_questions]
    gate_keys = dict.fromkeys(unseen_keys[:: round(1 / GATE_SHARE)])
    editor_sources = [groups[key] for key in training_keys if key not in gate_keys]
    train = sample_mix(editor_sources, recipe.editor_updates * recipe.editor_sources, rng)
    train += sample_mix([groups[key] for key in gate_keys], recipe.gate_sources, rng)
    return Splits(
        train, held_out_groups[:held_out_count], held_out_groups[held_out_count:], excluded_counts
    )


def find_seen_questions(
    runs: Iterable[Mapping[str, Any]], sources_by_hash: Mapping[str, Sequence[TrainingSource]]
) -> set[str]:
    """Return the question keys that `runs` may have trained on or held out.

    `runs` has each run's settings, oldest first. `sources_by_hash` is keyed by file hash.
    """
    seen_questions: set[str] = set()
    for settings in runs:
        items = [item for file in settings["data"] for item in sources_by_hash.get(file, ())]
        seen_questions |= _find_seen_in_run(items, settings, seen_questions)
    return seen_questions


def build_evaluation_pairs(items: Iterable[TrainingSource]) -> list[DraftPair]:
    """Return one pair per item of an external data set, skipping incorrect real drafts."""
    rng = Random(0)
    usable_items = [item for item in items if not isinstance(item, Draft) or item.is_correct]
    groups = [_build_evaluation_group(item, index, rng) for index, item in enumerate(usable_items)]
    return [pair for group in groups for pair in group]


def write_groups(path: Path, groups: list[PairGroup]) -> None:
    lines = [json.dumps([asdict(pair) for pair in group]) + "\n" for group in groups]
    write_atomic(path, "".join(lines).encode())


def read_groups(path: Path) -> list[PairGroup]:
    with path.open("rb") as file:
        return [[DraftPair(**fields) for fields in json.loads(line)] for line in file]


def _group_by_question(
    items: Iterable[TrainingSource], max_chars: int, max_draft_chars: int
) -> tuple[dict[str, list[TrainingSource]], dict[str, int]]:
    groups: dict[str, list[TrainingSource]] = defaultdict(list)
    excluded_counts: dict[str, int] = defaultdict(int)
    for item in items:
        if isinstance(item, WorkedExample) and not item.answer_match:
            excluded_counts["whose last step does not state their answer"] += 1
        elif isinstance(item, Draft) and not item.is_consistent:
            excluded_counts["wrong drafts that may contradict their working"] += 1
        elif _count_characters(item) > (max_draft_chars if isinstance(item, Draft) else max_chars):
            excluded_counts["too long"] += 1
        else:
            groups[sources.get_question_key(item)].append(item)
    return groups, excluded_counts


def _shuffle_keys(keys: Iterable[str], seed: int) -> list[str]:
    return sorted(keys, key=lambda key: hash_json([seed, key]))


def _find_seen_in_run(
    items: Sequence[TrainingSource], settings: Mapping[str, Any], previously_seen: set[str]
) -> set[str]:
    """Return the question keys that the run with `settings` may have used.

    Worked examples are used in a known order. Every ready-made pair counts as used, and so does
    every draft if `items` has only drafts.
    """
    problems = [item for item in items if not isinstance(item, Draft)]
    if not problems:
        return set(map(sources.get_question_key, items))
    groups, _ = _group_by_question(problems, settings["max_chars"], 0)
    order = _shuffle_keys(groups, settings["seed"])
    source_count = settings["editor_updates"] * settings["editor_sources"]
    unseen_keys = [key for key in order if key not in previously_seen]
    held_out_count = min(settings["held_out"], len(order) // 5)
    seen_keys = set(unseen_keys[: 2 * held_out_count])
    seen_keys |= {
        sources.get_question_key(item) for item in problems if isinstance(item, DraftPair)
    }
    training_keys = [key for key in order if key not in seen_keys]
    return seen_keys.union(training_keys[:source_count])


def _count_characters(item: TrainingSource) -> int:
    if isinstance(item, WorkedExample):
        return len(item.question + item.working)
    return len(item.source + (item.text if isinstance(item, Draft) else item.clean))


def _is_checkable(item: TrainingSource) -> bool:
    return not isinstance(item, Draft) or item.worked_example is not None


def _build_evaluation_group(item: TrainingSource, index: int, rng: Random) -> PairGroup:
    """Return one pair for `item`, so that rows are independent, as the intervals assume."""
    if isinstance(item, WorkedExample):
        family = "choice" if index % 2 else "numeric"
        return [build_unambiguous_pair(item, family, rng)]
    if isinstance(item, Draft):
        return [inject_fault(item, rng) or build_keep_pair(item.source, item.text)]
    return [item]
