"""GPU behaviour, tested through the engine arguments and a fake NVML."""

import re
from types import SimpleNamespace as Fake

import psutil
import pytest
import torch
import transformers

from logitgate.gate.adapter import Adapter
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import ArtifactError
from logitgate.gate.reference import ReferenceModel
from logitgate.gate.revise.editor import SHIPPED_EDITOR
from logitgate.server.config import load_config
from logitgate.server.engine import environment, hardware, settings
from logitgate.server.engine.hardware import GIB, GpuInfo
from logitgate.server.engine.layout import FrontendInfo
from logitgate.server.engine.messages import EngineSpec, WorkerSetup
from logitgate.server.errors import ConfigError
from tests.support.servers import ROOT

H100, H200 = 79.6 * GIB, 140 * GIB


def make_load(host_file, gigabytes, vocabulary, **engine):
    (host,) = load_config(str(ROOT / f"deploy/hosts/{host_file}.toml")).hosts.values()
    shard = Fake(stat=lambda: Fake(st_size=gigabytes * 1e9))
    return Fake(
        name=host.model,
        is_moe="A3B" in host.model,
        shards=[shard],
        text_config={"vocab_size": vocabulary},
    ), host.engine | engine


def check_fit(loads, *free):
    try:
        hardware.check_gpus(loads, [GpuInfo(size, size) for size in free])
    except ConfigError as error:
        return str(error)
    return True


def test_the_memory_check_counts_weights_cache_margin_and_the_other_hosts():
    qwen3, granite = make_load("answer", 8, 151_936), make_load("revise-granite", 2.7, 49_155)
    qwen36 = make_load("revise-qwen3.6", 72, 248_320)
    assert check_fit([qwen3, granite], 22.5 * GIB) is check_fit([qwen3, qwen36], H200) is True
    assert "Too little memory" in check_fit([qwen36], H100)
    assert check_fit([granite], 18 * GIB) is check_fit([qwen3], 18 * GIB) is True
    assert "beside the other hosts" in check_fit([qwen3, granite], 18 * GIB)
    split = make_load("revise-qwen3.6", 72, 248_320, tensor_parallel_size=2)
    assert (check_fit([qwen3, split], H100, H100), "needs 2 GPU" in check_fit([split], H200)) == (
        True,
        True,
    )
    unsized = make_load(
        "answer", 8, 151_936, kv_cache_memory_bytes=None, gpu_memory_utilization=0.6
    )
    assert (check_fit([unsized], H100), "Too little" in check_fit([unsized, unsized], H100)) == (
        True,
        True,
    )


def test_gpus_are_read_through_nvml_and_an_old_driver_gets_one_line(monkeypatch):
    from vllm.third_party import pynvml

    driver = ["580.65.06"]
    for name, fake in {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: driver[0],
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetCudaComputeCapability": lambda index: (9 + index, 0),
        "nvmlDeviceGetName": lambda _: "H100",
        "nvmlDeviceGetMemoryInfo": lambda index: Fake(total=80, free=10 + index),
    }.items():
        monkeypatch.setattr(pynvml, name, fake)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was started."))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert [gpu.free for gpu in hardware.list_visible_gpus()] == [11, 10]
    monkeypatch.setattr(hardware, "is_gpu_build", lambda: True)
    assert not hardware.supports_moe_lora(), "One of them is a B200."
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert hardware.supports_moe_lora()

    def raise_not_supported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", raise_not_supported)
    assert hardware.list_visible_gpus()[0].total == psutil.virtual_memory().total
    driver[0] = "550.54.15"
    with pytest.raises(ConfigError, match="needs NVIDIA driver 580 or newer, and this is 550"):
        hardware.list_visible_gpus()
    monkeypatch.setenv("VLLM_ENABLE_CUDA_COMPATIBILITY", "1")
    assert hardware.list_visible_gpus()


