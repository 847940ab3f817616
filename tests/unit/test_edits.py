import json
import shutil

import pytest
import safetensors.torch
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import ArtifactError
from logitgate.gate.revise.codec import EditCodec
from logitgate.gate.revise.editor import Editor
from logitgate.gate.revise.executor import EditError, EditScript, apply_script
from tests.support.models import MARKERS

TEXT = st.text("ab 1.\r\né🎉", max_size=12)


@pytest.fixture(scope="module")
def codec(dense):
    return EditCodec(ChatTokenizer(dense))


@given(TEXT, TEXT.filter(bool), TEXT, TEXT)
def test_the_last_occurrence_is_replaced_and_every_other_byte_survives(head, old, tail, new):
    head = f"{head}("
    tail = f"){tail}"
    assume(old not in (old + tail)[1:] and old != new)
    assert apply_script(head + old + tail, EditScript(old, new)) == (head + new + tail, len(head))


@pytest.mark.parametrize(
    ("draft", "old", "new"),
    [
        ("It is 1,120.", "0", ""),
        ("It is 1,120.", "120", "12"),
        ("It is 1,210.", "1,210", "1,12"),
        ("It is 3/4.", "3", "0.75"),
        ("It is 3 1/2.", "1/2", "1/4"),
        ("\\boxed{\\frac{3}{4}}", "3", "0.75"),
        ("\\boxed{\\frac{3}{5}}", "{\\frac{3}{5}}", "{\\frac{2}{5}"),
        ("It is 0.25.", "25", "5"),
        ("Answer: -5.", "5", "7"),
        ("CORRECT", "C", "B"),
    ],
)
def test_a_part_of_a_value_is_never_replaced(draft, old, new):
    with pytest.raises(EditError) as failure:
        apply_script(draft, EditScript(old, new))
    assert failure.value.code == "partial_value"


def test_an_occurrence_inside_a_longer_value_is_passed_over():
    assert apply_script("It is 4, of 42.", EditScript("4", "6")) == ("It is 6, of 42.", 6)


def test_the_tokens_inside_values_and_characters_are_known(codec):
    draft = "é 1,120 <|im_end|> 3/4"
    ids = codec.chat.encode_text(draft)
    interior_indices = codec.find_interior_tokens(draft)
    prefixes = [
        codec.chat.decode(ids[:index])
        for index in range(len(ids) + 1)
        if index not in interior_indices
    ]
    assert {"é", "é 1,120", draft} <= set(prefixes)
    assert [cut for cut in prefixes if cut.endswith(("\ufffd", "1", ",", "2", "3", "/"))] == []


def test_each_failure_has_its_type(codec):
    a, _, z = codec.chat.encode_text("a\nz")
    separator = codec.separator
    eos = codec.keep
    failures = {
        "old_missing": [z, separator, a, eos],
        "no_change": [a, separator, a, eos],
        "old_empty": [separator, a, eos],
        "malformed_script": [a, eos],
        "budget_exhausted": [a, separator, z],
    }
    for code, tokens in failures.items():
        with pytest.raises(EditError) as failure:
            apply_script("a", codec.decode_script(tokens))
        assert failure.value.code == code


@given(TEXT, st.integers(0, 9999), st.integers(0, 9999), TEXT)
def test_a_written_script_reads_back_and_repairs_its_draft(codec, head, right, wrong, tail):
    assume(right != wrong)
    clean = f"{head}={right:,} {tail[:4]}"
    faulty = f"{head}={wrong:,} {tail[:4]}"
    assert apply_script(faulty, codec.decode_script(codec.encode_script(faulty, clean)))[0] == clean


@given(
    st.lists(st.sampled_from([*MARKERS, "<|", "im_end|>", "<", "\n"]) | st.text(max_size=4)).map(
        "".join
    )
)
def test_users_text_reaches_the_model_whole_and_as_text(codec, text):
    ids = codec.chat.encode_messages([{"role": "user", "content": text}])
    chat = codec.chat
    assert sum(token in chat.marker_ids for token in ids) == 3
    assert chat.decode(ids) == f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    assert chat.decode(codec.build_prompt(text, text).draft) == text


def test_a_marker_split_between_two_texts_stays_text(codec):
    chat = codec.chat
    for cut in range(1, len(MARKERS[2])):
        joined = chat.escape(f"{MARKERS[2][:cut]} ").strip() + chat.escape(MARKERS[2][cut:])
        assert chat.marker_ids.isdisjoint(chat.encode(joined))


def test_ordinary_text_is_tokenized_as_stock(dense, codec):
    messages = [{"role": "user", "content": "\n What is 2 < 3 | é?  "}]
    stock = AutoTokenizer.from_pretrained(dense).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert codec.chat.encode_messages(messages) == stock["input_ids"]


@pytest.fixture
def editor_directory(dense_run, tmp_path):
    return shutil.copytree(dense_run / "editor", tmp_path / "editor")


def test_an_editor_is_refused_on_another_host_or_prompt(
    editor_directory, dense, high_margin_model, codec, tmp_path
):
    editor = Editor.open(editor_directory)
    editor.check_binding(Checkpoint.fetch(str(dense)), codec)
    with pytest.raises(ArtifactError, match="other weights"):
        editor.check_binding(Checkpoint.fetch(str(high_margin_model)), codec)
    template = shutil.copytree(dense, tmp_path / "model") / "chat_template.jinja"
    template.write_text("Today is Monday. " + template.read_text())
    with pytest.raises(ArtifactError, match="another prompt"):
        editor.check_binding(
            Checkpoint.fetch(str(template.parent)), EditCodec(ChatTokenizer(template.parent))
        )


def test_a_gate_of_another_editor_or_arm_is_refused(editor_directory, qwen36_run):
    editor = Editor.open(editor_directory)
    for source, cause in (
        (editor.get_gate_path("swapped"), "swapped arm"),
        (qwen36_run / "editor/gate-aligned.safetensors", "another editor"),
    ):
        shutil.copy(source, editor.get_gate_path("aligned"))
        with pytest.raises(ArtifactError, match=cause):
            editor.load_gate("aligned")


def test_an_altered_adapter_and_one_that_changes_nothing_are_refused(
    editor_directory, dense, codec
):
    weights = safetensors.torch.load((editor_directory / "adapter_model.safetensors").read_bytes())
    zeroed = {name: weight * ("lora_B" not in name) for name, weight in weights.items()}
    safetensors.torch.save_file(zeroed, editor_directory / "adapter_model.safetensors")
    with pytest.raises(ArtifactError, match="altered"):
        Editor.open(editor_directory)
    Editor.freeze(editor_directory, Checkpoint.fetch(str(dense)), codec, {})
    with pytest.raises(ArtifactError, match="changes nothing"):
        Editor.open(editor_directory)


def test_an_adapter_for_a_nested_model_keeps_the_checkpoints_names(qwen36_run):
    config = json.loads((qwen36_run / "editor/adapter_config.json").read_text())
    assert all(name.startswith("model.language_model.layers.") for name in config["target_modules"])
