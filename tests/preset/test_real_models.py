import asyncio
import json
import subprocess

import pytest

from logitgate.clients import AsyncClient, keys
from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.clients.qualify.answer import ProtocolSizes, qualify_answer
from logitgate.clients.verification.records import parse_record
from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.revise.editor import SHIPPED_EDITOR
from logitgate.server.config import load_config
from logitgate.server.diagnosis.doctor import check_hosts
from tests.support import checks
from tests.support.servers import require_program


def test_the_curl_lines_at_start_up_answer_stay_silent_and_repair(preset):
    require_program("curl")
    lines = [line for line in preset.log.read_text().splitlines() if line.startswith("  curl")]
    texts = [json.loads(subprocess.check_output(line, shell=True))["text"] for line in lines]
    assert texts == ["4", "", "6 * 7 = 42\n#### 42"]
    assert not preset.outside_calls.exists()


def test_simple_sums_are_correct(preset):
    sums = [(a, b) for a in (1, 3, 6) for b in (2, 4, 5)]
    assert [preset.caller.generate(f"What is {a} + {b}?").text for a, b in sums] == [
        str(a + b) for a, b in sums
    ]


def test_a_chat_does_not_see_the_examples_of_generate(preset):
    body = {"messages": [{"role": "user", "content": "What is 2 + 2?"}], "max_tokens": 1}
    chat = preset.http.post("/v1/chat/completions", json=body | {"return_token_ids": True}).json()
    prompt = ChatTokenizer(checks.HostUnderTest(preset, "answer").checkpoint.directory).decode(
        chat["prompt_token_ids"]
    )
    assert ("Norway" in prompt, "shortest" in prompt, "2 + 2" in prompt) == (False, False, True)


def test_the_answer_host_passes_the_shared_assertions(preset, tmp_path):
    target = checks.HostUnderTest(preset, "answer")
    checks.assert_answers_equal_stock(target, checks.generate_stock_tokens(target, tmp_path))
    checks.assert_denial_is_empty(target)
    checks.assert_witness_arms_share_digest(target)
    checks.assert_receipts_match_transformers(target)


def test_the_revise_host_passes_the_shared_assertions(preset):
    target = checks.HostUnderTest(preset, "revise")
    checks.assert_state_matches_transformers(target, min_cosine=0.98)
    checks.assert_forced_action_is_followed(target)


@pytest.mark.parametrize(
    ("source", "draft", "right", "wrong"),
    [
        (
            "Café tables seat 4. How many sit at 18?",
            "4 × 18 = 72 guests\r\n\\boxed{@}\r\n",
            "72",
            "18",
        ),
        (
            "What do 5 desks at $250 cost?",
            "5 * 250 = 1,250\nThe answer is **$@**.",
            "1,250",
            "1,520",
        ),
        ("What is 9 + 6?\nA) 14\nB) 16\nC) 15\nD) 9", "9 + 6 = 15\nAnswer: @", "C", "B"),
    ],
)
def test_the_shipped_editor_keeps_a_right_draft_and_repairs_or_suggests(
    preset, source, draft, right, wrong
):
    clean, faulty = (draft.replace("@", answer) for answer in (right, wrong))
    kept = preset.caller.revise(source, clean)
    assert (kept.text, kept.suggestion, kept.receipt.generated_tokens) == (clean, None, 1)
    assert preset.caller.revise(source, faulty, threshold=0).text == clean
    high_threshold = preset.caller.revise(source, faulty, threshold=100)
    assert (high_threshold.status, high_threshold.text, high_threshold.suggestion.text) == (
        "kept",
        faulty,
        clean,
    )

    record = {
        "request": {"source": source, "draft": faulty, "threshold": 100},
        "response": high_threshold.model_dump(),
    }
    assert not preset.make_verifier().find_problems(parse_record("", record))
    record["response"]["suggestion"]["text"] = faulty
    assert preset.make_verifier().find_problems(parse_record("", record))


def test_an_error_that_the_shipped_editor_cannot_reformat_fails_without_a_wrong_edit(preset):
    """The working has no separator and the answer has one."""
    source, draft = "What do 5 desks at $250 cost?", "5 * 250 = 1250\nThe answer is **$@**."
    clean, faulty = (draft.replace("@", answer) for answer in ("1,250", "1,520"))
    assert preset.caller.revise(source, clean).status == "kept"
    forced = preset.auditor.revise(source, faulty, intervention="replace")
    assert (forced.status, forced.text) == ("edit_failed", None)


@pytest.mark.parametrize(
    ("source", "draft"),
    [
        ("What percent of 20 is 5?", "5 / 20 = 0.25\nThe answer is 25%."),
        ("What is 3 divided by 4?", "3 / 4 = 0.75\n\\boxed{\\frac{3}{4}}"),
        (
            "130 go on a trip. A bus holds 40. How many buses?",
            "130 ÷ 40 = 3.25\n\nThey need **4 buses**.",
        ),
        (
            "What is 20% of $45?",
            "0.20 × 45 = 9\n\nThe tip is **$9**. For great service you could go up to 25%.",
        ),
        (
            "Mia got 18 of 24 right. What percent is that?",
            "Divide 18 by 24 and multiply by 100.\nAnswer: 75",
        ),
    ],
)
def test_the_shipped_editor_leaves_conversions_roundings_remarks_and_plans_alone(
    preset, source, draft
):
    assert preset.caller.revise(source, draft).status == "kept"


def test_the_shipped_editor_is_under_ten_megabytes():
    assert sum(path.stat().st_size for path in SHIPPED_EDITOR.iterdir()) < 10_000_000


def test_revise_pipes_the_revised_text_and_its_receipt_replays(preset, tmp_path):
    arguments = ["revise", "What is 6 times 7?", "6 * 7 = 42\n#### 48"]
    assert preset.run_cli(*arguments).stdout == "6 * 7 = 42\n#### 42"
    (tmp_path / "one.json").write_text(preset.run_cli(*arguments, "--json").stdout)
    replayed = preset.run_cli("verify", tmp_path / "one.json", "--replay")
    assert replayed.returncode == 0, replayed.stdout


def test_certify_shows_the_bound_and_the_gain_in_use(preset):
    shown = preset.run_cli("certify").stdout
    assert "241.3" in shown
    assert f"Gain {preset.caller.info().hosts[0].gain:g} decides every prompt" in shown


def test_doctor_passes_both_gates(preset):
    public_key = keys.load_public(preset.state / "receipts.pub")
    results = asyncio.run(check_hosts(preset.url, preset.audit_key, public_key, load_config("cpu")))
    assert [check.passed for check in results] == [True] * 12


def test_a_small_run_of_the_answer_protocol_passes(preset, tmp_path):
    async def run_qualification():
        async with AsyncClient(preset.url, preset.audit_key) as client:
            small_protocol = ProtocolSizes(
                questions=(2, 2, 8), cases=(4, 4, 16), reversed_answers=4, extra=3
            )
            return await qualify_answer(
                await CaseRunner.connect(client), tmp_path, protocol=small_protocol
            )

    report = asyncio.run(run_qualification())
    assert report.passed, [check for check in report.checks if check.passed is False]
    assert {check.name: check.count for check in report.checks}["FINAL"] == 16
    assert "PCCG-2, on Qwen3-4B" in (tmp_path / "report.html").read_text()
    assert list(map(len, json.loads((tmp_path / "bank.json").read_text())["splits"].values())) == [
        2,
        2,
        8,
    ]
