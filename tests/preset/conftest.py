import pytest

from logitgate.gate.checkpoint import Checkpoint
from logitgate.server.config import load_config
from tests.support.servers import ServerUnderTest


@pytest.fixture(scope="package")
def preset(tmp_path_factory):
    """The `cpu` preset as `make run` serves it, with prefill chunks small enough to be met."""
    for host in load_config("cpu").hosts.values():
        Checkpoint.fetch(host.model, host.revision)
    env = {"LOGITGATE_HOSTS__REVISE__ENGINE__MAX_NUM_BATCHED_TOKENS": "96"}
    with ServerUnderTest(tmp_path_factory.mktemp("preset"), config="cpu", env=env) as server:
        yield server
