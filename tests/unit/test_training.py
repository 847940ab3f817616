import shutil
from collections import Counter
from decimal import Decimal
from random import Random

import pytest
import torch

from logitgate.gate import attention, experts
from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import ArtifactError, DataError
from logitgate.gate.reference import ReferenceModel, TokenSequence
from logitgate.gate.revise.codec import EditCodec
from logitgate.gate.revise.fault import FaultGate
from logitgate.gate.training.revise import editor, faults, sources, splits
from logitgate.gate.training.revise.arms import train_arm
from logitgate.gate.training.revise.hidden import mask_draft, run_hidden_arm
from logitgate.gate.training.revise.pairs import (
    DraftPair,
    build_numeric_pairs,
    build_unambiguous_pair,
)
from logitgate.gate.training.revise.recipe import EditorRecipe
from logitgate.gate.training.revise.run import TrainingRun
from logitgate.gate.training.revise.synthetic_math import generate_problem
from logitgate.gate.training.revise.worked_example import NUMBER, WorkedExample, find_numbers

EXAMPLE = WorkedExample(
    "How many eggs?", "40 * 30 = 1200 in crates.\n1200 + 350 = 1550 eggs", "1550"
)


def test_gsm8k_and_aqua_rows_are_read_as_they_are():
    example = sources.parse_source(
        {"question": "Q", "answer": "2*600 = <<2*600=1200>>1,200\n#### 1,200"}
    )
    assert example == WorkedExample("Q", "2*600 = 1,200", "1200")
    row = {
        "question": "Q",
        "options": ["A)1", "B)2"],
        "rationale": "Both make 2. Answer B.",
        "correct": "B",
    }
    assert sources.parse_source(row) == DraftPair(
        "choice", "Q\nA)1\nB)2", row["rationale"], "Both make 2. Answer A."
    )
    assert sources.parse_source(row | {"rationale": "It is 2."}).clean == "It is 2.\nAnswer: B"
    with pytest.raises(DataError, match="#### N"):
        sources.parse_source({"question": "Q", "answer": "No working"})


def test_endings_vary_and_wrong_answers_often_come_from_the_working():
    pairs = [build_unambiguous_pair(EXAMPLE, "numeric", Random(seed)) for seed in range(400)]
    assert all(
        pair.clean != pair.faulty and pair.faulty.startswith(EXAMPLE.working) for pair in pairs
    )
    for form in ("#### 1550", "\\boxed{1550}", "**1550**", "1,550", "is 1550 eggs"):
        assert any(form in pair.clean for pair in pairs)
    assert (
        sum(
            find_numbers(pair.faulty.removeprefix(EXAMPLE.working))[0]
            in find_numbers(EXAMPLE.working)
            for pair in pairs
        )
        > 120
    )


@pytest.mark.parametrize("written", ["1550", "1,550"])
def test_a_wrong_answer_too_short_for_separators_is_repaired_as_the_working_writes_it(written):
    example = WorkedExample("How many?", f"31 * 50 = {written}", "1550")
    after_short = set()
    after_long = set()
    for seed in range(300):
        pair = build_unambiguous_pair(example, "numeric", Random(seed))
        right, wrong = (NUMBER.findall(draft)[-1] for draft in (pair.clean, pair.faulty))
        (after_short if len(wrong) < 4 else after_long).add(right)
    assert (after_short, after_long) == ({written}, {"1550", "1,550"})


def test_distractors_do_not_give_the_answer_away():
    rng = Random(0)
    ranks = Counter()
    positions = Counter()
    alone_in_working = 0
    for _ in range(1000):
        options = faults.sample_options(EXAMPLE, 5, rng)
        assert len(set(options)) == 5
        ranks[sorted(options, key=Decimal).index("1550")] += 1
        positions[options.index("1550")] += 1
        alone_in_working += len(set(options) & set(find_numbers(EXAMPLE.working))) == 1
    assert all(150 < counts[i] < 250 for counts in (ranks, positions) for i in range(5))
    assert alone_in_working < 500


def test_every_synthetic_problem_states_its_answer_and_makes_both_families():
    rng = Random(0)
    for example in (generate_problem(rng) for _ in range(500)):
        assert example.answer in example.working or example.answer_match
        pairs = [build_unambiguous_pair(example, family, rng) for family in ("numeric", "choice")]
        assert all(pair.clean != pair.faulty for pair in pairs + build_numeric_pairs(example, rng))


