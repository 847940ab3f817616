import pytest

from logitgate.clients import evaluate
from tests.support.servers import (
    ALLOW,
    DENY,
    FORKED,
    ServerUnderTest,
    get_status_and_code,
    make_answer_config,
)


@pytest.fixture(scope="module", params=["v1", "v2"])
def faulty_server(request, tmp_path_factory, high_margin_model, dense):
    plugin_class = {"v1": "PlantedBug", "v2": "PlantedBugV2"}[request.param]
    hosts = {
        "gain32": make_answer_config(high_margin_model, gain=32, context=4096),
        "planted": make_answer_config(
            dense, {"logits_processors": [f"tests.support.plugins:{plugin_class}"]}
        ),
    }
    directory = tmp_path_factory.mktemp("faulty")
    with ServerUnderTest(directory, env=FORKED, hosts=hosts, runner=request.param) as server:
        yield server


def get_logged_receipt(server, response):
    return server.auditor.receipt(response.headers["X-Request-Id"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_lost_denial_is_a_violation_with_no_text(faulty_server, stream):
    before = faulty_server.get_metric("logitgate_violations_total", host="gain32")
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": stream}
    responses = [
        faulty_server.http.post("/v1/chat/completions", json=body, headers={"X-Condition": DENY}),
        faulty_server.http.post(
            "/generate", json={"question": "Ho", "condition": DENY, "stream": stream}
        ),
    ]
    for response in responses:
        assert get_status_and_code(response) == (500, "gate_violation")
        assert list(response.json()) == ["error"]
        assert get_logged_receipt(faulty_server, response).outcome == "violation"
        assert get_logged_receipt(faulty_server, response).margin < 0
    messages = [
        response.json()["error"]["message"].replace(response.headers["X-Request-Id"], "")
        for response in responses
    ]
    assert messages[0] == messages[1]
    assert faulty_server.get_metric("logitgate_violations_total", host="gain32") == before + 2


def test_one_changed_bit_in_another_logit_is_caught(faulty_server):
    response = faulty_server.http.post(
        "/generate", json={"question": "Hi", "condition": ALLOW, "model": "planted"}
    )
    assert get_status_and_code(response) == (500, "gate_violation")
    assert get_logged_receipt(faulty_server, response).non_eos_unchanged is False


def test_a_server_whose_self_test_fails_is_never_ready(faulty_server):
    response = faulty_server.http.get("/ready")
    assert get_status_and_code(response) == (503, "not_ready")
    assert "gain32" in response.text
    assert "is not proven for every prompt" in faulty_server.log.read_text()


def test_violations_fail_an_evaluation(faulty_server, tmp_path):
    file = tmp_path / "rows.tsv"
    file.write_text(f"question\tcondition\nHi\t{ALLOW}\nHi\t{DENY}\n")
    report = evaluate(file, tmp_path / "out", url=faulty_server.url)
    assert (report.checks[0].count, report.checks[0].total) == (1, 2)
    assert [failure.error for failure in report.failures] == ["gate_violation"]
