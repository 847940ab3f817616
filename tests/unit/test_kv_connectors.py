"""A KV connector that ignores the cache salt would share prefixes between callers."""

import json

import pytest
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from logitgate.server.config import load_config
from logitgate.server.config.kv_connectors import SALTED_CONNECTORS
from logitgate.server.engine import flags
from logitgate.server.errors import ConfigError
from logitgate.server.snapshot import Snapshot
from tests.support.servers import make_answer_config, write_config

KEYS = ["ann-key-0123456789", "bob-key-0123456789"]


def make_transfer_config(connector, **fields):
    return {"kv_connector": connector, "kv_role": "kv_both"} | fields


def make_multi_connector(*connectors):
    children = {"connectors": [make_transfer_config(connector) for connector in connectors]}
    return make_transfer_config("MultiConnector", kv_connector_extra_config=children)


def build_snapshot(directory, transfer_config, **settings):
    hosts = {"a": make_answer_config("m", {"kv_transfer_config": transfer_config})}
    return Snapshot.from_config(load_config(write_config(directory, hosts=hosts, **settings)), b"")


@pytest.mark.parametrize(
    ("transfer_config", "name"),
    [
        (make_transfer_config("LMCacheConnectorV1"), "LMCacheConnectorV1"),
        (make_multi_connector("NixlConnector", "HF3FSKVConnector"), "HF3FSKVConnector"),
        (make_transfer_config("NixlConnector", kv_connector_module_path="x"), "x.NixlConnector"),
    ],
)
def test_an_unsalted_connector_is_refused_only_with_several_callers(
    tmp_path, transfer_config, name
):
    assert not build_snapshot(tmp_path, transfer_config, api_keys=KEYS[:1]).callers.keyless
    issuer = {"issuer": "https://id.example", "audience": "a"}
    for settings in ({"api_keys": KEYS}, {"issuers": [issuer]}):
        with pytest.raises(ConfigError, match=f"{name} is not known to respect the cache salt"):
            build_snapshot(tmp_path, transfer_config, **settings)


def test_salted_connectors_exist_in_vllm_and_serve_several_callers(tmp_path):
    assert KVConnectorFactory._registry.keys() >= SALTED_CONNECTORS
    snapshot = build_snapshot(tmp_path, make_multi_connector(*SALTED_CONNECTORS), api_keys=KEYS)
    assert snapshot.callers.has_multiple_callers


def test_the_flag_is_checked_like_the_config():
    transfer_config = json.dumps(make_transfer_config("LMCacheConnectorV1"))
    arguments = ["m", "--kv-transfer-config", transfer_config, "--api-key", *KEYS]
    config = load_config(None, flags.parse_command_line(arguments))
    with pytest.raises(ConfigError, match="LMCacheConnectorV1"):
        Snapshot.from_config(config, b"")
