"""The stages of a training run. A stage is skipped if its output exists, so a rerun resumes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.device import select_cpu_dtype
from logitgate.gate.errors import DataError
from logitgate.gate.reference import ReferenceModel
from logitgate.gate.revise.codec import EDIT_BUDGET, EditCodec
from logitgate.gate.revise.editor import Arm, Editor
from logitgate.gate.training.revise import splits
from logitgate.gate.training.revise.arms import train_arm
from logitgate.gate.training.revise.editor import train_editor
from logitgate.gate.training.revise.pairs import PairGroup
from logitgate.gate.training.revise.recipe import STAGES, EditorRecipe, Stage
from logitgate.gate.training.revise.run import TrainingRun
from logitgate.gate.training.revise.sources import TrainingSource
from logitgate.gate.training.revise.states import (
    StatesByRole,
    concatenate_shards,
    load_or_compute_states,
)
from logitgate.gate.training.revise.threshold import calibrate_threshold

_SPLIT_SETTINGS = ("data", "seed", "held_out", "max_chars", "max_draft_chars")


@dataclass(frozen=True)
class EditorTrainer:
    """Builds the splits, then trains an editor and its gates for `checkpoint`."""

    checkpoint: Checkpoint
    recipe: EditorRecipe
    initial_editor: Editor | None
    log: Callable[[str], None]

    def prepare_run(
        self, output_directory: Path, sources_by_hash: Mapping[str, Sequence[TrainingSource]]
    ) -> TrainingRun:
        """Split the sources and create or reopen the run.

        `sources_by_hash` is keyed by file hash.
        """
        file_hashes = list(sources_by_hash)
        items = [item for rows in sources_by_hash.values() for item in rows]
        origin: dict[str, Any] = {
            "data": file_hashes,
            "host": self.checkpoint.sha256,
            "start": None,
        }
        lineage = []
        if self.initial_editor:
            codec = EditCodec(ChatTokenizer.from_checkpoint(self.checkpoint))
            self.initial_editor.check_binding(self.checkpoint, codec)
            rank = self.initial_editor.config["r"]
            if rank != self.recipe.rank:
                raise DataError(f"The starting editor has rank {rank}. Pass --rank {rank}.")
            ancestor = self.initial_editor.manifest["training"] | {
                "editor_sha256": self.initial_editor.sha256
            }
            origin["start"] = ancestor
            while ancestor:
                if set(ancestor.get("data", ())) & set(file_hashes) and not ancestor.get(
                    "same_splits"
                ):
                    lineage.append(ancestor)
                ancestor = ancestor.get("start")
            if self._can_inherit_splits(self.initial_editor, file_hashes):
                self.log("The starting editor's holdout was never opened, so its splits are kept.")
                origin["same_splits"] = True
                lineage = lineage[1:]
        seen_questions = splits.find_seen_questions(reversed(lineage), sources_by_hash)
        dataset = splits.split_sources(items, self.recipe, seen_questions)
        self.log(
            f"Sources: {len(dataset.train)} for training (with exercises), "
            f"{len(dataset.development)} for development, {len(dataset.holdout)} sealed."
        )
        for reason, count in dataset.excluded_counts.items():
            self.log(f"Left out: {count} {reason}.")
        return TrainingRun.create_or_resume(output_directory, dataset, self.recipe, origin)

    def train(self, training_run: TrainingRun, until: Stage) -> None:
        """Run the stages up to and including `until`."""
        stages = STAGES[: STAGES.index(until) + 1]
        recipe = self.recipe
        if "editor" not in stages:
            return
        codec = EditCodec(ChatTokenizer.from_checkpoint(self.checkpoint))
        groups = self._filter_by_edit_budget(training_run.read_split("train"), codec)
        get_base_model = cache(lambda: ReferenceModel(self.checkpoint, select_cpu_dtype()))
        if not Editor.exists(training_run.editor_directory):
            train_editor(
                get_base_model(),
                codec,
                groups,
                recipe,
                training_run.directory,
                training_run.editor_directory,
                self.initial_editor,
            )
            Editor.freeze(
                training_run.editor_directory,
                self.checkpoint,
                codec,
                training_run.manifest["settings"],
            )
        if "states" not in stages:
            return

        editor = Editor.open(training_run.editor_directory)
        editor.check_binding(self.checkpoint, codec)

        @cache
        def get_edited_model() -> ReferenceModel:
            get_base_model().merge_editor(editor)
            return get_base_model()

        gate_groups = groups[-recipe.gate_sources :]
        shards = load_or_compute_states(
            get_edited_model, codec, gate_groups, editor.binding, training_run.directory / "states"
        )
        if "gates" in stages:
            self._train_gates(editor, shards)

    def _can_inherit_splits(self, initial_editor: Editor, file_hashes: list[str]) -> bool:
        """Return whether the splits of the run that produced `initial_editor` can be reused.

        That run must have a sealed holdout, the same split settings, and at least as many sources
        read.
        """
        if not (initial_editor.directory.parent / "run.json").exists():
            return False
        settings: dict[str, Any] = asdict(self.recipe) | {"data": file_hashes}
        training_run = TrainingRun.open(initial_editor.directory.parent)
        parent_settings = training_run.manifest["settings"]
        if (
            training_run.is_holdout_opened
            or parent_settings != initial_editor.manifest["training"]
            or parent_settings.get("same_splits")
        ):
            return False
        source_count = self.recipe.editor_updates * self.recipe.editor_sources
        if source_count > parent_settings["editor_updates"] * parent_settings["editor_sources"]:
            return False
        return all(settings[name] == parent_settings.get(name) for name in _SPLIT_SETTINGS)

    def _filter_by_edit_budget(self, groups: list[PairGroup], codec: EditCodec) -> list[PairGroup]:
        filtered_groups = [
            [
                pair
                for pair in group
                if not pair.faulty or codec.encode_script(pair.faulty, pair.clean)
            ]
            for group in groups
        ]
        dropped_count = sum(map(len, groups)) - sum(map(len, filtered_groups))
        if dropped_count:
            self.log(
                f"Left out: {dropped_count} pairs whose edit does not fit {EDIT_BUDGET} tokens."
            )
        if not any(pair.faulty for group in filtered_groups for pair in group):
            raise DataError(
                f"No pair's edit fits {EDIT_BUDGET} tokens. Use pairs whose `clean` and `faulty` "
                "texts differ in a shorter span."
            )
        return [group for group in filtered_groups if group]

    def _train_gates(self, editor: Editor, shards: list[StatesByRole]) -> None:
        states = concatenate_shards(shards)
        for arm in get_args(Arm):
            if editor.get_gate_path(arm).exists():
                continue
            provenance = {"arm": arm, "binding": editor.binding, "pairs": len(states["clean"])}
            if arm == "aligned":
                calibration = calibrate_threshold(shards, self.recipe)
                provenance |= calibration
                fields = [
                    f"{name.replace('_', ' ')} {value:g}" for name, value in calibration.items()
                ]
                self.log(", ".join(fields))
            gate = train_arm(arm, states, self.recipe)
            gate.save(editor.get_gate_path(arm), provenance)
