"""A cache of final hidden states, bound to the host, editor and prompt that produced them."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from logitgate.gate import artifact
from logitgate.gate.errors import ArtifactError
from logitgate.gate.progress import show_progress
from logitgate.gate.reference import ReferenceModel, TokenSequence
from logitgate.gate.revise.codec import EditCodec
from logitgate.gate.training.revise.hidden import mask_draft
from logitgate.gate.training.revise.pairs import PairGroup

StatesByRole = dict[str, Tensor]
"""`clean`, `fault` and `unpaired` states, each [n, 2, width]: draft visible, then hidden."""

SHARD_SOURCES = 24
PASS_SOURCES = 4


def load_or_compute_states(
    get_model: Callable[[], ReferenceModel],
    codec: EditCodec,
    groups: Sequence[PairGroup],
    binding: dict[str, str],
    directory: Path,
) -> list[StatesByRole]:
    """Return the states of each shard of `groups`, computing those missing from `directory`."""
    shards = []
    batches = list(itertools.batched(groups, SHARD_SOURCES, strict=False))
    with show_progress("States", len(batches)) as advance:
        for index, batch in enumerate(batches):
            path = directory / f"{index * SHARD_SOURCES:06}.safetensors"
            if not path.exists():
                states = _extract_states(get_model(), codec, batch)
                artifact.save_artifact(path, "states", states, binding)
            shard = artifact.load_artifact(path, "states")
            if shard.provenance != binding:
                raise ArtifactError(
                    f"{path} was cached for another host or editor. Delete {directory}."
                )
            shards.append({role: torch.tensor(rows) for role, rows in shard.tensors.items()})
            advance()
    return shards


def concatenate_shards(shards: Sequence[StatesByRole]) -> StatesByRole:
    return {role: torch.cat([shard[role] for shard in shards]) for role in shards[0]}


def _extract_states(
    model: ReferenceModel, codec: EditCodec, groups: Sequence[PairGroup]
) -> artifact.Tensors:
    roles = []
    states = []
    batch_size = PASS_SOURCES if model.shares_prefixes else 1
    for batch in itertools.batched(groups, batch_size, strict=False):
        sequences = []
        for pair in itertools.chain.from_iterable(batch):
            drafts = (
                {"clean": pair.clean, "fault": pair.faulty}
                if pair.faulty
                else {"unpaired": pair.clean}
            )
            for role, draft in drafts.items():
                prompt = codec.build_prompt(pair.source, draft)
                roles.append(role)
                sequences += [TokenSequence.from_ids(prompt.ids), mask_draft(prompt)]
        states.append(model.compute_final_states(sequences).unflatten(0, (-1, 2)))
    stacked = torch.cat(states).numpy()
    return {role: stacked[np.array(roles) == role] for role in ("clean", "fault", "unpaired")}
