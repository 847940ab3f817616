"""The chart against a real API server, and its pod as a local process."""

import asyncio
import base64
import json
import sys

import httpx
import pytest

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.auth.tokens import TokenVerifier
from logitgate.server.config import IssuerConfig
from logitgate.server.process.launch import ServerProcess, find_free_port
from tests.support import apis
from tests.support.apis import CHAT, build_body
from tests.support.kubernetes import KubernetesCluster
from tests.support.servers import ROOT, parse_response, wait_until

CHART = ROOT / "deploy/helm/logitgate"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with KubernetesCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.run_program("kubectl", "create", "serviceaccount", "default")
        strictest = "pod-security.kubernetes.io/enforce=restricted"
        cluster.run_program("kubectl", "label", "namespace", "default", strictest)
        yield cluster


def install_chart(cluster, release, check=True, **values):
    arguments = ["upgrade", "--install", release, CHART, "--values", "-"]
    return cluster.run_program("helm", *arguments, input=json.dumps(values), check=check)


def validate_pod(cluster, template):
    """Have the API server validate `template` against its schema and the restricted standard."""
    claims = [{"name": n, "persistentVolumeClaim": {"claimName": n}} for n in ("state", "models")]
    spec = template["spec"] | {"volumes": template["spec"]["volumes"] + claims}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
    cluster.create_object(pod, "--dry-run=server")


def mount_volumes(cluster, pod, root):
    """Write the pod's ConfigMap and Secret volumes under `root`, as a kubelet would."""
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for volume_mount in pod["containers"][0]["volumeMounts"]:
        directory = root / volume_mount["mountPath"][1:]
        directory.mkdir(parents=True, exist_ok=True)
        volume = volumes.get(volume_mount["name"], {})
        if "configMap" in volume:
            for name, text in cluster.get_object("configmap", volume["configMap"]["name"])[
                "data"
            ].items():
                (directory / name).write_text(text)
        if "secret" in volume:
            for name, text in cluster.get_object("secret", volume["secret"]["secretName"])[
                "data"
            ].items():
                (directory / name).write_bytes(base64.b64decode(text))


def test_the_defaults_install_and_a_pod_that_is_replaced_keeps_its_mark(cluster):
    install_chart(cluster, "plain")
    spec = cluster.get_object("statefulset", "plain-logitgate")["spec"]
    validate_pod(cluster, spec["template"])
    (container,) = spec["template"]["spec"]["containers"]
    assert spec["template"]["spec"]["automountServiceAccountToken"] is False
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert {claim["metadata"]["name"] for claim in spec["volumeClaimTemplates"]} == {
        "state",
        "models",
    }
    assert spec["persistentVolumeClaimRetentionPolicy"] == {
        "whenDeleted": "Retain",
        "whenScaled": "Retain",
    }


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"replicas": 2}, "Set postgresSecret"),
        ({"replica": 2}, "replica"),
        ({"gpus": "one"}, "gpus"),
    ],
)
def test_wrong_values_are_refused_by_name(cluster, values, cause):
    result = install_chart(cluster, "wrong", check=False, **values)
    assert result.returncode
    assert cause in result.stderr


def test_several_nodes_and_monitoring_install(cluster):
    cluster.define_resource("leaderworkerset.x-k8s.io", "LeaderWorkerSet")
    for kind in ("ServiceMonitor", "PrometheusRule"):
        cluster.define_resource("monitoring.coreos.com", kind)
    monitoring_values = {"serviceMonitor": True, "alertRules": True, "monitoringLabels": {"a": "b"}}
    install_chart(
        cluster,
        "big",
        nodes=2,
        replicas=2,
        postgresSecret="db",
        flags=["-tp", 16],
        **monitoring_values,
    )
    group = cluster.get_object("leaderworkerset", "big-logitgate-nodes")["spec"][
        "leaderWorkerTemplate"
    ]
    for role in ("leader", "worker"):
        template = group[f"{role}Template"]
        validate_pod(cluster, template)
        args = template["spec"]["containers"][0]["args"]
        assert (args[1:4], "--headless" in args) == (["-tp", "16", "--nnodes=2"], role == "worker")
    rules = cluster.get_object("prometheusrule", "big-logitgate")["spec"]["groups"][0]["rules"]
    assert rules[0]["alert"] == "GateViolation"
    assert cluster.get_object("servicemonitor", "big-logitgate")["metadata"]["labels"]["a"] == "b"


