"""The last entry that this replica wrote, stored outside the log to detect a restore."""

import hashlib
import os
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from logitgate.gate import artifact
from logitgate.gate.files import encode_canonical_json
from logitgate.gate.protocol.chain import GENESIS

SQLITE = "sqlite"
_SIZE = 256


@dataclass
class HighWaterMark:
    """The contents of a `.mark` file in `state_dir`."""

    path: Path
    replica: str = field(default_factory=lambda: secrets.token_hex(6))
    sequence: int = 0
    link: str = GENESIS
    names: list[str] = field(default_factory=list)
    """The digests of its log's address, origin and configured audience."""
    _file: int | None = None

    @classmethod
    def read_file(cls, path: Path) -> Self:
        # It is not synced, so a crash may leave it empty or behind. Both are harmless.
        if not (path.exists() and path.read_bytes().strip(b"\0 ")):
            return cls(path)
        fields = artifact.read_json(path, "mark")
        return cls(
            path, fields["replica"], fields["sequence"], fields["link"], fields.get("names", [])
        )

    def move_to(self, sequence: int, link: str) -> None:
        if self._file is None:
            self._file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        self.sequence, self.link = sequence, link
        fields = {"replica": self.replica, "sequence": sequence, "link": link, "names": self.names}
        os.pwrite(
            self._file,
            encode_canonical_json(artifact.build_header("mark") | fields).ljust(_SIZE),
            0,
        )

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)


def list_mark_directories(state_dir: Path, process: int) -> list[Path]:
    """Return the directory of `process`, and for process 0 also those of all other processes."""
    if process == 0:
        others = sorted({path.parent for path in state_dir.glob("process-*/*.mark")})
        return [state_dir, *others]
    process_directory = state_dir / f"process-{process}"
    process_directory.mkdir(exist_ok=True)
    return [process_directory]


def find_marks(
    directory: Path, address: str, names: list[str], replicas: Collection[str]
) -> list[HighWaterMark]:
    """Return this log's marks in `directory`, or a new one. The first is the one to write.

    A mark belongs to the log if it has its `address`, one of its `names`, or one of its `replicas`.
    """
    if address == SQLITE:
        return [HighWaterMark.read_file(directory / f"{SQLITE}.mark")]
    name_digests = [hashlib.sha256(name.encode()).hexdigest()[:12] for name in (address, *names)]
    marks = [
        mark
        for mark in map(HighWaterMark.read_file, sorted(directory.glob("*.mark")))
        if mark.path.stem != SQLITE
        and (mark.replica in replicas or not {mark.path.stem, *mark.names}.isdisjoint(name_digests))
    ] or [HighWaterMark(directory / f"{name_digests[0]}.mark")]
    marks[0].names = name_digests
    return marks
