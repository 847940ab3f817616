import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitgate.gate import artifact
from logitgate.gate.answer import equality
from logitgate.gate.answer.condition import format_condition, parse_condition
from logitgate.gate.answer.equality import SHIPPED_GATE, ConditionCertificate, ConditionGate
from logitgate.gate.errors import ArtifactError, ConditionError
from logitgate.gate.training.condition import train_condition_gate

OPERANDS = st.integers(100_000, 999_999)
GATE = ConditionGate.load()


@given(OPERANDS, OPERANDS, st.booleans())
def test_the_shipped_gate_decides_within_its_certificate(a, b, same):
    b = a if same else b
    score = GATE.compute_score(parse_condition(f"EQ( {a}, {b} )"))
    certificate = GATE.certificate
    assert (
        score >= certificate.lowest_equal - 1e-9
        if a == b
        else score <= certificate.highest_unequal + 1e-9
    )


@given(
    st.text(" \tEQ(),019٤\n", max_size=20) | st.from_regex(r"EQ\(\d{5,7},\d{6}\)", fullmatch=True)
)
def test_the_parser_returns_twelve_digits_or_names_the_cause(text):
    try:
        digits = parse_condition(text)
    except ConditionError:
        return
    assert format_condition(digits) == "".join(text.split())
    assert (len(digits), 0 in (digits[0], digits[6])) == (12, False)


@pytest.mark.parametrize("seed", range(5))
def test_the_certificate_equals_a_search_of_every_pair(seed, monkeypatch):
    monkeypatch.setattr(equality, "DIGITS", 2)
    table = np.random.default_rng(seed).normal(size=(10, 10)) + 2 * seed * np.eye(10)
    pairs = np.array(list(itertools.product(range(10, 100), repeat=2)))
    digits = np.stack([pairs // 10, pairs % 10], axis=2).reshape(-1, 4)
    scores = equality.compute_permission(table, 0.5, digits)
    equal = pairs[:, 0] == pairs[:, 1]
    certificate = ConditionCertificate.from_table(table, 0.5)
    assert certificate.lowest_equal == pytest.approx(scores[equal].min())
    assert certificate.highest_unequal == pytest.approx(scores[~equal].max())


def test_sampled_conditions_are_valid_and_rightly_labelled():
    digits, equal = equality.sample_conditions(4096, np.random.default_rng(0))
    mismatches = (digits[:, :6] != digits[:, 6:]).sum(1)
    assert ((mismatches == 0) == equal).all()
    assert (mismatches == 1).sum() >= 1024
    assert digits[:, [0, 6]].min() == 1


def test_training_repeats_the_shipped_gate_from_its_seed(tmp_path):
    provenance = artifact.load_artifact(SHIPPED_GATE, "condition-gate").provenance
    assert train_condition_gate(tmp_path / "gate", provenance["seed"]) == provenance["updates"]
    trained = ConditionGate.load(tmp_path / "gate")
    np.testing.assert_allclose(trained.table, GATE.table, atol=1e-5)


@pytest.mark.parametrize("shapes", [{"table": (10, 11), "offset": (1,)}, {"table": (10, 10)}])
def test_a_gate_that_is_not_101_parameters_does_not_load(tmp_path, shapes):
    tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    artifact.save_artifact(tmp_path / "gate", "condition-gate", tensors, {})
    with pytest.raises(ArtifactError, match="10 x 10 table and one offset"):
        ConditionGate.load(tmp_path / "gate")


@pytest.mark.parametrize(
    ("cell", "value"), [((7, 9), GATE.table[7, 7]), ((0, 0), -9), ((0, 3), np.nan)]
)
def test_a_gate_that_is_wrong_on_one_digit_pair_does_not_load(tmp_path, cell, value):
    table = GATE.table.astype(np.float32)
    table[cell] = value
    tensors = {"table": table, "offset": np.float32([GATE.offset])}
    artifact.save_artifact(tmp_path / "gate", "condition-gate", tensors, {})
    with pytest.raises(ArtifactError, match="no certificate"):
        ConditionGate.load(tmp_path / "gate")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-8], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:-4] + bytes([data[-4] ^ 1]) + data[-3:], "altered"),
        (lambda data: data.replace(b'seed\\":0', b'seed\\":1'), "altered"),
        (lambda data: data.replace(b'version\\":1', b'version\\":2'), "version 2"),
    ],
)
def test_a_damaged_artifact_does_not_load(tmp_path, damage, cause):
    (tmp_path / "gate").write_bytes(damage(SHIPPED_GATE.read_bytes()))
    with pytest.raises(ArtifactError, match=cause):
        ConditionGate.load(tmp_path / "gate")
