import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from logitgate.gate.answer.boundary import shift_eos, shift_on_cpu, shift_on_device
from logitgate.gate.revise.action import choose_action
from logitgate.gate.revise.constraints import ScriptTokens, constrain_script
from logitgate.gate.revise.fault import KEEP, REPLACE, FaultGate, compute_paired_loss
from logitgate.gate.screen.passage.states import select_states

EOS = 3
SEPARATOR = 4
SCRIPT_TOKENS = ScriptTokens(end=9, separator=SEPARATOR, comma=8, digits=[0, 1])
EITHER_DEVICE = pytest.mark.parametrize("shift", [shift_on_cpu, shift_on_device])


@EITHER_DEVICE
@given(st.integers(0, 99), st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
def test_the_boundary_moves_eos_in_the_named_rows_and_nothing_else(shift, seed, dtype):
    model_logits = torch.randn(6, 50, generator=torch.Generator().manual_seed(seed)).to(dtype)
    logits = model_logits.float().clone()
    expected = model_logits.float().clone()
    expected[[4, 1], EOS] += torch.tensor([70.0, -70.0])
    untouched = model_logits.clone()
    results = shift(
        logits, model_logits, np.array([4, 1]), np.float32([70, -70]), EOS, False
    ).read()
    assert torch.equal(logits, expected)
    assert torch.equal(model_logits, untouched)
    for row, result in zip([4, 1], results, strict=True):
        assert result.eos_logit_stock == model_logits[row, EOS].item()
        assert result.eos_logit_gated == expected[row, EOS].item()
        others = torch.cat([model_logits[row, :EOS], model_logits[row, EOS + 1 :]])
        stored = others.bfloat16().view(torch.uint8).numpy().tobytes()
        assert result.non_eos_sha256 == hashlib.sha256(stored).hexdigest()
        assert [result.top_token_logit, result.runner_up_logit] == others.topk(2).values.tolist()
        assert model_logits[row, result.top_token_id] == result.top_token_logit
        assert result.non_eos_unchanged


@EITHER_DEVICE
def test_even_the_sign_of_a_zero_counts_as_a_change(shift):
    model_logits = torch.zeros(2, 8, dtype=torch.bfloat16)
    logits = model_logits.float()
    logits[0, 6] = -0.0
    results = shift(logits, model_logits, np.arange(2), np.float32([1, 1]), EOS, False).read()
    assert [result.non_eos_unchanged for result in results] == [False, True]


@EITHER_DEVICE
@pytest.mark.parametrize("steered", [False, True])
def test_a_steered_row_is_held_to_the_gates_own_write_and_reports_the_models_row(shift, steered):
    model_logits = torch.arange(8.0)[None]
    masked = model_logits.masked_fill(model_logits > 2, -torch.inf)
    (result,) = shift(masked, model_logits, np.array([0]), np.float32([-9]), EOS, steered).read()
    assert result.non_eos_unchanged == steered
    assert (result.top_token_id, result.eos_logit_stock) == (7, 3)


def test_no_write_reads_a_value_back_from_the_device():
    """A meta tensor has no values, so anything that would wait for a GPU raises here."""
    logits = torch.empty(4, 50, device="meta")
    hidden = torch.empty(4, 8, device="meta")
    rows = np.array([2])
    assert shift_eos(logits, logits, rows, np.float32([1]), EOS).summary.is_meta
    assert select_states(hidden, rows).states.is_meta
    gate = FaultGate(8).to("meta").requires_grad_(False)
    assert choose_action(logits, hidden, rows, np.zeros(1), gate, (0, 1)).actions.is_meta
    constrain_script(
        logits,
        rows,
        torch.empty(1, 9, device="meta"),
        np.array([[1, 4, 7, 9]]),
        [[1]],
        SCRIPT_TOKENS,
    )


def test_the_action_is_the_only_possible_first_token():
    torch.manual_seed(0)
    gate = FaultGate(8).requires_grad_(False)
    hidden = torch.randn(4, 8)
    logits = torch.randn(4, 20)
    untouched = logits[1].clone()
    argmax_action = gate(hidden[3]).argmax()
    choose_action(logits, hidden, np.array([0, 2, 3]), np.array([np.inf, -np.inf, 0]), gate, (7, 9))
    assert logits[[0, 2, 3]].isfinite().nonzero().tolist() == [
        [0, 7],
        [1, 9],
        [2, [7, 9][argmax_action]],
    ]
    assert torch.equal(logits[1], untouched)


def get_allowed_tokens(rows):
    """The tokens that may follow each script, given its draft and the cuts that it forbids."""
    sequences = [[6, *draft, 7, 7, *script] for draft, script, _ in rows]
    tokens = torch.tensor([s + [7] * (max(map(len, sequences)) - len(s)) for s in sequences])
    spans = np.array([[1, 1 + len(d), 3 + len(d), 3 + len(d) + len(s)] for d, s, _ in rows])
    logits = torch.zeros(len(rows) + 1, 10)
    constrain_script(
        logits,
        np.arange(len(rows)) + 1,
        tokens,
        spans,
        [interior_indices for *_, interior_indices in rows],
        SCRIPT_TOKENS,
    )
    assert logits[0].isfinite().all()
    return [set(row.isfinite().nonzero()[:, 0].tolist()) for row in logits[1:]]


TOKENS = st.integers(0, 5)


@given(
    st.lists(
        st.tuples(
            st.lists(TOKENS, min_size=1, max_size=8),
            st.lists(TOKENS, max_size=3),
            st.sets(st.integers(1, 7)),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_old_can_only_begin_and_end_between_the_drafts_values(rows):
    rows = [
        (draft, script, [i for i in interior_indices if i < len(draft)])
        for draft, script, interior_indices in rows
    ]
    for (draft, script, interior_indices), allowed_tokens in zip(
        rows, get_allowed_tokens(rows), strict=True
    ):
        n = len(script)
        start_indices = [
            i
            for i in range(len(draft) + 1)
            if draft[i : i + n] == script and i not in interior_indices
        ]
        following = {draft[i + n] for i in start_indices if i + n < len(draft)} - {SEPARATOR}
        may_end = not following or (
            script and any(i + n not in interior_indices for i in start_indices)
        )
        expected = following | ({SEPARATOR} if may_end else set())
        assert allowed_tokens == (set(range(10)) if SEPARATOR in script else expected)


def test_new_cannot_end_inside_a_group_of_thousands():
    replacements = [[1], [1, 8], [1, 8, 1], [1, 8, 1, 0], [1, 8, 1, 0, 0], [5, 8, 1]]
    allowed_tokens = get_allowed_tokens([([2], [2, SEPARATOR, *new], []) for new in replacements])
    assert [SCRIPT_TOKENS.end in tokens for tokens in allowed_tokens] == [
        True,
        True,
        False,
        False,
        True,
        True,
    ]


def test_the_gate_and_its_loss_are_the_papers():
    assert sum(parameter.numel() for parameter in FaultGate(2048).parameters()) == 529_154
    clean = torch.tensor([[1.0, 0.5]])
    fault = torch.tensor([[0.0, 0.25]])
    entropy = torch.nn.functional.cross_entropy(
        torch.cat([clean, fault]), torch.tensor([KEEP, REPLACE])
    )
    contrast = torch.nn.functional.softplus(torch.tensor(2 - (0.25 - -0.5)))
    assert compute_paired_loss(clean, fault, torch.empty(0, 2)) == pytest.approx(
        (entropy + contrast) / 2
    )
