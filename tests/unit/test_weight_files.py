"""The engine loads the weight files that the model's hash covers, and no others."""

import pytest

from logitgate.server.engine.messages import EngineSpec, WorkerSetup
from logitgate.server.engine.settings import build_async_engine_args
from logitgate.server.errors import ConfigError


def test_a_weight_file_that_no_index_excludes_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    spec = EngineSpec(tmp_path, 128, {}, WorkerSetup(0))
    for name in ("model.safetensors", "consolidated.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(ConfigError, match=r"hosts\.a: vLLM would load consolidated\.safetensors"):
        build_async_engine_args("a", spec)
    (tmp_path / "model.safetensors.index.json").touch()
    assert build_async_engine_args("a", spec).load_format == "hf"
