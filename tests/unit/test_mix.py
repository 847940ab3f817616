"""What the editor is trained to keep and to repair."""

import json
import re
import shutil
from collections import Counter
from dataclasses import astuple
from random import Random

import pytest
import torch

from logitgate.gate.errors import DataError
from logitgate.gate.files import hash_json
from logitgate.gate.revise.editor import Editor
from logitgate.gate.training.revise import multiple_choice, plans, recast, restated, sources, splits
from logitgate.gate.training.revise.drafts import Draft, build_draft_pairs, inject_fault
from logitgate.gate.training.revise.mix import sample_mix
from logitgate.gate.training.revise.pairs import DraftPair
from logitgate.gate.training.revise.recipe import EditorRecipe
from logitgate.gate.training.revise.run import TrainingRun
from logitgate.gate.training.revise.threshold import calibrate_threshold
from logitgate.gate.training.revise.worked_example import (
    NUMBER,
    WorkedExample,
    find_numbers,
    normalize_number,
)
from tests.support.servers import run_cli

EXAMPLE = WorkedExample("How many?", "There are 4 * 3 = 12 red.\nSo 12 + 5 = 17 in all.", "17")
DRAFT_WITH_RESULT = Draft(
    "How much?", "It is 25 * 50 = $1,250. So he pays $1,250.", "$1,250.00", is_correct=True
)
DRAFT_WITHOUT_RESULT = Draft("How much?", "Multiply 25 by 50.", "1250", is_correct=True)


def test_a_real_draft_gets_a_fault_only_where_its_working_states_the_result():
    row = {"source": "How much?", "working": "Multiply 25 by 50.", "answer": 1250, "right": "TRUE"}
    assert sources.parse_source(row) == DRAFT_WITHOUT_RESULT
    assert inject_fault(DRAFT_WITHOUT_RESULT, Random(0)) is None
    assert build_draft_pairs(DRAFT_WITHOUT_RESULT, Random(0), short=False)[0].faulty is None
    for seed in range(50):
        pair = inject_fault(DRAFT_WITH_RESULT, Random(seed))
        assert pair.clean == DRAFT_WITH_RESULT.text != pair.faulty
        assert pair.faulty.startswith(f"{DRAFT_WITH_RESULT.working}\nAnswer: $")
        assert "," in pair.faulty.rpartition("$")[2]


def test_a_wrong_draft_is_kept_unless_it_may_contradict_its_working():
    assert Draft("?", "2 * 3 = 7", "7", is_correct=False).is_consistent
    assert not Draft("?", "2 * 3 = 6", "7", is_correct=False).is_consistent


def test_a_plan_never_states_the_result():
    workings = {plans.remove_result(EXAMPLE, Random(seed)).working for seed in range(60)}
    assert len(workings) > 10
    assert not any("17" in find_numbers(working) for working in workings)


@pytest.mark.parametrize("kind", restated.PAIR_BUILDERS)
def test_a_restated_answer_is_kept_and_a_fault_is_repaired_to_what_the_working_says(kind):
    for group in (restated.PAIR_BUILDERS[kind](Random(seed)) for seed in range(300)):
        assert group[0].faulty is None
        for pair in filter(lambda pair: pair.faulty, group):
            number_pairs = zip(NUMBER.findall(pair.clean), NUMBER.findall(pair.faulty), strict=True)
            repaired = {normalize_number(right) for right, wrong in number_pairs if right != wrong}
            assert pair.clean != pair.faulty
            assert repaired <= set(find_numbers(pair.clean.partition("\n")[0]))


def test_a_recast_problem_is_kept_where_it_rounds_or_converts_and_repaired_where_it_has_a_fault():
    for seed in range(100):
        unrounded, fault_pair, converted, other = recast.build_recast_pairs(EXAMPLE, Random(seed))
        results = [
            float(normalize_number(re.search(r"5 = ([\d,.]+)", pair.clean)[1]))
            for pair in (unrounded, fault_pair)
        ]
        assert 0 < abs(results[0] - 17) < 1
        assert results[1] == 17
        assert (unrounded.faulty, converted.faulty) == (None, None)
        assert fault_pair.faulty.startswith(EXAMPLE.working)
        assert "17" in find_numbers(converted.clean)
        assert converted.clean != other.clean != other.faulty


