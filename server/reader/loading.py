"""Decides whether a config needs the reader, and prepares the reader's files for its engine."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from logitgate.gate.errors import ArtifactError
from logitgate.gate.screen.loading import load_screen
from logitgate.gate.screen.token_screen import TokenScreen
from logitgate.server.config import READER_NAME, AnswerConfig, Config, HostConfig, ReaderConfig
from logitgate.server.engine.environment import apply_environment
from logitgate.server.errors import ConfigError

if TYPE_CHECKING:
    from logitgate.gate.screen.reader_model import ReaderModel
    from logitgate.server.engine.messages import ReaderSpec

log = logging.getLogger(__name__)


def needs_reader(hosts: Iterable[HostConfig]) -> bool:
    """Return whether any of `hosts` has a token screen. It reads the screens' files."""
    entries = [entry for host in hosts if isinstance(host, AnswerConfig) for entry in host.screens]
    for entry in entries:
        # Building the policy reports a bad file, with its host.
        with suppress(ArtifactError):
            if isinstance(load_screen(entry.path), TokenScreen):
                return True
    return False


def load_reader_model(config: ReaderConfig) -> "ReaderModel":
    """Download and truncate the model, unless it is cached. This imports torch."""
    from logitgate.gate.screen.reader_model import ReaderModel

    log.info("Opening the model.", extra={"host": READER_NAME, "model": config.model})
    try:
        return ReaderModel.from_source(config.fetch_checkpoint(), config.layers)
    except (ArtifactError, OSError) as error:
        raise ConfigError(f"reader: {error}") from error


def prepare_reader_spec(config: Config, model: "ReaderModel") -> "ReaderSpec":
    """Set the environment for one more engine, and check that the reader fits in free memory."""
    from logitgate.server.engine import hardware, settings
    from logitgate.server.engine.messages import ReaderSpec

    apply_environment(config.runner, [*config.distinct_engine_args, config.reader.engine])
    engine_args = settings.resolve_reader_args(config.reader.engine)
    hardware.check_hardware([(model.checkpoint, engine_args)])
    return ReaderSpec(model.checkpoint.directory, config.reader.engine)
