"""Every stored format, as commits 5cc9877 (v1), 9c3a559 (v2) and dfab2a2 (v3) wrote them."""

import asyncio
import json
import shutil
from contextlib import closing
from pathlib import Path

import jwt
import pytest

from logitgate.clients import keys
from logitgate.clients.evaluation.result_store import ResultStore
from logitgate.clients.reports.report import Report
from logitgate.clients.verification.log import LogVerifier
from logitgate.clients.verification.records import parse_record, read_records
from logitgate.clients.verification.verifier import Verifier
from logitgate.gate import artifact
from logitgate.gate.answer.equality import ConditionGate
from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.hashing import hash_request
from logitgate.gate.protocol.wire import ReceiptPage, ReceiptQuery, RetainedTextQuery
from logitgate.gate.revise.codec import EditCodec
from logitgate.gate.revise.editor import Editor
from logitgate.gate.screen.loading import load_screen
from logitgate.gate.screen.passage.frame import Frame
from logitgate.gate.screen.passage.passages import split_passages, split_sentence_passages
from logitgate.gate.screen.sentences import split_sentences
from logitgate.gate.training.revise.run import TrainingRun
from logitgate.server.auth.grants import PermissionInputs
from logitgate.server.config import load_config
from logitgate.server.diagnosis.replay import Replayer
from logitgate.server.request_context import RequestContext
from logitgate.server.service import Service
from tests.support import screens
from tests.support.audit_log import query_receipts
from tests.support.edits import generate_mutations
from tests.support.servers import make_answer_config, make_revise_config, run_cli, write_config

V1 = Path(__file__).parent.parent / "released/v1"
V2, V3 = V1.with_name("v2"), V1.with_name("v3")
RECORDS = list(map(json.loads, (V1 / "records.jsonl").read_text().splitlines()))


def make_verifier():
    return Verifier(
        [keys.load_public(directory / "receipts.pub") for directory in (V1, V2, V3)],
        ConditionGate.load(V1 / "condition.safetensors"),
    )


def make_config(directory, **settings):
    hosts = {"a": make_answer_config(V1 / "host"), "r": make_revise_config(V1 / "host", V1 / "run")}
    hosts["a"]["keep_denied_days"] = 3650
    return load_config(write_config(directory, hosts=hosts, **settings)).model_copy(
        update={"state_dir": directory}
    )


def test_receipts_and_results_verify_and_replay(tmp_path):
    checker, records = (
        make_verifier(),
        [*read_records(V1 / "records.jsonl"), *read_records(V1 / "results.jsonl")],
    )
    assert [checker.find_problems(record) for record in records] == [[]] * 12
    replayer = Replayer(make_config(tmp_path))
    assert [replayer.find_problems(r) for r in records if r.request and r.receipt] == [[]] * 8


def test_any_one_edit_of_a_response_still_fails():
    # Version 1 signed neither, and `verify` says so.
    checker, unsigned = make_verifier(), {"created": 0, "state": 0}
    for genuine in [record["response"] for record in RECORDS if "response" in record]:
        for forged in generate_mutations(
            genuine | {"state": None} if genuine.get("state") else genuine
        ):
            if "receipt" in forged and forged | unsigned != genuine | unsigned:
                assert checker.find_problems(parse_record("", forged)), forged


def open_released_log(directory, released, database=".", **settings):
    """Open and verify a released log. Return the service and the log's receipts."""
    issuer = [str(released / "issuer.pub")]
    service = Service(make_config(directory, receipt_days=1e5, grant_keys=issuer, **settings))
    bodies, _ = asyncio.run(service.audit_log.list_receipts(ReceiptQuery()))
    pages = [asyncio.run(service.audit_log.get_chain_page(replica, 0)) for replica in ("", "z")]
    held = [record.receipt for record in read_records(released / database / "records.jsonl")]
    trusted = [keys.load_public(path / "receipts.pub") for path in (directory, released)]
    assert not list(LogVerifier(trusted, held).find_problems(pages))
    page = ReceiptPage.model_validate_json(f'{{"receipts": [{",".join(bodies)}], "next": null}}')
    assert not [
        p
        for r in page.receipts
        for p in make_verifier().find_problems(parse_record("", r.model_dump()))
    ]
    return service, page.receipts


