"""The image's scripts, installed under a temporary root and run with the Dockerfile's ENV."""

import os
import re
import ssl
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from logitgate.server.process.source import ConfigSource
from logitgate.server.process.url_file import write_url_file
from tests.support.servers import ROOT, create_tls_certificate, make_answer_config, write_config

IMAGE = ROOT / "deploy/image"
USER_ID = 54321
COMMIT = "a" * 40


def read_image_env(root):
    """Return the Dockerfile's ENV, with `root` before each absolute path."""
    block = re.search(r"^ENV (.*?[^\\])\n", (ROOT / "Dockerfile").read_text(), re.M | re.S)[1]
    variables = dict(re.findall(r"(\w+)=(\S+)", block))
    rooted = {name: f"{root}{value}" for name, value in variables.items() if value[0] == "/"}
    return variables | rooted | {"IMAGE_ROOT": str(root)}


@pytest.fixture
def root():
    """The image's file system. Pytest's own directories are closed to other users."""
    if os.geteuid():
        pytest.skip("Running a script under another user id needs root.")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        root.chmod(0o755)
        (root / "root").mkdir(0o700)
        (root / "tmp").mkdir()
        (root / "tmp").chmod(0o1777)
        command = ["sh", IMAGE / "install-files", root / "usr/local/bin/vllm"]
        subprocess.run(command, env=os.environ | {"IMAGE_ROOT": name}, check=True)
        # This stand-in writes to each directory that the server writes, and prints its variables.
        stand_in = root / "usr/local/bin/logitgate"
        stand_in.write_text(
            '#!/bin/sh -e\n[ "$2" != --help ]\nfor directory in "$HOME" "$HF_HOME/hub" '
            '"$VLLM_CACHE_ROOT" "$LOGITGATE_CACHE_DIR" "$LOGITGATE_STATE_DIR"; do\n'
            'mkdir -p "$directory"; touch "$directory/written"\ndone\nenv\n'
        )
        stand_in.chmod(0o755)
        yield root


def start_container(root, command="logitgate-entrypoint org/model", **variables):
    """Run `command` as USER_ID, and return the environment that `logitgate` gets."""
    env = read_image_env(root) | variables
    env |= {"PATH": f"{root}/usr/local/bin:{os.defpath}", "TMPDIR": f"{root}/tmp"}
    output = subprocess.check_output(
        command.split(), env=env, cwd=root, user=USER_ID, group=USER_ID, extra_groups=[], text=True
    )
    return dict(line.split("=", 1) for line in output.splitlines())


def create_hub_cache(directory):
    repository = directory / "hub/models--org--model"
    for name in ("refs", "blobs", f"snapshots/{COMMIT}"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    (repository / "blobs/1").write_text("cached")
    (repository / f"snapshots/{COMMIT}/config.json").symlink_to("../../blobs/1")
    (directory / "token").write_text("a-hub-token")


def read_cached_model(env):
    snapshot = snapshot_download(
        "org/model", cache_dir=f"{env['HF_HOME']}/hub", local_files_only=True
    )
    return Path(snapshot, "config.json").read_text()


def test_any_user_id_can_write_the_state_and_caches_and_has_a_name(root):
    env = start_container(root)
    assert (env["HF_HOME"], env["USER"]) == (f"{root}/models/huggingface", "logitgate")


def test_a_read_only_home_and_models_directory_move_the_caches(root):
    for name in ("models", "home/logitgate"):
        (root / name).chmod(0o555)
    assert start_container(root)["HF_HOME"].startswith(f"{root}/tmp/")


@pytest.mark.parametrize("command", ["logitgate-entrypoint org/model", "vllm serve org/model"])
@pytest.mark.parametrize("home", ["root", "home/vllm"])
def test_a_writable_cache_mount_is_used_unless_hf_home_is_set(root, home, command):
    mount = root / home / ".cache/huggingface"
    create_hub_cache(mount)
    for directory in (mount, mount / "hub"):
        os.chown(directory, USER_ID, USER_ID)
    assert start_container(root, command)["HF_HOME"] == str(mount)
    assert start_container(root, command, HF_HOME=f"{root}/tmp/hf")["HF_HOME"] == f"{root}/tmp/hf"


def test_another_users_cache_mount_is_read_and_downloads_go_elsewhere(root):
    mount = root / "root/.cache/huggingface"
    create_hub_cache(mount)
    for _ in range(2):
        env = start_container(root)
        assert (read_cached_model(env), env["HF_TOKEN_PATH"]) == ("cached", f"{mount}/token")
    assert env["HF_HOME"] == f"{root}/models/huggingface"
    mount.rename(root / "unmounted")
    start_container(root)
    assert not [path for path in (root / "models").rglob("*") if path.is_symlink()]


@pytest.mark.parametrize(
    ("typed", "started"),
    [
        ("entrypoint org/model --port 81", "serve org/model --port 81"),
        ("entrypoint --model m", "serve --model m"),
        ("entrypoint doctor --full", "doctor --full"),
        ("entrypoint", "serve"),
        ("vllm serve m -tp 2", "serve m -tp 2"),
        ("vllm run-batch", ""),
    ],
)
def test_whatever_the_image_is_told_to_serve_has_the_gate(tmp_path, typed, started):
    real = f"{sys.executable} -m logitgate.server.cli"
    spy = tmp_path / "logitgate"
    spy.write_text(f'#!/bin/sh\nif [ "$2" = --help ]; then exec {real} "$@"; fi\necho "$@"\n')
    spy.chmod(0o755)
    (tmp_path / "logitgate-with-caches").symlink_to(IMAGE / "with-caches")
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "IMAGE_ROOT": str(tmp_path)}
    name, *arguments = typed.split()
    result = subprocess.run([IMAGE / name, *arguments], env=env, capture_output=True, text=True)
    assert (result.stdout.strip(), result.returncode) == (started, 0 if started else 2)


def run_health_check():
    return subprocess.run([sys.executable, IMAGE / "healthcheck"], capture_output=True).returncode


@pytest.mark.parametrize(("port_source", "uses_tls"), [("flag", False), ("config", True)])
def test_the_health_check_follows_the_port_and_tls(tmp_path, monkeypatch, port_source, uses_tls):
    class ReadinessHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/ready" else 404)
            self.end_headers()

    monkeypatch.setenv("LOGITGATE_URL_FILE", read_image_env(tmp_path)["LOGITGATE_URL_FILE"])
    assert run_health_check() == 1
    with HTTPServer(("127.0.0.1", 0), ReadinessHandler) as server:
        port = {"port": server.server_port}
        settings = {"hosts": {"a": make_answer_config("m")}, "bind": "0.0.0.0"}
        if uses_tls:
            cert, key = create_tls_certificate(tmp_path)
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(cert, key)
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            settings |= {"tls_cert_file": str(cert), "tls_key_file": str(key)}
        overrides, written = (port, {}) if port_source == "flag" else ({}, port)
        path = write_config(tmp_path, **settings, **written)
        config = ConfigSource(str(path), (), overrides).load_config()
        write_url_file(config)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for status, exit_code in ((503, 1), (200, 0)):
            assert run_health_check() == exit_code, status
        server.shutdown()
    assert run_health_check() == 1
    write_url_file(config.model_copy(update={"headless": True}))
    assert run_health_check() == 0