def test_the_pod_serves_and_an_upgrade_changes_its_policy_and_nothing_else(
    cluster, dense, tmp_path
):
    values = {
        "model": str(dense),
        "flags": ["--dtype", "float32", "--host=127.0.0.1"],
        "port": find_free_port(),
    }
    install_chart(cluster, "logitgate", **values)
    pod = cluster.get_object("statefulset", "logitgate")["spec"]["template"]["spec"]
    keys, (container,) = cluster.get_object("secret", "logitgate")["data"], pod["containers"]
    mount_volumes(cluster, pod, tmp_path)

    def localize_path(text):
        for volume_mount in container["volumeMounts"]:
            if text.rpartition("=")[2].startswith(volume_mount["mountPath"]):
                return text.replace(
                    volume_mount["mountPath"], f"{tmp_path}{volume_mount['mountPath']}", 1
                )
        return text

    def build_auth_header(name):
        return {"Authorization": f"Bearer {base64.b64decode(keys[name]).decode()}"}

    def post_chat():
        body = build_body(CHAT, model=str(dense))
        return parse_response(
            httpx.post(
                server.url + CHAT, json=body, headers=build_auth_header("api.keys"), timeout=60
            )
        )

    name, *arguments = map(localize_path, container["command"] + container["args"])
    command = [f"{sys.prefix}/bin/{name}", *arguments]
    env = {variable["name"]: localize_path(variable["value"]) for variable in container["env"]}
    with ServerProcess(command, values["port"], tmp_path / "log", env) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            server.wait_for_path(container[probe]["httpGet"]["path"], timeout=600)
        assert apis.find_model_output(post_chat())
        assert httpx.get(
            f"{server.url}/metrics", headers=build_auth_header("monitor.key")
        ).is_success
        assert list((tmp_path / "state").glob("*.mark"))

        install_chart(
            cluster, "logitgate", policy='[hosts.answer]\nkind = "answer"\nrule = "false"', **values
        )
        assert cluster.get_object("secret", "logitgate")["data"] == keys
        assert cluster.get_object("statefulset", "logitgate")["spec"]["template"]["spec"] == pod
        mount_volumes(cluster, pod, tmp_path)
        wait_until(lambda: post_chat()["receipt"]["decision"] == "deny")


def test_a_service_accounts_token_is_verified_with_the_api_servers_keys(cluster, tmp_path):
    def create_token(*options):
        return cluster.run_program("kubectl", "create", "token", "default", *options).stdout.strip()

    def identify_caller(**fields):
        config = IssuerConfig(
            issuer=cluster.url, audience="logitgate", ca_file=cluster.ca_file, **fields
        )
        token = create_token("--audience=logitgate")
        return asyncio.run(TokenVerifier([config]).identify_caller(token))

    install_chart(cluster, "mounted", automountServiceAccountToken=True)
    pod = cluster.get_object("statefulset", "mounted-logitgate")["spec"]["template"]["spec"]
    assert pod["automountServiceAccountToken"] is True
    with pytest.raises(RequestError, match="cannot be fetched"):
        identify_caller()
    token_file = tmp_path / "token"
    token_file.write_text(create_token())
    caller = identify_caller(bearer_token_file=token_file)
    assert caller.subject == "system:serviceaccount:default:default"


def test_an_upgrade_adds_an_encryption_key_and_a_users_secret_needs_none(cluster):
    def has_variable():
        pod = cluster.get_object("statefulset", "old-logitgate")["spec"]["template"]["spec"]
        return "LOGITGATE_ENCRYPTION_KEY_FILE" in str(pod["containers"][0]["env"])

    install_chart(cluster, "old")
    removal = '--patch={"data": {"encryption.key": null}}'
    cluster.run_program("kubectl", "patch", "secret", "old-logitgate", removal)
    before = cluster.get_object("secret", "old-logitgate")["data"]
    install_chart(cluster, "old")
    after = cluster.get_object("secret", "old-logitgate")["data"]
    assert len(base64.b64decode(after.pop("encryption.key"))) >= 32
    assert (after, has_variable()) == (before, True)
    for has_key in (False, True):
        install_chart(cluster, "old", keysSecret="mine", keysSecretHasEncryptionKey=has_key)
        assert has_variable() == has_key