def test_no_source_is_in_two_splits_whatever_its_case_and_spacing():
    items = [
        DraftPair("x", text, "a", "b")
        for i in range(50)
        for text in (f"Question {i}", f"QUESTION  {i}\nA) 1")
    ]
    data = splits.split_sources(
        items, EditorRecipe(held_out=10, editor_updates=10, gate_sources=10)
    )
    parts = [
        {sources.get_question_key(pair) for group in part for pair in group}
        for part in (data.train, data.development, data.holdout)
    ]
    assert [len(part) for part in parts] == [30, 10, 10]
    assert len(set.union(*parts)) == 50


@pytest.mark.parametrize("name", ["dense", "qwen36"])
def test_packed_sequences_give_the_states_that_each_gives_alone(request, name):
    model = ReferenceModel(Checkpoint.fetch(str(request.getfixturevalue(name))))
    sequences = [[5, 6, 7, 8], [5, 6, 9], [5, 6, 7, 8, 10], [11]]
    alone = [model.decoder(input_ids=torch.tensor([s])).last_hidden_state[0, -1] for s in sequences]
    torch.testing.assert_close(
        model.compute_final_states(list(map(TokenSequence.from_ids, sequences))),
        torch.stack(alone),
        atol=1e-4,
        rtol=1e-4,
    )


