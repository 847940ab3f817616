"""The `reader` table: the model whose token states the screens score."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from logitgate.gate.checkpoint import Checkpoint
from logitgate.server.config.engine_args import validate_engine_args
from logitgate.server.config.paths import resolve_model
from logitgate.server.config.section import ConfigSection

READER_NAME = "[reader]"
"""Names the reader's engine in errors and metrics. No host can have this name."""
DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
DEFAULT_REVISION = "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"
DEFAULT_LAYERS = 12
_UNSUPPORTED_ENGINE_ARGS = {
    "runner", "convert", "pooler_config", "hf_overrides", "quantization", "enable_prefix_caching",
    "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "nnodes",
    "kv_transfer_config",
}  # fmt: skip


def _validate_reader_engine_args(table: dict[str, Any]) -> dict[str, Any]:
    if unsupported_names := table.keys() & _UNSUPPORTED_ENGINE_ARGS:
        raise ValueError(
            f"{min(unsupported_names)} is not supported: the reader runs on one device, and must "
            "give the states that the screens were trained on"
        )
    return validate_engine_args(table)


class ReaderConfig(ConfigSection):
    """The reader is the first `layers` layers of `model`."""

    model: Annotated[str, Field(min_length=1), AfterValidator(resolve_model)] = DEFAULT_MODEL
    revision: str | None = None
    layers: int = Field(DEFAULT_LAYERS, ge=1)
    engine: Annotated[dict[str, Any], AfterValidator(_validate_reader_engine_args)] = {}

    def fetch_checkpoint(self) -> Checkpoint:
        """Open or download the whole model. The default model's revision is pinned."""
        pinned_revision = DEFAULT_REVISION if self.model == DEFAULT_MODEL else None
        revision = self.revision or pinned_revision
        return Checkpoint.fetch(self.model, revision, self.engine.get("download_dir"))
