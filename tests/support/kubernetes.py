"""A real API server on etcd, both on loopback. No kubelet or controller runs."""

import json
import os
import subprocess
from contextlib import ExitStack

from logitgate.server.process.launch import ServerProcess, find_free_port
from tests.support.servers import create_tls_certificate, require_program, wait_until

TOKEN = "a-token-for-the-tests"


class KubernetesCluster:
    def __init__(self, directory):
        self._directory, self._stack = directory, ExitStack()

    def __enter__(self):
        directory = self._directory
        client, peer, port = (find_free_port() for _ in range(3))
        cert, key = create_tls_certificate(directory)
        self.url, self.ca_file = f"https://127.0.0.1:{port}", cert
        (directory / "tokens.csv").write_text(f"{TOKEN},admin,admin,system:masters\n")
        store, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
        self._start_process(
            "etcd",
            f"""--data-dir={directory}/etcd --listen-client-urls={store}
            --advertise-client-urls={store}
            --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --unsafe-no-fsync
            --initial-cluster=default={peers}""",
        )
        self._start_process(
            "kube-apiserver",
            f"""--etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir={directory}
            --tls-cert-file={cert} --tls-private-key-file={key}
            --token-auth-file={directory}/tokens.csv
            --service-account-key-file={key} --service-account-signing-key-file={key}
            --service-account-issuer={self.url} --service-cluster-ip-range=10.0.0.0/24""",
        )
        server = {"server": self.url, "certificate-authority": str(cert)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (directory / "kubeconfig").write_text(json.dumps(config))
        wait_until(
            lambda: (
                not self.run_program(
                    "kubectl", "get", "namespace", "default", check=False
                ).returncode
            )
        )
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run_program(self, name, *arguments, check=True, **options):
        cluster_env = {
            "KUBECONFIG": str(self._directory / "kubeconfig"),
            "HOME": str(self._directory),
        }
        result = subprocess.run(
            [require_program(name), *map(str, arguments)],
            env=os.environ | cluster_env,
            capture_output=True,
            text=True,
            **options,
        )
        assert not (check and result.returncode), result.stderr
        return result

    def get_object(self, kind, name):
        return json.loads(self.run_program("kubectl", "get", kind, name, "-o", "json").stdout)

    def define_resource(self, group, kind):
        """Define a custom resource that accepts any fields, without its operator's schema."""
        plural = f"{kind.lower()}s"
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        version = {"name": "v1", "served": True, "storage": True, "schema": schema}
        spec = {"group": group, "names": {"kind": kind, "plural": plural}, "scope": "Namespaced"}
        approved = {"api-approved.kubernetes.io": "unapproved, for a test"}
        self.create_object(
            {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
            | {"metadata": {"name": f"{plural}.{group}", "annotations": approved}}
            | {"spec": spec | {"versions": [version]}}
        )
        self.run_program("kubectl", "wait", "--for=condition=established", f"crd/{plural}.{group}")

    def create_object(self, manifest, *arguments):
        return self.run_program(
            "kubectl", "create", "-f", "-", *arguments, input=json.dumps(manifest)
        )

    def _start_process(self, name, flags):
        child = ServerProcess(
            [require_program(name), *flags.split()], 0, self._directory / f"{name}.log", {}
        )
        self._stack.enter_context(child)
        self._stack.callback(child.process.kill)
