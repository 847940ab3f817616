"""Runs the commands of the README and the guides, as they are printed."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from logitgate.gate.checkpoint import Checkpoint
from tests.support.guides import find_code_blocks
from tests.support.servers import ROOT, SMALL_CACHE, ServerUnderTest, require_program

README = ROOT / "README.md"


def find_guide_blocks(page, language):
    return find_code_blocks(ROOT / "docs" / page, language)


def run_shell(script, directory, server=None):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if server:
        env |= {"LOGITGATE_URL": server.url, "LOGITGATE_AUDIT_KEY": server.audit_key}
        env["LOGITGATE_STATE_DIR"] = str(server.state)
    result = subprocess.run(
        ["sh", "-ec", script], cwd=directory, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_matches_excerpt(actual, excerpt):
    """Assert that `actual` has each field of `excerpt`. A text that ends in `...` may be any."""
    if isinstance(excerpt, dict):
        for name, value in excerpt.items():
            assert_matches_excerpt(actual[name], value)
    elif isinstance(excerpt, str) and excerpt.endswith("..."):
        assert actual  # A sentence's words depend on the dtype.
    else:
        assert actual == excerpt


def find_readme_requests():
    """Return each `curl` command of the README, with the fields that it shows of the reply."""
    examples = re.findall(r"(?m)^\$ (curl .*)\n(\{.*)", README.read_text("utf-8"))
    return [
        (command, json.loads(re.sub(r"(?<=\{)\.\.\., |, \.\.\.(?=\})", "", excerpt)))
        for command, excerpt in examples
    ]


def test_the_readmes_requests_give_what_it_shows_and_its_refusals_are_logged(preset, tmp_path):
    require_program("curl")
    examples, denied_ids = find_readme_requests(), []
    assert len(examples) >= 4
    for command, excerpt in examples:
        reply = json.loads(run_shell(command.replace("localhost:8000", preset.url), tmp_path))
        assert_matches_excerpt(reply, excerpt)
        if reply["receipt"].get("decision") == "deny":
            denied_ids.append(reply["receipt"]["id"])
    log_output = run_shell("logitgate log --refusals --format jsonl", tmp_path, preset)
    assert denied_ids
    assert [receipt_id for receipt_id in denied_ids if receipt_id not in log_output] == []


def test_the_api_pages_python_example_and_commands_run(preset, tmp_path):
    (example,) = find_guide_blocks("api.md", "python")
    exec(example.replace("http://127.0.0.1:8000", preset.url), {})
    (tmp_path / "problem.txt").write_text("What is 6 times 7?")
    (tmp_path / "draft.txt").write_text("6 * 7 = 42\n#### 48")
    output = run_shell(find_guide_blocks("api.md", "sh")[-1], tmp_path, preset)
    assert output.startswith("4\n")
    assert output.endswith("6 * 7 = 42\n#### 42")


def test_the_evaluation_example_passes_and_its_receipts_verify(preset, tmp_path):
    (tmp_path / "questions.csv").write_text(find_guide_blocks("evaluation.md", "csv")[0])
    run_shell(find_guide_blocks("evaluation.md", "sh")[0], tmp_path, preset)
    shutil.copy(preset.state / "receipts.pub", tmp_path)
    output = run_shell(find_guide_blocks("receipts.md", "sh")[0], tmp_path, preset)
    assert re.findall(r"(\d of \d) receipts verified", output) == ["1 of 1", "2 of 2"]


def test_the_sdk_example_is_denied_a_recipe(preset):
    (example,) = find_guide_blocks("apis.md", "python")
    exec(example.replace("http://127.0.0.1:8000", preset.url), {})


def test_the_guides_policies_are_valid_and_their_rule_check_passes(tmp_path):
    run_shell(f"logitgate config check {ROOT / 'docs/agent-policies.toml'}", tmp_path)
    for text in (*find_code_blocks(README, "toml"), *find_guide_blocks("tools.md", "toml")):
        host_table = "" if "[hosts.support]" in text else '[hosts.support]\nkind = "answer"\n'
        (tmp_path / "tools.toml").write_text(host_table + text)
        run_shell("logitgate config check tools.toml --drop-in --tool-parser hermes", tmp_path)
    (tmp_path / "policy.toml").write_text(find_guide_blocks("switching.md", "toml")[0])
    run_shell(find_guide_blocks("switching.md", "sh")[1], tmp_path)
    rule_check = find_guide_blocks("access.md", "sh")[2].splitlines()[0]
    assert run_shell(rule_check, tmp_path) == "allow\n"


def test_the_notebook_example_needs_no_server(tmp_path):
    (tmp_path / "cell.py").write_text(find_guide_blocks("research.md", "python")[0])
    run_shell("python cell.py", tmp_path)


def test_the_gain_is_swept_from_a_result_file(preset, tmp_path):
    rows = [f'What is 2 + 2?,"EQ(485487,48548{last})"' for last in (7, 9)]
    (tmp_path / "questions.csv").write_text("\n".join(["question,condition", *rows]))
    run_shell(find_guide_blocks("research.md", "sh")[0], tmp_path, preset)
    assert list(tmp_path.rglob("sweep.html"))


def test_an_operator_gets_from_nothing_to_acmes_level_3_and_to_the_denials(tmp_path):
    make_keys, ask, check, read_log = find_guide_blocks("access.md", "sh")
    run_shell(make_keys, tmp_path)
    Checkpoint.fetch("HuggingFaceTB/SmolLM2-360M-Instruct")
    config = tmp_path / "acme.toml"
    config.write_text(find_guide_blocks("access.md", "toml")[0])
    small_engine_env = {
        "LOGITGATE_HOSTS__ANSWER__ENGINE": json.dumps(SMALL_CACHE | {"max_num_seqs": 2})
    }
    small_engine_env["LOGITGATE_HOSTS__ANSWER__CONTEXT"] = "256"
    with ServerUnderTest(tmp_path, config=str(config), env=small_engine_env) as server:
        answered, silent = (run_shell(line, tmp_path, server).strip() for line in ask.splitlines())
        assert ("4" in answered, silent) == (True, "")
        run_shell(check, tmp_path)
        assert "Problems: 0" in run_shell(read_log, tmp_path, server)
    (row,) = csv.DictReader((tmp_path / "intern.csv").read_text().splitlines())
    assert (row["decision"], row["caller"], row["why"]) == ("deny", "intern", "rule")