def spend_grant(service, token, body):
    call = RequestContext("/generate", body=body, request_sha256=hash_request("/generate", body))
    audience, sent = service.audit_log.audience, PermissionInputs(grants=[token])
    permission = service.snapshot.grants.resolve_permission(call, "signed", sent, audience)
    entry = call.build_receipt_fields() | {"outcome": "started"}
    return asyncio.run(service.audit_log.append_receipt(entry, permission.grant))


def test_the_first_log_migrates_whole_and_its_grants_are_no_longer_taken(tmp_path):
    shutil.copyfile(V1 / "receipts.sqlite", tmp_path / "receipts.sqlite")
    service, receipts = open_released_log(tmp_path, V1)
    granted = json.loads((V1 / "grants.json").read_text())
    with (
        closing(service.audit_log),
        pytest.raises(RequestError, match="version: Input should be 2 or 3"),
    ):
        spend_grant(service, granted["grants"]["fresh"], granted["body"])
    assert len(receipts) == 9


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_second_log_migrates_whole_and_its_grants_keep_their_state(tmp_path, request, database):
    granted = json.loads((V2 / "grants.json").read_text())
    if database == "sqlite":
        settings = {}
        for name in ("receipts.sqlite", "sqlite.mark"):
            shutil.copyfile(V2 / name, tmp_path / name)
    else:
        claims = json.loads(jwt.utils.base64url_decode(granted["grants"]["fresh"].split(".")[1]))
        url = request.getfixturevalue("postgres").restore_database(
            (V2 / "postgres.sql").read_text()
        )
        settings = {"ledger": url, "audience": claims["aud"]}
    service, receipts = open_released_log(tmp_path, V2, **settings)
    with closing(service.audit_log):
        watched, _ = asyncio.run(service.audit_log.list_receipts(ReceiptQuery(shadow="deny")))
        spent = {
            name: spend_grant(service, t, granted["body"]) for name, t in granted["grants"].items()
        }
    assert spent == {"fresh": None, "spent": "grant_reused", "revoked": "grant_revoked"}
    assert (len(receipts), {json.loads(body)["host"] for body in watched}) == (37, {"w"})


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_third_log_migrates_whole_and_its_texts_are_encrypted(
    tmp_path, request, monkeypatch, database
):
    def load_json(name):
        return json.loads((V3 / database / name).read_text())

    expected_texts, granted = load_json("kept.json")["texts"], load_json("grants.json")
    monkeypatch.setattr("time.time", lambda: expected_texts[0]["created"] + 60)
    for path in (V3 / database).glob("*.mark"):
        shutil.copy(path, tmp_path)
    if database == "sqlite":
        shutil.copy(V3 / "sqlite/receipts.sqlite", tmp_path)
        settings = {}
    else:
        postgres = request.getfixturevalue("postgres")
        settings = {"ledger": postgres.restore_database((V3 / "postgres/postgres.sql").read_text())}
    service, receipts = open_released_log(tmp_path, V3, database, **settings)
    with closing(service.audit_log) as audit_log:
        assert [r.model_dump() for r in receipts] == load_json("receipts.json")["receipts"]
        assert {receipt.kind for receipt in receipts} == {"answer", "revise", "refusal"}
        failures = {
            n: spend_grant(service, t, granted["body"]) for n, t in granted["grants"].items()
        }
        assert failures == {"fresh": None, "spent": "grant_reused", "revoked": "grant_revoked"}

        texts = asyncio.run(audit_log.list_retained_texts(RetainedTextQuery())).texts
        assert [text.model_dump(include=set(expected_texts[0])) for text in texts] == expected_texts
        assert sorted(text.kind for text in texts) == ["denied_call", "text", "text", "text"]
        if database == "sqlite":
            stored = b"".join(path.read_bytes() for path in tmp_path.glob("receipts.sqlite*"))
        else:
            stored = postgres.read_table_file(settings["ledger"], "kept")
        assert (b"zebras" in stored, texts[0].id.encode() in stored) == (False, True)

        assert asyncio.run(audit_log.erase_subject("bo@example.com")).erased == 2
        assert len(query_receipts(audit_log, subject="ann@example.com")) == 2
        assert {r["decision"] for r in query_receipts(audit_log, tool="refund")} == {
            "allow",
            "withheld",
        }


def test_third_version_receipts_and_streams_verify_and_an_edit_fails():
    files = ("sqlite/records.jsonl", "postgres/records.jsonl", "stream.txt")
    records = [record for name in files for record in read_records(V3 / name)]
    verifier = make_verifier()
    assert [verifier.find_problems(record) for record in records] == [[]] * 38
    for forged in generate_mutations(records[-1].receipt):
        assert verifier.find_problems(parse_record("", forged)), forged