def test_a_letter_is_kept_unless_the_working_arrives_at_another_option():
    checked = Counter()
    for seed in range(200):
        for pair in multiple_choice._build_unlisted_result_pairs(EXAMPLE, Random(seed)):
            result = re.findall(r"= (\d+)", pair.clean)[-1]
            assert (result in find_numbers(pair.source)) == bool(pair.faulty)
            checked[pair.family] += 1
    assert min(checked["choice"], checked["harmless"]) > 100


def test_every_exam_has_a_fault_that_leaves_its_working_alone():
    for seed in range(300):
        pairs = [
            pair
            for pair in multiple_choice.build_multiple_choice_pairs(EXAMPLE, Random(seed))
            if pair.faulty
        ]
        assert pairs
        for pair in pairs:
            changed = list(map(str.__ne__, pair.clean, pair.faulty)).index(True)
            assert re.fullmatch(r"[A-F][^\n]*\n?", pair.clean[changed:])


def test_a_problem_whose_last_equation_disagrees_with_its_answer_is_excluded():
    typo = WorkedExample("What is spent?", "He spends $5 because 10 x 0.5 = 10", "5")
    groups = sample_mix([[EXAMPLE], [typo]], 300, Random(0))
    assert not any("He spends" in pair.clean for group in groups for pair in group)


def make_problem(number):
    return WorkedExample(f"Problem {number}?", f"1 + {number} = {number + 1}", str(number + 1))


def test_problems_that_are_not_trained_on_are_counted():
    valid_problems = list(map(make_problem, range(30)))
    invalid_problems = [
        WorkedExample(f"Typo {i}?", "He has 7, so 7 + 1 = 8.", "7") for i in range(30)
    ]
    data = splits.split_sources(
        valid_problems + invalid_problems,
        EditorRecipe(held_out=5, editor_updates=1, gate_sources=1),
    )
    held_out_count = sum("Typo" in pair.source for (pair,) in data.development + data.holdout)
    assert data.excluded_counts == {
        "training problems with an equation after their answer": 30 - held_out_count
    }


def test_the_mix_has_the_same_shares_from_start_to_end():
    groups = sample_mix([[EXAMPLE], [DRAFT_WITH_RESULT], [DRAFT_WITHOUT_RESULT]], 3000, Random(0))
    for half in (groups[:1500], groups[1500:]):
        families = Counter(group[0].family for group in half)
        assert families["remark"] / 1500 == pytest.approx(0.11, abs=0.03)
        assert families["real"] / 1500 == pytest.approx(0.10, abs=0.03)


def test_a_seed_generates_the_same_mix_as_in_the_first_release():
    """A run's splits are rebuilt from its seed, so the templates and draw order must not change."""
    groups = sample_mix([[EXAMPLE], [DRAFT_WITH_RESULT], [DRAFT_WITHOUT_RESULT]], 3000, Random(0))
    expected = "b54d0cbc7385fe849c12dc3ac25e4e605bd2593ba34b889bcba560a59cc501f5"
    assert hash_json([astuple(pair) for group in groups for pair in group]) == expected


def make_draft(number):
    return Draft(f"Draft {number}?", f"It is 1 + {number} = {number + 1}.", str(number + 1), True)


def make_pair(number):
    return DraftPair("custom", f"Pair {number}?", "yes", "no")


