import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from logitgate.clients import Client
from logitgate.server.process.launch import ServerProcess, find_free_port
from tests.support.servers import (
    ALLOW,
    API_KEY,
    DENY,
    ROOT,
    make_answer_config,
    make_revise_config,
    require_program,
    write_config,
)

UV = Path(sys.executable).with_name("uv")
PINS = [
    "--overrides",
    ROOT / "requirements/overrides.txt",
    "--constraints",
    ROOT / "requirements/constraints.txt",
]


def run_command(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a fresh clone would have it."""
    directory, git = tmp_path_factory.mktemp("repository"), require_program("git")
    included_paths = ["pyproject.toml", "README.md", "LICENSE", "gate", "server", "clients"]
    for name in run_command(
        git, "ls-files", "-co", "--exclude-standard", *included_paths, cwd=ROOT
    ).splitlines():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    git_options = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], [*git_options, "commit", "-m", "Snapshot"]):
        run_command(git, *arguments, cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    out = tmp_path_factory.mktemp("dist")
    run_command(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", out, repository)
    return next(out.glob("*.whl"))


def find_python(version):
    command = [UV, "python", "find", "--no-project", "--system", version]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report(f"Python {version} is not installed. Run `uv python install {version}`.")
    return result.stdout.strip()


def install_client(directory, wheel):
    """Install on Python 3.15 with no compiler, and without the pins, which are vLLM's."""
    return install_requirement(directory, wheel, find_python("3.15"), ["--only-binary", ":all:"])


def install_requirement(directory, requirement, python=sys.executable, options=PINS):
    run_command(UV, "venv", "--python", python, directory / "env")
    run_command(UV, "pip", "install", "--python", directory / "env", *options, requirement)
    return directory / "env/bin"


def borrow_dependencies(bin_directory):
    """After logitgate's own files, look in the test environment: it has vLLM, compiled and warm."""
    site = run_command(
        bin_directory / "python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"
    )
    (Path(site.strip()) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))


def test_the_wheel_holds_every_file_and_its_client_needs_no_torch_on_python_3_15(
    wheel, repository, tmp_path
):
    bin_directory = install_client(tmp_path, wheel)
    (installed,) = (tmp_path / "env").glob("lib/python3.15/site-packages/logitgate")
    for package in ("gate", "server", "clients"):
        for path in (repository / package).rglob("*.*"):
            assert path.name == "ruff.toml" or (installed / path.relative_to(repository)).exists()

    probe = "import importlib.util as u, logitgate.server.cli; print(u.find_spec('torch'))"
    assert run_command(bin_directory / "python", "-c", probe, cwd=tmp_path) == "None\n"
    run_command(bin_directory / "logitgate", "keygen", "issuer.pem", cwd=tmp_path)
    grant = ["grant", ALLOW, "--private-key=issuer.pem", "--question=Hi", "--audience=a"]
    assert run_command(bin_directory / "logitgate", *grant, cwd=tmp_path).count(".") == 2
    assert "It is valid" in run_command(
        bin_directory / "logitgate", "config", "check", "cpu", cwd=tmp_path
    )
    refused = subprocess.run([bin_directory / "logitgate", "serve"], capture_output=True, text=True)
    assert "Install the `cpu` or `gpu` extra" in refused.stderr


def test_the_rules_extra_checks_a_rule_on_python_3_12(wheel, tmp_path):
    bin_directory = install_requirement(tmp_path, f"{wheel}[rules]", find_python("3.12"))
    verdict = run_command(bin_directory / "logitgate", "rule", "check", "1 < 2", cwd=tmp_path)
    assert verdict == "allow\n"
    policy = ROOT / "docs/policies/refunds.toml"
    cases = policy.with_suffix(".jsonl")
    run_command(bin_directory / "logitgate", "policy", "test", policy, cases)
    (installed,) = (tmp_path / "env").glob("lib/python3.12/site-packages/logitgate")
    run_command(bin_directory / "python", "-m", "compileall", "-q", installed)