@pytest.mark.parametrize("visible_device", ["0", "MIG-1234"])
def test_a_mig_container_reads_the_memory_of_its_own_instance(monkeypatch, visible_device):
    from vllm.third_party import pynvml

    def require_handle(expected, result, error_code):
        def call(*args):
            if args != expected:
                raise pynvml.NVMLError(error_code)
            return result

        return call

    memory = Fake(total=20 * GIB, free=19 * GIB)
    for name, fake in {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.65.06",
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByIndex": lambda _: "gpu",
        "nvmlDeviceGetHandleByUUID": lambda _: "instance",
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda _: "gpu",
        "nvmlDeviceGetName": lambda _: "H100",
        "nvmlDeviceGetMaxMigDeviceCount": lambda _: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": require_handle(
            ("gpu", 2), "instance", pynvml.NVML_ERROR_NOT_FOUND
        ),
        "nvmlDeviceGetMemoryInfo": require_handle(
            ("instance",), memory, pynvml.NVML_ERROR_NO_PERMISSION
        ),
        "nvmlDeviceGetCudaComputeCapability": require_handle(
            ("gpu",), (9, 0), pynvml.NVML_ERROR_INVALID_ARGUMENT
        ),
    }.items():
        monkeypatch.setattr(pynvml, name, fake)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_device)
    assert hardware.list_visible_gpus() == [GpuInfo(20 * GIB, 19 * GIB, "H100", "580.65.06", 9)]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxMigDeviceCount", lambda _: 0)
    with pytest.raises(ConfigError, match="no GPU can be read: Insufficient Permissions"):
        hardware.list_visible_gpus()


def test_with_no_vllm_the_message_says_so(monkeypatch):
    environment.get_vllm_distribution.cache_clear()
    monkeypatch.setattr(environment.metadata, "distributions", lambda name: [])
    with pytest.raises(ConfigError, match="vLLM is not installed"):
        environment.is_gpu_build.__wrapped__()


def test_a_gpu_engine_gets_vllms_serving_limits_and_lora_on_attention_alone(dense, monkeypatch):
    from vllm.usage.usage_lib import UsageContext

    from logitgate.server.engine import cores

    monkeypatch.setattr(settings, "is_gpu_build", lambda: True)
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
    spec = EngineSpec(dense, 512, {}, WorkerSetup(2), adapters=(Adapter.open(SHIPPED_EDITOR),))
    arguments = settings.build_async_engine_args("a", spec)
    assert (arguments.max_num_seqs, arguments.max_num_batched_tokens) == (None, None)
    assert arguments.lora_target_modules == ["k_proj", "o_proj", "q_proj", "v_proj"]
    arguments.create_engine_config = lambda context, headless: context
    monkeypatch.setattr(settings, "build_async_engine_args", lambda *_: arguments)
    assert (
        cores.build_vllm_config(cores.EngineNames("a", "a"), spec, FrontendInfo())
        == UsageContext.OPENAI_API_SERVER
    )


def test_nothing_but_the_v1_adapter_names_what_later_vllms_have_removed():
    removed = re.compile(r"use_v2_model_runner|v1\.sample\.logits_processor|\.logitsprocs")
    matching_files = [
        path.name for path in (ROOT / "server").rglob("*.py") if removed.search(path.read_text())
    ]
    assert matching_files == ["runner_v1.py"]


def test_a_model_with_offloaded_layers_is_refused(dense, monkeypatch):
    model = transformers.Qwen3ForCausalLM.from_pretrained(dense)
    model.model.layers[1].to("meta")
    monkeypatch.setattr(transformers.Qwen3ForCausalLM, "from_pretrained", lambda *_, **__: model)
    with pytest.raises(ArtifactError, match="would be offloaded"):
        ReferenceModel(Checkpoint.fetch(str(dense)))


def test_a_gpu_build_with_no_gpu_says_so(monkeypatch):
    from vllm.third_party import pynvml

    def raise_not_found():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(hardware, "is_gpu_build", lambda: True)
    monkeypatch.setattr(pynvml, "nvmlInit", raise_not_found)
    with pytest.raises(ConfigError, match="no GPU can be read"):
        hardware.check_hardware([])