@pytest.mark.parametrize(
    ("old", "added"),
    [
        (make_problem, None),
        (make_problem, make_problem),
        (make_pair, make_pair),
        (make_draft, make_draft),
        (make_pair, make_problem),
    ],
)
def test_what_a_starting_editor_has_seen_is_not_held_out_again(old, added):
    data = {
        "old": list(map(old, range(200))),
        "new": list(map(added, range(200, 999))) if added else [],
    }
    earlier = EditorRecipe(held_out=10, editor_updates=30, editor_sources=2, gate_sources=1)
    before = splits.split_sources(data["old"], earlier)
    seen_questions = splits.find_seen_questions([vars(earlier) | {"data": ["old"]}], data)
    later = EditorRecipe(seed=1, held_out=30, editor_updates=1, gate_sources=1)
    after = splits.split_sources(data["old"] + data["new"], later, seen_questions)
    seen, held_out = (
        {sources.get_question_key(pair) for group in groups for pair in group}
        for groups in (
            before.train[:60] + before.development + before.holdout,
            after.development + after.holdout,
        )
    )
    assert (len(held_out), seen & held_out) == (60, set())


def test_the_threshold_holds_the_stated_rate_on_sources_that_its_gate_has_not_seen():
    torch.manual_seed(0)

    def make_shard():
        clean, fault, unpaired = torch.randn(3, 100, 2, 8)
        fault[:, 0, 0] += 2
        return {"clean": clean, "fault": fault, "unpaired": unpaired}

    shards = [make_shard() for _ in range(5)]
    options = {"gate_updates": 60, "gate_pairs": 64, "gate_rate": 3e-3}
    strict, lenient = (
        calibrate_threshold(shards, EditorRecipe(false_edit_rate=rate, **options))
        for rate in (0.01, 0.05)
    )
    assert (strict["right_drafts_flagged"], lenient["right_drafts_flagged"]) == (10, 50)
    assert strict["threshold"] > lenient["threshold"] > 0


def test_training_can_start_from_an_editor(editor_trainer, dense, dense_run, tmp_path):
    start = shutil.copytree(dense_run / "editor", tmp_path / "start")
    options = ["--editor-updates=1", "--editor-rate=1e-9", "--until=editor", "--start-from", start]
    editor = Editor.open(
        TrainingRun.open(editor_trainer(dense, tmp_path / "run", *options)).editor_directory
    )
    torch.testing.assert_close(editor.adapter, Editor.open(start).adapter)
    assert editor.manifest["training"]["start"]["editor_sha256"] == Editor.open(start).sha256
    with pytest.raises(DataError, match="has rank 16"):
        editor_trainer(dense, tmp_path / "other", *options, "--rank=4")


def test_a_run_keeps_the_splits_of_its_start_only_while_that_holdout_is_sealed(
    editor_trainer, dense, dense_run, tmp_path
):
    start = TrainingRun.open(shutil.copytree(dense_run, tmp_path / "start"))
    (start.directory / "ledger.json").unlink(missing_ok=True)

    def get_holdout_keys(run):
        return {sources.get_question_key(pair) for (pair,) in run.read_split("holdout")}

    def start_child_run(name, *options):
        return TrainingRun.open(
            editor_trainer(
                dense,
                tmp_path / name,
                "--until=pairs",
                "--start-from",
                start.editor_directory,
                *options,
            )
        )

    assert get_holdout_keys(start_child_run("sealed")) == get_holdout_keys(start)
    assert get_holdout_keys(start_child_run("other limit", "--max-draft-chars=900")).isdisjoint(
        get_holdout_keys(start)
    )
    start.record_event("holdout opened", "gate")
    assert get_holdout_keys(start_child_run("opened")).isdisjoint(get_holdout_keys(start))


def test_pairs_whose_edit_is_over_budget_are_counted_and_left_out(dense, tmp_path):
    rows = [
        {"source": f"Q{i}", "clean": "1", "faulty": "9" * (99 if i % 2 else 1)} for i in range(20)
    ]
    file = tmp_path / "pairs.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    options = ["--editor-updates=2", "--gate-sources=2", "--until=editor"]
    result = run_cli("train", "revise", file, "--model", dense, "--out", tmp_path / "run", *options)
    long = sum(
        len(group[0].faulty) > 1 for group in TrainingRun.open(tmp_path / "run").read_split("train")
    )
    assert f"Left out: {long} pairs whose edit does not fit" in result.stdout, result.stderr