def test_the_wheel_serves_from_outside_the_checkout(wheel, dense, tmp_path, monkeypatch):
    bin_directory, port = install_requirement(tmp_path, wheel), find_free_port()
    borrow_dependencies(bin_directory)
    monkeypatch.chdir(tmp_path)
    config = write_config(
        tmp_path, hosts={"a": make_answer_config(dense)}, port=port, state_dir="state"
    )
    with (
        ServerProcess(
            [bin_directory / "logitgate", "serve", "--config", config], port, tmp_path / "log", {}
        ) as server,
        Client(server.wait_for_path("/ready").url) as client,
    ):
        assert [bool(client.generate("Hi", c).text) for c in (ALLOW, DENY)] == [True, False]
        client_bin = install_client(tmp_path / "client", wheel)
        ask = [client_bin / "logitgate", "ask", "Hi", "--url", server.url]
        assert run_command(*ask).strip()


def test_a_git_install_passes_the_full_doctor_from_outside_the_checkout(
    repository, dense, dense_run, numbers_screen, tmp_path
):
    bin_directory = install_requirement(tmp_path, f"logitgate @ git+file://{repository}")
    borrow_dependencies(bin_directory)
    hosts = {
        "a": make_answer_config(
            dense, condition="required", rule="claims.level > 2", tool_parser="hermes"
        ),
        "screened": make_answer_config(dense, screens=[{"path": str(numbers_screen)}]),
        "custom": make_revise_config(dense, dense_run, {"dtype": "bfloat16"}, adapter="live"),
    }
    # The doctor must stay away from the real server's ledger and keys.
    config = write_config(
        tmp_path, hosts=hosts, api_keys=[API_KEY], ledger=f"postgresql:///real?host={tmp_path}"
    )
    run_command(
        bin_directory / "logitgate",
        "doctor",
        "--full",
        "--config",
        config,
        cwd=tmp_path,
        env=os.environ,
    )
    written = (tmp_path / "doctor.json").read_text()
    report = json.loads(written)
    assert [check["passed"] for check in report["checks"]] == [True] * 15 + [None]
    assert report["checks"][-1]["name"] == "a: throughput against stock vLLM"
    assert {e["host"]: e["live_lora"] for e in report["engines"]} == {"a": False, "custom": True}
    assert report["versions"]["torch"]
    assert not [
        secret for secret in (API_KEY, str(tmp_path.parent), "postgresql") if secret in written
    ]


def write_stub_wheel(directory, name, version, *requirements):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", metadata + "".join(f"Requires-Dist: {r}\n" for r in requirements)
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")


def test_the_images_install_keeps_its_nccl_and_fails_if_a_package_changes(tmp_path):
    for wheel in (
        ("nccl", 1),
        ("nccl", 2),
        ("torch", 1, "nccl==1"),
        ("torch", 2),
        ("ours", 1, "torch"),
        ("greedy", 1, "torch>=2"),
    ):
        write_stub_wheel(tmp_path, *wheel)
    (tmp_path / "override").write_text("nccl==2")
    run_command(UV, "venv", "--python", find_python("3.12"), tmp_path / "env")
    env = {
        "PATH": f"{tmp_path}/env/bin:{UV.parent}:{os.defpath}",
        "UV_OVERRIDE": str(tmp_path / "override"),
    }
    local = ["--no-index", "--find-links", tmp_path]
    run_command(
        UV,
        "pip",
        "install",
        "--no-cache",
        "--python",
        tmp_path / "env",
        *local,
        "torch==1",
        env=env,
        cwd=tmp_path,
    )
    script = ["sh", ROOT / "deploy/install.sh", *local]
    run_command(*script, "ours", env=env, cwd=tmp_path)
    assert "nccl==2" in run_command(UV, "pip", "freeze", "--python", tmp_path / "env")
    changed = subprocess.run(
        [*script, "greedy"], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert (changed.returncode, "torch==1\nInstalling changed" in changed.stderr) == (1, True)
