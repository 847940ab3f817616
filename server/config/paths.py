"""Resolution of the paths in a config, which are relative to the directory of its file."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from logitgate.gate import artifact

PRESETS_DIRECTORY = Path(__file__).parent.parent / "presets"

_config_directory: ContextVar[Path] = ContextVar("config_directory")


def get_config_path(name: str) -> Path:
    """`name` is a preset or the path of a TOML file."""
    return PRESETS_DIRECTORY / f"{name}.toml" if name in ("cpu", "gpu") else Path(name)


@contextmanager
def use_config_directory(directory: Path) -> Iterator[None]:
    token = _config_directory.set(directory)
    try:
        yield
    finally:
        _config_directory.reset(token)


def resolve_path(path: Path) -> Path:
    """Resolve `path` against the config's directory, or `shipped:NAME` to bundled weights."""
    if str(path).startswith("shipped:"):
        return artifact.SHIPPED_WEIGHTS_DIRECTORY / str(path).removeprefix("shipped:")
    try:
        return _config_directory.get(Path()) / path.expanduser()
    except RuntimeError:
        user = path.parts[0].removeprefix("~")
        raise ValueError(f"cannot expand '{path}': unknown user '{user}'") from None


def resolve_model(model: str) -> str:
    """Return the path of `model` if it is a directory, and otherwise its Hugging Face name."""
    directory = resolve_path(Path(model))
    return str(directory) if directory.is_dir() else model


FilePath = Annotated[Path, AfterValidator(resolve_path)]