def test_our_experts_give_the_states_and_gradients_of_transformers_own(qwen36):
    model = ReferenceModel(Checkpoint.fetch(str(qwen36)))
    results = []
    embedding = model.decoder.embed_tokens.weight.requires_grad_()
    for implementation in (experts.IMPLEMENTATION_NAME, "eager"):
        model.model.set_experts_implementation(implementation)
        (states,) = model.compute_states([TokenSequence.from_ids(range(5, 45))])
        results.append((states, *torch.autograd.grad(states[:, 0].sum(), embedding)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_attention_in_blocks_gives_the_states_and_gradients_of_the_whole_mask(dense, monkeypatch):
    model = ReferenceModel(Checkpoint.fetch(str(dense)))
    results = []
    assert model.decoder.config._attn_implementation == attention.IMPLEMENTATION_NAME
    embedding = model.decoder.embed_tokens.weight.requires_grad_()
    tree = [
        TokenSequence.from_ids([5, 6, *range(start, start + 9), end])
        for start in (9, 30)
        for end in (7, 8)
    ]
    for rows in (5, 99):
        monkeypatch.setattr(attention, "QUERY_BLOCK_SIZE", rows)
        states = torch.cat(model.compute_states(tree))
        results.append((states, *torch.autograd.grad(states[:, 0].sum(), embedding)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_hidden_arm_equals_masking_the_drafts_keys_in_states_and_generation(dense):
    model = ReferenceModel(Checkpoint.fetch(str(dense)))
    codec = EditCodec(ChatTokenizer(dense))
    prompt = codec.build_prompt("What is 1 + 1?", "It is 2, or so it seems.")

    def compute_masked_state(ids):
        mask = torch.ones(1, len(ids), dtype=torch.long)
        mask[0, prompt.start : prompt.stop] = 0
        positions = torch.arange(len(ids))[None]
        return model.decoder(
            input_ids=torch.tensor([ids]), attention_mask=mask, position_ids=positions
        ).last_hidden_state[0, -1]

    torch.testing.assert_close(
        model.compute_final_states([mask_draft(prompt)])[0],
        compute_masked_state(prompt.ids),
        atol=1e-4,
        rtol=1e-4,
    )
    always_replace = FaultGate(64).requires_grad_(False)
    always_replace[3].bias[1] = 99
    longer = mask_draft(
        codec.build_prompt("A much longer source, so that the first is padded.", "x")
    )
    script = run_hidden_arm(model, codec, always_replace, [mask_draft(prompt), longer])[0]
    for step in range(3):
        assert (
            script[step]
            == model.compute_logits(
                compute_masked_state([*prompt.ids, codec.replace, *script[:step]])
            ).argmax()
        )


def test_the_arms_differ_only_in_labels_and_in_what_was_visible():
    torch.manual_seed(1)
    clean = torch.randn(200, 2, 16)
    fault = clean.clone()
    fault[:, 0, 0] += 8
    states = {"clean": clean, "fault": fault, "unpaired": torch.empty(0, 2, 16)}

    def compute_accuracy(arm, view):
        gate = train_arm(arm, states, EditorRecipe(gate_updates=150, gate_pairs=64, gate_rate=3e-3))
        return (
            (gate(clean[:, view]).argmax(1) == 0).sum() + gate(fault[:, view]).argmax(1).sum()
        ) / 400

    assert (
        compute_accuracy("aligned", 0) > 0.95,
        compute_accuracy("swapped", 0) < 0.05,
        compute_accuracy("hidden", 1),
    ) == (True, True, 0.5)


def test_an_interrupted_run_resumes_to_the_same_editor_and_gate(
    editor_trainer, dense, tmp_path, monkeypatch
):
    uninterrupted = editor_trainer(dense, tmp_path / "whole")
    broken = tmp_path / "broken"
    select_batch = editor._select_batch
    updates = []

    def select_or_interrupt(units, update, recipe):
        updates.append(update)
        if updates == list(range(12)):
            raise InterruptedError
        return select_batch(units, update, recipe)

    monkeypatch.setattr(editor, "_select_batch", select_or_interrupt)
    with pytest.raises(InterruptedError):
        editor_trainer(dense, broken)
    editor_trainer(dense, broken)
    assert updates[12:] == [10, 11]
    for name in ("editor/adapter_model.safetensors", "editor/gate-aligned.safetensors"):
        assert (broken / name).read_bytes() == (uninterrupted / name).read_bytes()
    with pytest.raises(DataError, match="another editor_rate"):
        editor_trainer(dense, broken, "--editor-rate=1e-3")


def test_a_resumed_run_keeps_the_settings_that_its_command_leaves_out(
    editor_trainer, dense, tmp_path
):
    for options in (["--rank=4"], []):
        editor_trainer(dense, tmp_path, "--until=pairs", *options)
    assert TrainingRun.open(tmp_path).manifest["settings"]["rank"] == 4


def test_states_cached_for_another_editor_are_refused(editor_trainer, dense, dense_run, tmp_path):
    shutil.copytree(
        dense_run / "states", editor_trainer(dense, tmp_path, "--until=editor") / "states"
    )
    with pytest.raises(ArtifactError, match="another host or editor"):
        editor_trainer(dense, tmp_path)


def test_the_holdout_opens_once_and_only_after_a_pass(dense_run, tmp_path):
    run = TrainingRun.open(shutil.copytree(dense_run, tmp_path / "run"))
    run.record_event("development", "poor", passed=False)
    for gate in ("good", "other"):
        run.record_event("development", gate, passed=True)
    with pytest.raises(DataError, match="sealed"):
        run.open_holdout("poor")
    assert run.open_holdout("good") == run.open_holdout("good")
    with pytest.raises(DataError, match="opens once"):
        run.open_holdout("other")
    run.record_event("holdout", "good", passed=True)
    with pytest.raises(DataError, match="opens once"):
        run.open_holdout("good")
    assert [entry["event"] for entry in run.ledger].count("holdout opened") == 1


@pytest.mark.parametrize("name", ["dense", "qwen36"])
def test_neither_padding_nor_rows_that_leave_change_the_hidden_arm(request, name):
    directory = request.getfixturevalue(name)
    model = ReferenceModel(Checkpoint.fetch(str(directory)))
    codec = EditCodec(ChatTokenizer(directory))
    prompts = [mask_draft(codec.build_prompt(s, "x")) for s in ("Kept.", "Long. " * 9, "Short.")]

    def generate_scripts(batch, actions):
        return run_hidden_arm(model, codec, lambda _: torch.eye(2)[actions], batch)

    (long,), (short,) = (generate_scripts([prompt], [1]) for prompt in prompts[1:])
    # A random model never ends its script, so one of its tokens is made the stop token.
    codec.keep = next(token for token in long if token not in short[:6])
    kept, ended, longest = generate_scripts(prompts, [0, 1, 1])
    assert (kept, ended, longest[:6]) == (None, long[: long.index(codec.keep) + 1], short[:6])
