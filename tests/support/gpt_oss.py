"""A tiny random gpt-oss, with the first tokens and all the markers of Harmony's vocabulary."""

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

from logitgate.gate.checkpoint import Checkpoint
from logitgate.server.engine.tokenizer_modes import HarmonyTokenizer
from tests.support.screens import build_passage_screen

ORDINARY_TOKEN_COUNT, FIRST_MARKER_ID, VOCABULARY_SIZE = 2048, 199998, 200019
RETURN_ID, CALL_ID = 200002, 200012


def build_harmony_tokenizer():
    encoding, characters = get_encoding(), bytes_to_unicode()
    vocabulary = {}
    for token_id in range(ORDINARY_TOKEN_COUNT):
        token_bytes = encoding._inner.decode_bytes([token_id])
        vocabulary["".join(characters[byte] for byte in token_bytes)] = token_id
    splits = ((token[:index], token[index:]) for token in vocabulary for index in range(len(token)))
    merges = [pair for pair in splits if pair[0] in vocabulary and pair[1] in vocabulary]
    vocabulary |= {f"~{id_}": id_ for id_ in range(ORDINARY_TOKEN_COUNT, FIRST_MARKER_ID)}
    bpe = Tokenizer(models.BPE(vocabulary, merges))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    markers = [encoding.decode([id_]) for id_ in range(FIRST_MARKER_ID, VOCABULARY_SIZE)]
    bpe.add_special_tokens([AddedToken(marker, special=True) for marker in markers])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|return|>")


def build_gpt_oss(directory):
    torch.manual_seed(0)
    config = transformers.GptOssConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=64,
        intermediate_size=64,
        head_dim=64,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_hidden_layers=2,
        num_local_experts=4,
        num_experts_per_tok=2,
        eos_token_id=RETURN_ID,
        initializer_range=0.15,
    )
    model = transformers.GptOssForCausalLM(config)
    model.generation_config.eos_token_id = [RETURN_ID, CALL_ID]
    model.bfloat16().save_pretrained(directory)
    build_harmony_tokenizer().save_pretrained(directory)
    return directory


def build_harmony_screen(model, directory):
    chat = HarmonyTokenizer(Checkpoint.fetch(str(model)), "harmony")
    return build_passage_screen(model, directory, chat=chat)
