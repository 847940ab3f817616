"""The optimizations for long prompts must not change the prompt's tokens or the answer."""

from types import SimpleNamespace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from tokenizers.decoders import DecodeStream
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.server.api.token_cache import TokenCache
from logitgate.server.engine import outputs
from tests.support.models import TEMPLATE
from tests.support.servers import SMOL

PIECES = ["a", "b", " ", "  ", "\n", "é", "鑫", "<", "[", "<s>", "</s>", "[in]", "[out]", "<one>"]
PIECES += ["x{y}", "{y}", "<|im_start|>", "<|im_end|>", "<|im_"]
TURNS = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nHi<|im_end|>\n"


def build_edge_case_tokenizer(single_word):
    """As Llama 2's, with markers that take the spaces beside them or lie inside another token."""
    letters = ["<unk>", "▁", "a", "b", "▁a", "ab", "▁▁", *(f"<0x{n:02X}>" for n in range(256))]
    merges = [("▁", "a"), ("a", "b"), ("▁", "▁")]
    tokenizer = Tokenizer(
        models.BPE({w: n for n, w in enumerate(letters)}, merges, byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    stripping_tokens = [AddedToken("[in]", lstrip=True), AddedToken("[out]", rstrip=True)]
    tokenizer.add_special_tokens(
        ["<s>", "</s>", *stripping_tokens, AddedToken("<one>", single_word=single_word)]
    )
    tokenizer.add_special_tokens(["{y}", "x{y}"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="module", params=["awkward", "single word", "real"])
def model_directory(request, tmp_path_factory):
    if request.param == "real":
        return Checkpoint.fetch(SMOL).directory
    directory = tmp_path_factory.mktemp("tokenizer")
    build_edge_case_tokenizer(request.param == "single word").save_pretrained(directory)
    return directory


def test_cached_tokens_are_those_of_the_whole_text(model_directory, request):
    chat = ChatTokenizer(model_directory)
    cache, part_counts = TokenCache(chat), []

    @given(st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), min_size=8))
    def check_tokens(texts):
        for text in texts:
            part_counts.append(len(chat.split_at_markers(text)))
            assert cache.encode(text, "salt") == cache.encode(text, "salt") == chat.encode(text)

    check_tokens()
    assert (max(part_counts) > 3) == ("single word" not in request.node.name)


@pytest.fixture
def recording_tokenizer(dense):
    """Return a wrapper of a `ChatTokenizer`, and the list of the texts that it has encoded."""
    chat, seen = ChatTokenizer(dense), []

    def encode_batch(texts):
        seen.extend(texts)
        return chat.encode_batch(texts)

    return SimpleNamespace(split_at_markers=chat.split_at_markers, encode_batch=encode_batch), seen


def test_only_a_new_turn_is_tokenized_and_another_caller_gains_nothing(recording_tokenizer):
    chat, seen = recording_tokenizer
    cache, new_turn = TokenCache(chat), "<|im_start|>user\nBye"
    cache.encode(TURNS, "ann")
    first, seen[:] = seen[:], []
    cache.encode(TURNS + new_turn, "ann")
    cache.encode(TURNS, "bob")
    assert seen == [new_turn, *first]


def test_the_cache_forgets_the_oldest_and_never_holds_what_is_too_large(recording_tokenizer):
    chat, seen = recording_tokenizer
    cache, large = TokenCache(chat, 1000), "9" * 1000
    for text in ("a", "b", "a", "c", "a", "b", large, large):
        assert cache.encode(text, "ann")
    assert seen == ["a", "b", "c", "b", large, large]


@pytest.mark.parametrize("end", ["a b", "鑫" * 40, "{eos}" * 40])
@pytest.mark.parametrize("answer", [" a b", "鑫鑫 a"])
def test_an_answer_joins_on_to_a_long_prompt_as_in_stock_vllm(
    model_directory, end, answer, monkeypatch
):
    monkeypatch.setattr(
        IncrementalDetokenizer, "from_new_request", IncrementalDetokenizer.from_new_request
    )
    outputs.shorten_detokenizer_prompts()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    text = "a b " * 300 + end.format(eos=tokenizer.eos_token)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    answer_ids = tokenizer.encode(text + answer, add_special_tokens=False)[len(prompt) :]
    request = EngineCoreRequest("1", prompt, None, SamplingParams(), None, 0.0, None, None, None)
    detokenizer, full_stream = (
        IncrementalDetokenizer.from_new_request(tokenizer, request),
        DecodeStream(prompt, True),
    )
    detokenizer.update(answer_ids, False)
    expected = "".join(
        full_stream.step(tokenizer.backend_tokenizer, token) or "" for token in answer_ids
    )
    assert detokenizer.output_text == expected != ""
