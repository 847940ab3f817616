import json
import shutil

import pytest

from logitgate.clients import APIError
from logitgate.clients.verification.records import parse_record
from tests.support import checks
from tests.support.servers import ALLOW, get_status_and_code

every_host = pytest.mark.parametrize(
    "target", ["tiny/dense", "tiny/qwen36", "v2/dense"], indirect=True
)


@every_host
def test_the_served_state_matches_transformers_cold_cached_and_chunked(target):
    checks.assert_state_matches_transformers(target, min_cosine=0.995)


@every_host
def test_forcing_the_action_changes_the_real_generation_path(target):
    checks.assert_forced_action_is_followed(target)


@pytest.mark.parametrize("target", ["tiny/dense", "v2/dense"], indirect=True)
def test_even_a_barely_trained_editor_can_only_name_text_of_the_draft(target):
    """It has only ever named numbers and letters, and these drafts have neither."""
    for draft in ("?!", "%"):
        response = target.send_draft("Add.", draft, intervention="replace")
        # The executor has accepted whatever reaches the recheck.
        assert response.receipt.recheck is not None or response.error.code == "no_change"


def test_the_hosts_threshold_decides_and_an_edit_needs_a_second_keep(tiny):
    lenient, eager = (
        tiny.auditor.revise("Add.", "?!", model=name) for name in ("lenient", "eager")
    )
    assert lenient.receipt.margin == eager.receipt.margin
    assert (lenient.status, eager.action, eager.error.code) == ("kept", "REPLACE", "unconfirmed")
    forced = tiny.auditor.revise("Add.", "?!", model="lenient", intervention="replace")
    assert (forced.status, forced.receipt.recheck) == (
        "edited",
        pytest.approx(eager.receipt.recheck),
    )


def test_an_overlong_draft_is_refused_and_not_truncated(tiny):
    with pytest.raises(APIError, match="context length is 512"):
        tiny.caller.revise("Add.", "1" * 480)


def test_only_an_auditor_may_force_an_action_or_read_the_state(tiny):
    for field in ({"intervention": "keep"}, {"include_state": True}):
        response = tiny.http.post("/revise", json={"source": "a", "draft": "b"} | field)
        assert get_status_and_code(response) == (403, "auditor_only")


def test_a_condition_on_revise_is_refused_rather_than_ignored(tiny):
    response = tiny.http.post(
        "/revise", json={"source": "a", "draft": "b"}, headers={"X-Condition": ALLOW}
    )
    assert get_status_and_code(response) == (400, "invalid_condition")


def test_a_poor_editor_fails_qualification_and_its_holdout_stays_sealed(tiny, dense_run, tmp_path):
    run = shutil.copytree(dense_run, tmp_path / "run")
    result = tiny.run_cli("qualify", "revise", run, "--model", "dense")
    assert result.returncode == 1, result.stderr
    (report,) = [json.loads(path.read_text()) for path in run.glob("development-*/report.json")]
    assert {int(check["name"].split(".")[0]) for check in report["checks"]} == set(range(1, 11))
    assert all(check["passed"] is not None for check in report["checks"])
    assert json.loads((run / "ledger.json").read_text())["events"][0]["passed"] is False

    (results,) = run.glob("development-*/results.jsonl")
    assert tiny.run_cli("verify", results).returncode == 0

    sealed = tiny.run_cli("qualify", "revise", run, "--model", "dense", "--holdout")
    assert sealed.returncode == 2
    assert "sealed" in sealed.stderr


def test_qualification_uses_the_papers_threshold_whatever_the_hosts(tiny, dense_run, tmp_path):
    run = shutil.copytree(dense_run, tmp_path / "run")
    tiny.run_cli("qualify", "revise", run, "--model", "lenient")
    (results,) = run.glob("development-*/results.jsonl")
    rows = map(json.loads, results.read_text().splitlines()[1:])
    assert {row["response"]["receipt"]["threshold"] for row in rows if row["response"]} == {0}


def test_a_request_may_name_its_threshold_and_decline_suggestions(tiny):
    drafts = [f"{n} + 2 = {n + 2}\n#### {n}" for n in range(12)]
    for draft in drafts:
        zero_threshold, high_threshold, no_suggestion = (
            tiny.caller.revise("Add.", draft, model="lenient", **options)
            for options in ({"threshold": 0}, {}, {"suggest": False})
        )
        assert (zero_threshold.receipt.threshold, high_threshold.receipt.threshold) == (0, 1000)
        assert (high_threshold.text, no_suggestion.text, no_suggestion.suggestion) == (
            draft,
            draft,
            None,
        )
        assert no_suggestion.receipt.generated_tokens == 1
        assert high_threshold.receipt.generated_tokens == zero_threshold.receipt.generated_tokens
        assert (high_threshold.suggestion and high_threshold.suggestion.edit) == zero_threshold.edit
        request = {"source": "Add.", "draft": draft, "model": "lenient"}
        assert not tiny.make_verifier().find_problems(
            parse_record("", {"request": request, "response": high_threshold.model_dump()})
        )
    negative = tiny.http.post("/revise", json={"source": "a", "draft": "b", "threshold": -1})
    assert get_status_and_code(negative) == (400, "invalid_request")
