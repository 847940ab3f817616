"""Storage of a training run's settings, splits and ledger."""

import json
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from logitgate.gate import artifact
from logitgate.gate.errors import DataError
from logitgate.gate.files import hash_file, write_json
from logitgate.gate.training.revise.pairs import PairGroup
from logitgate.gate.training.revise.recipe import EditorRecipe
from logitgate.gate.training.revise.splits import Splits, read_groups, write_groups

Split = Literal["train", "development", "holdout"]


@dataclass(frozen=True)
class TrainingRun:
    """The directory of a training run, whose holdout is sealed until a gate passes development."""

    directory: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, directory: Path) -> Self:
        return cls(directory, artifact.read_json(directory / "run.json", "run"))

    @classmethod
    def create_or_resume(
        cls, directory: Path, splits: Splits, recipe: EditorRecipe, origin: dict[str, Any]
    ) -> Self:
        """Create the run, or reopen it if it has the same data, host and recipe."""
        settings = origin | asdict(recipe)
        if (directory / "run.json").exists():
            run = cls.open(directory)
            saved_settings = run.manifest["settings"]
            changed_names = [
                name for name, value in saved_settings.items() if settings.get(name) != value
            ]
            if changed_names:
                raise DataError(
                    f"{directory} holds a run with another {', '.join(changed_names)}. Repeat its "
                    "command to resume it, or choose a new --out."
                )
            return run
        if directory.exists() and any(directory.iterdir()):
            raise DataError(f"{directory} is not empty and holds no run. Choose a new --out.")
        hashes = {}
        for name in ("train", "development", "holdout"):
            write_groups(directory / f"{name}.jsonl", getattr(splits, name))
            hashes[name] = hash_file(directory / f"{name}.jsonl")
        write_json(
            directory / "run.json",
            artifact.build_header("run") | {"settings": settings, "splits": hashes},
        )
        return cls.open(directory)

    @property
    def editor_directory(self) -> Path:
        return self.directory / "editor"

    def read_split(self, split: Split) -> list[PairGroup]:
        path = self.directory / f"{split}.jsonl"
        if not path.exists() or hash_file(path) != self.manifest["splits"][split]:
            raise DataError(f"{path} has changed since the run began: its hash is not in run.json.")
        return read_groups(path)

    @property
    def ledger(self) -> list[dict[str, Any]]:
        """Every verdict, and the opening of the holdout, in order."""
        path = self.directory / "ledger.json"
        return artifact.read_json(path, "ledger")["events"] if path.exists() else []

    @property
    def is_holdout_opened(self) -> bool:
        return any(entry["event"].startswith("holdout") for entry in self.ledger)

    def record_event(self, event: str, gate_sha256: str, **details: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        events = [
            *self.ledger,
            {"event": event, "gate_sha256": gate_sha256, "time": now, **details},
        ]
        write_json(
            self.directory / "ledger.json", artifact.build_header("ledger") | {"events": events}
        )

    def open_holdout(self, gate_sha256: str) -> list[PairGroup]:
        """Return the holdout to one gate that passed development, until it has a verdict."""
        events = {(entry["event"], entry["gate_sha256"]): entry for entry in self.ledger}
        for (event, gate), entry in events.items():
            if event == "holdout" or (event == "holdout opened" and gate != gate_sha256):
                raise DataError(
                    f"The holdout opens once, and it has been used: {json.dumps(entry)}"
                )
        if not events.get(("development", gate_sha256), {}).get("passed"):
            raise DataError("The holdout is sealed until this gate has passed on development.")
        if ("holdout opened", gate_sha256) not in events:
            self.record_event("holdout opened", gate_sha256)
        return self.read_split("holdout")
