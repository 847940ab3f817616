"""Loads a stored screen of any format version."""

from pathlib import Path

from logitgate.gate import artifact
from logitgate.gate.screen.passage.head import PassageScreen
from logitgate.gate.screen.token_screen import TokenScreen

SCREEN_FILE = "screen.safetensors"
_FIRST_TOKEN_SCREEN_VERSION = 4

Screen = TokenScreen | PassageScreen


def load_screen(directory: Path) -> Screen:
    stored = artifact.load_artifact(directory / SCREEN_FILE, "screen")
    screen_class = TokenScreen if stored.version >= _FIRST_TOKEN_SCREEN_VERSION else PassageScreen
    return screen_class(stored.tensors, stored.provenance, stored.sha256)
