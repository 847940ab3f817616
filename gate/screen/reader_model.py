"""The reader's files: a truncated model, its tokenizer, and the hash that screens are bound to."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import ArtifactError
from logitgate.gate.files import hash_json
from logitgate.gate.screen import truncation
from logitgate.gate.screen.token_screen import TokenScreen
from logitgate.gate.screen.windows import ScreenTokenizer

_PROBE = "Where's my  CAF\u00c9 c\u0430rd?, pay\u200b\uff14\uff12 &amp; aGVsbG8gd29ybGQh\n\u4f60"
"""Its tokens change if the normalization, the tokenizer's splitting or the prompt prefix does."""


@dataclass(frozen=True)
class ReaderModel:
    """The first layers of the model `name`, saved as `checkpoint`."""

    name: str
    checkpoint: Checkpoint

    @classmethod
    def from_source(cls, source: Checkpoint, layer_count: int) -> Self:
        directory = truncation.save_truncated_copy(source, layer_count)
        # A local path is not stored in screens, which are shared.
        name = source.name if source.commit else source.directory.name
        return cls(name, Checkpoint(f"the reader {name}", directory))

    @property
    def width(self) -> int:
        return int(self.checkpoint.config["hidden_size"])

    @cached_property
    def tokenizer(self) -> ScreenTokenizer:
        return ScreenTokenizer(self.checkpoint.directory / truncation.TOKENIZER_FILE)

    @cached_property
    def binding(self) -> dict[str, str]:
        """What a screen records of its reader. Only `reader_sha256` is compared."""
        contents_sha256 = (self.checkpoint.directory / truncation.DIGEST_FILE).read_text()
        (window,) = self.tokenizer.split_windows(self.tokenizer.encode_text(_PROBE))
        return {
            "reader_sha256": hash_json([contents_sha256, window.token_ids]),
            "model": self.name,
            "layers": str(self.checkpoint.config["num_hidden_layers"]),
        }

    def check_screen(self, screen: TokenScreen, directory: Path) -> None:
        """Raise `ArtifactError` unless `screen` was trained on this reader's states."""
        expected, actual = screen.provenance["binding"], self.binding
        if expected["reader_sha256"] == actual["reader_sha256"]:
            return
        expected_settings, actual_settings = (
            f'model = "{binding["model"]}" and layers = {binding["layers"]}'
            for binding in (expected, actual)
        )
        if expected_settings == actual_settings:
            actual_settings = "another revision of that model, or another text normalization"
        raise ArtifactError(
            f"The screen in {directory} needs a [reader] with {expected_settings}, and this "
            f"server's has {actual_settings}. Change [reader] and restart, or train the screen "
            "again with `logitgate train screen`."
        )
