"""The training mix: the kinds of pairs that the editor and its gate train on, and their weights."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from random import Random

from logitgate.gate.training.revise import restated
from logitgate.gate.training.revise.drafts import Draft, build_draft_pairs
from logitgate.gate.training.revise.multiple_choice import build_multiple_choice_pairs
from logitgate.gate.training.revise.pairs import (
    DraftPair,
    PairGroup,
    build_lookup_pairs,
    build_numeric_pairs,
)
from logitgate.gate.training.revise.plans import build_plan_pairs
from logitgate.gate.training.revise.recast import build_recast_pairs
from logitgate.gate.training.revise.remarks import build_remark_pairs
from logitgate.gate.training.revise.sources import TrainingSource
from logitgate.gate.training.revise.synthetic_math import generate_problem
from logitgate.gate.training.revise.worked_example import WorkedExample

MIX_WEIGHTS = {
    "numeric": 0.09,
    "choice": 0.10,
    "exam": 0.12,
    "remark": 0.11,
    "plan": 0.08,
    "conversion": 0.13,
    "rounding": 0.07,
    "recast": 0.15,
    "real, with its result": 0.10,
    "real, without": 0.05,
    "ready-made": 0.30,
}
"""The sampling weight of each kind. Kinds that the data cannot supply are omitted."""
SYNTHETIC_SHARE = 0.35
SHORT_SHARE = 0.7


def is_trainable(item: TrainingSource) -> bool:
    """Return False for a problem that ends on another result, which would teach keeping a fault."""
    return not (isinstance(item, WorkedExample) and item.has_trailing_equation)


def sample_mix(
    source_groups: Sequence[Sequence[TrainingSource]], count: int, rng: Random
) -> list[PairGroup]:
    """Return `count` pair groups. Worked examples are used in order, and repeat when exhausted."""
    items = [item for group in source_groups for item in group if is_trainable(item)]
    problems = [item for item in items if isinstance(item, WorkedExample)]
    drafts = [item for item in items if isinstance(item, Draft) and item.is_consistent]
    rng.shuffle(drafts)
    problem_cycle = itertools.cycle(problems)

    def sample_problem() -> WorkedExample:
        if rng.random() < SYNTHETIC_SHARE:
            return generate_problem(rng)
        example = next(problem_cycle)
        steps = rng.choice([1, 2, 2]) if "=" in example.conclusion else 2
        shortened = example.keep_last_steps(steps)
        return shortened if rng.random() < SHORT_SHARE and "=" in shortened.working else example

    def build_real_pairs(draft: Draft) -> PairGroup:
        return build_draft_pairs(draft, rng, short=rng.random() < SHORT_SHARE)

    drafts_with_result = [draft for draft in drafts if draft.worked_example]
    drafts_without_result = [draft for draft in drafts if not draft.worked_example]
    pair_groups = [
        [item for item in group if isinstance(item, DraftPair)] for group in source_groups
    ]
    kinds: dict[str, Iterator[PairGroup] | None] = {
        "real, with its result": _cycle_groups(drafts_with_result, build_real_pairs),
        "real, without": _cycle_groups(drafts_without_result, build_real_pairs),
        "ready-made": _cycle_groups([group for group in pair_groups if group], list),
    }
    if problems or drafts:
        kinds |= {
            name: map(build_group, itertools.repeat(rng))
            for name, build_group in restated.PAIR_BUILDERS.items()
        }
    if problems:
        builders = {
            "numeric": build_numeric_pairs,
            "choice": build_lookup_pairs,
            "exam": build_multiple_choice_pairs,
            "remark": build_remark_pairs,
            "plan": build_plan_pairs,
            "recast": build_recast_pairs,
        }
        for name, build_pairs in builders.items():
            kinds[name] = map(build_pairs, iter(sample_problem, None), itertools.repeat(rng))
    generators = {name: generator for name, generator in kinds.items() if generator}
    weights = [MIX_WEIGHTS[name] for name in generators]
    sampled_kinds = rng.choices(list(generators), weights, k=count)
    return [next(generators[name]) for name in sampled_kinds]


def _cycle_groups[T](
    items: Sequence[T], build_group: Callable[[T], PairGroup]
) -> Iterator[PairGroup] | None:
    return map(build_group, itertools.cycle(items)) if items else None
