import pytest

from logitgate.server.hosts.certify import Certification
from tests.support import checks
from tests.support.models import EOS
from tests.support.servers import FORKED, ServerUnderTest, make_answer_config, make_revise_config


@pytest.fixture(scope="module")
def parallel_server(tmp_path_factory, qwen3, dense, dense_run, high_margin_model):
    hosts = {
        "tensor": make_answer_config(qwen3, {"tensor_parallel_size": 2}),
        "pipeline": make_answer_config(qwen3, {"pipeline_parallel_size": 2}),
        "unloaded": make_answer_config(high_margin_model, {"load_format": "dummy"}),
        "revise": make_revise_config(
            dense, dense_run, {"tensor_parallel_size": 2}, adapter="merged"
        ),
    }
    env = {"VLLM_CPU_OMP_THREADS_BIND": "0|1", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "60"}
    with ServerUnderTest(
        tmp_path_factory.mktemp("parallel"), hosts=hosts, env=env | FORKED
    ) as server:
        yield server


@pytest.mark.parametrize("name", ["tensor", "pipeline"])
def test_the_eos_gate_gives_right_receipts_on_two_ranks(parallel_server, name):
    checks.assert_receipts_match_transformers(checks.HostUnderTest(parallel_server, name))
    checks.assert_denial_is_empty(checks.HostUnderTest(parallel_server, name))


def test_the_certificate_is_that_of_the_head_that_the_workers_hold(parallel_server):
    def get_gains(name):
        target = checks.HostUnderTest(parallel_server, name)
        stored = Certification.from_checkpoint(target.config, target.checkpoint, EOS)
        return parallel_server.caller.info().host("answer", name).gain, stored.gain

    assert len({*get_gains("tensor"), *get_gains("pipeline")}) == 1
    served, stored = get_gains("unloaded")
    assert served < stored / 2


def test_the_fault_gate_gives_right_receipts_on_two_ranks(parallel_server):
    checks.assert_state_matches_transformers(
        checks.HostUnderTest(parallel_server, "revise"), min_cosine=0.9999
    )
    checks.assert_forced_action_is_followed(checks.HostUnderTest(parallel_server, "revise"))
