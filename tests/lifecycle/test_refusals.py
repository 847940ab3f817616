import shutil
import socket

import safetensors.torch

from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.revise.codec import EditCodec
from logitgate.gate.revise.editor import Editor
from logitgate.gate.revise.fault import FaultGate
from logitgate.server.process.launch import find_free_port
from tests.support.servers import make_answer_config, make_revise_config, run_cli, write_config


def get_startup_error(tmp_path, *, early=True, **settings):
    result = run_cli(
        "serve",
        "--config",
        write_config(tmp_path, **{"port": find_free_port()} | settings),
        env={"HF_HUB_OFFLINE": "1"},
    )
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    assert ("Starting the engine" not in result.stderr) == early
    return result.stderr.splitlines()[-1]


def test_a_busy_port_is_named(dense, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"Cannot listen on 127.0.0.1 port {port}" in get_startup_error(
            tmp_path, hosts={"a": make_answer_config(dense)}, port=port
        )


def test_an_unknown_model_is_named(tmp_path):
    assert "'nobody/no-model' is not a directory" in get_startup_error(
        tmp_path, hosts={"a": make_answer_config("nobody/no-model")}
    )


def test_too_little_memory_is_named(dense, tmp_path):
    oversized = make_answer_config(dense, {"kv_cache_memory_bytes": 2**50})
    assert "Too little memory" in get_startup_error(tmp_path, hosts={"a": oversized})


def test_a_public_address_needs_an_api_key(dense, tmp_path):
    assert "without an API key" in get_startup_error(
        tmp_path, hosts={"a": make_answer_config(dense)}, bind="0.0.0.0"
    )


def test_an_editor_of_another_host_is_named(high_margin_model, dense_run, tmp_path):
    assert "has other weights" in get_startup_error(
        tmp_path, hosts={"a": make_revise_config(high_margin_model, dense_run)}
    )


def test_an_adapter_that_vllm_loads_to_no_effect_is_named(dense, dense_run, tmp_path):
    directory = shutil.copytree(dense_run / "editor", tmp_path / "editor")
    weights = safetensors.torch.load((directory / "adapter_model.safetensors").read_bytes())
    misnamed = {name.replace(".layers.", ".layers.9"): weight for name, weight in weights.items()}
    safetensors.torch.save_file(misnamed, directory / "adapter_model.safetensors")
    Editor.freeze(directory, Checkpoint.fetch(str(dense)), EditCodec(ChatTokenizer(dense)), {})
    editor = Editor.open(directory)
    FaultGate(64).save(
        editor.get_gate_path("aligned"), {"arm": "aligned", "binding": editor.binding}
    )
    host = make_revise_config(dense, tmp_path, {"dtype": "bfloat16"}, adapter="live")
    assert "it changes nothing" in get_startup_error(tmp_path, early=False, hosts={"a": host})