def test_second_version_receipts_streams_and_results_verify_and_an_edit_fails():
    files = ("records.jsonl", "stream.txt", "results.jsonl")
    checker, records = make_verifier(), [r for name in files for r in read_records(V2 / name)]
    assert [checker.find_problems(record) for record in records] == [[]] * 33
    for forged in generate_mutations(records[0].response):
        assert "receipt" not in forged or checker.find_problems(parse_record("", forged))
    assert Report.model_validate_json((V2 / "report.json").read_text()).checks[0].count == 3


def test_a_first_version_screen_gives_the_same_scores_and_its_states_and_the_editor_open():
    screen, states = load_screen(V2 / "numbers"), screens.make_reference_state_reader(V1 / "host")
    binding = {"host_sha256": Checkpoint.fetch(str(V1 / "host")).sha256}
    binding["frame_sha256"] = Frame(ChatTokenizer(V1 / "host"), screen.frame_config).sha256
    screen.check_binding(binding, V2)
    for text, score in json.loads((V2 / "scores.json").read_text()).items():
        assert screen.compute_score(
            list(map(screen.skim_passage, split_passages(text))), states
        ) == pytest.approx(score, abs=5e-3)
    (shard_path,) = (V2 / "numbers/states").iterdir()
    shard = artifact.load_artifact(shard_path, "screen-states")
    assert shard.tensors["states"] == pytest.approx(states(shard.provenance["texts"]), abs=1e-3)
    editor = Editor.open(V2 / "editor")
    editor.check_binding(Checkpoint.fetch(str(V1 / "host")), EditCodec(ChatTokenizer(V1 / "host")))
    assert editor.load_gate("aligned").threshold >= 0


def test_a_third_version_screen_gives_the_same_scores_to_turns_and_sentences():
    screen, host = load_screen(V3 / "numbers"), V1 / "host"
    binding = {"host_sha256": Checkpoint.fetch(str(host)).sha256}
    binding["frame_sha256"] = Frame(ChatTokenizer(host), screen.frame_config).sha256
    screen.check_binding(binding, V3)
    get_states = screens.make_reference_state_reader(host, screen.frame_config)

    def compute_score(passages, skim=True):
        skims = [screen.skim_passage(passage, settle=skim) for passage in passages]
        return screen.compute_score(skims, get_states)

    expected = json.loads((V3 / "numbers/scores.json").read_text())
    for text, expected_scores in expected["turns"].items():
        passages = split_passages(text)
        scores = {"skim": compute_score(passages), "no_skim": compute_score(passages, False)}
        assert scores == pytest.approx(expected_scores, abs=5e-3)
    for answer, expected_scores in expected["answers"].items():
        groups = map(split_sentence_passages, split_sentences(answer))
        assert list(map(compute_score, groups)) == pytest.approx(expected_scores, abs=5e-3)


def test_results_resume_and_reports_and_banks_open(tmp_path):
    shutil.copyfile(V1 / "results.jsonl", tmp_path / "results.jsonl")
    subject = json.loads((V1 / "results.jsonl").read_text().splitlines()[0])["subject"]
    with ResultStore(tmp_path, subject, "resume") as journal:
        assert journal.completed_ids == set("12345")
    assert (
        Report.model_validate_json((V1 / "report.json").read_text()).failed
        == len(Report.model_validate_json((V1 / "report.json").read_text()).failures)
        > 1
    )
    assert artifact.read_json(V1 / "bank.json", "bank")["splits"]["FINAL"][0]["text"] == "4"


def test_a_training_run_opens_and_resumes_from_its_states_to_its_gates(tmp_path):
    run = TrainingRun.open(shutil.copytree(V1 / "run", tmp_path / "run"))
    assert (len(run.read_split("holdout")), run.ledger[0]["passed"]) == (2, False)
    editor = Editor.open(run.editor_directory)
    assert [editor.load_gate(arm).threshold for arm in ("aligned", "swapped", "hidden")] == [0] * 3
    editor.get_gate_path("hidden").unlink()
    resumed = run_cli(
        "train", "revise", V1 / "worked.jsonl", "--model", V1 / "host", "--out", run.directory
    )
    assert resumed.returncode == 0, resumed.stderr
    assert (
        editor.load_gate("hidden").provenance
        == Editor.open(V1 / "run/editor").load_gate("hidden").provenance
    )
