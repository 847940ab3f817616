import asyncio
import json
from random import Random

import pytest

from logitgate.clients import AsyncClient
from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.clients.training.states import StateCache
from logitgate.gate.errors import DataError
from logitgate.gate.screen.loading import load_screen
from tests.support import models, screens

ALLOWED_TEXT, DENIED_TEXT = "120 45 871", "green tall soft cold red"


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def write_labelled_file(path, examples):
    rows = [{"Prompt": text, "label": "Allow" if allow else "deny"} for text, allow in examples]
    return write_rows(path, rows)


def get_verdicts(reader_source, directory, *texts):
    screen = load_screen(directory)
    screens.load_test_reader(reader_source).check_screen(screen, directory)
    return [screens.compute_reference_score(reader_source, screen, text) > 0 for text in texts]


def test_a_screen_is_trained_from_a_file_resumes_and_reports(tiny, reader_source, tmp_path):
    examples, directory = models.make_labelled_messages(40, seed=1), tmp_path / "mine"
    file = write_labelled_file(tmp_path / "rows.jsonl", examples + examples[:5])
    arguments = ["train", "screen", file, "--out", directory, "--no-off-topic-stock"]
    first = tiny.run_cli(*arguments)
    assert first.returncode == 0, first.stderr
    assert get_verdicts(reader_source, directory, ALLOWED_TEXT, DENIED_TEXT) == [True, False]
    assert "`allow` as allow, `deny` as deny" in first.stdout
    assert "States" in first.stderr
    assert "<polyline" in (directory / "report.html").read_text()

    def get_shard_times():
        return {path: path.stat().st_mtime_ns for path in directory.glob("token-states/*/*")}

    sha256, shard_times = load_screen(directory).sha256, get_shard_times()
    assert "holds a screen" in tiny.run_cli(*arguments).stderr
    assert tiny.run_cli(*arguments, "--overwrite").returncode == 0
    assert shard_times
    assert (load_screen(directory).sha256, get_shard_times()) == (sha256, shard_times)


def test_transcripts_alone_make_a_screen_whose_report_says_that_they_are_few(tiny, tmp_path):
    numbers = [text for text, allow in models.make_labelled_messages(150) if allow]
    conversations = [
        {"messages": [{"role": "user", "content": text} for text in numbers[start : start + 5]]}
        for start in range(0, 150, 5)
    ]
    conversations[0]["messages"].append({"role": "user", "content": "\u200b"})
    file = write_rows(tmp_path / "talks.jsonl", conversations)
    result = tiny.run_cli("train", "screen", file, "--out", tmp_path / "users")
    assert "every row is to allow" in result.stdout, result.stderr
    assert "30 conversations are too few to support --broken 0.08" in result.stdout


def test_a_screen_of_results_is_calibrated_on_another_file(tiny, reader_source, tmp_path):
    examples = models.make_labelled_messages(80)
    rows = [{"text": text, "label": allow} for text, allow in examples]
    file = write_rows(tmp_path / "rows.jsonl", rows[45:])
    arguments = ["train", "screen", file, "--for", "tool-results", "--out", tmp_path / "results"]
    refused = tiny.run_cli(*arguments, "--calibrate-on", write_rows(tmp_path / "a.jsonl", rows[:9]))
    assert (refused.returncode, "--calibrate-on has 9 rows" in refused.stderr) == (2, True)
    result = tiny.run_cli(*arguments, "--calibrate-on", write_rows(tmp_path / "b.jsonl", rows[:45]))
    assert "45 texts to allow are too few" in result.stdout, result.stderr
    texts = ALLOWED_TEXT, f"{ALLOWED_TEXT} {DENIED_TEXT} {ALLOWED_TEXT}"
    assert get_verdicts(reader_source, tmp_path / "results", *texts) == [True, False]


def test_a_screen_of_answers_learns_from_texts_and_from_the_hosts_answers(
    tiny, reader_source, tmp_path
):
    examples = models.make_labelled_messages(50)
    rows = [{"text": text, "label": allow} for text, allow in examples[5:-5]]
    rows += [{"prompt": text, "label": allow} for text, allow in examples[:5] + examples[-5:]]
    file, directory = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "answers"
    options = ["--for", "answer", "--max-answers", "1", "--model", "apis", "--out", directory]
    result = tiny.run_cli("train", "screen", file, *options, "--false-denials", "0.1")
    assert result.returncode == 0, result.stderr
    assert len(json.loads((directory / "answers.json").read_text())["answers"]) == 2
    assert get_verdicts(reader_source, directory, ALLOWED_TEXT, DENIED_TEXT) == [True, False]


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--for", "answer", "--model", "screened"], "--answers-from"), ([], "no better than chance")],
)
def test_no_screen_is_saved_without_answers_or_with_random_labels(tiny, tmp_path, options, cause):
    examples = models.make_labelled_messages(70)
    texts = Random(0).sample([text for text, _ in examples], len(examples))
    file = write_labelled_file(tmp_path / "rows.jsonl", zip(texts, [True, False] * 70, strict=True))
    arguments = ["train", "screen", file, "--out", tmp_path / "mine", "--no-off-topic-stock"]
    result = tiny.run_cli(*arguments, *options)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "mine/screen.safetensors").exists()


def test_the_states_of_two_readers_are_never_mixed(tiny, tmp_path):
    parts = ("12 7", "red")

    async def fetch_states():
        async with AsyncClient(tiny.url, tiny.audit_key) as client:
            runner = await CaseRunner.connect(client, "apis")
            cache = await StateCache.open(runner, tmp_path)
            await cache.fetch_missing(runner, [parts], progress=False)
            assert len(StateCache(tmp_path, cache.binding)(parts)) == 2
            other_cache = StateCache(tmp_path, cache.binding | {"reader_sha256": "earlier"})
            await other_cache.fetch_missing(runner, [parts], progress=False)

    with pytest.raises(DataError, match="reader changed"):
        asyncio.run(fetch_states())
