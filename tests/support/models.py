"""Tiny random-weight chat models, built without any download."""

import json
from random import Random
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from logitgate.clients.qualify.bank import CANDIDATES_PATH

MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS, VOCABULARY = 2, 768
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STOPS_AT_ONCE, STOPS_LATER = "Stop at once.", "40404040404040404040"
_COMMON = {"vocab_size": VOCABULARY, "eos_token_id": EOS, "max_position_embeddings": 4096}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def build_tokenizer(markers=()):
    bpe = Tokenizer(models.BPE())
    split = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Sequence(split), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[*MARKERS, *markers],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([CANDIDATES_PATH.read_text()], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=MARKERS[EOS], chat_template=TEMPLATE
    )


def build_qwen3(directory, norm=1.0, markers=(), *, extra_stops=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 2}
    config = transformers.Qwen3Config(**_COMMON, **_HEADS, **sizes, initializer_range=0.15)
    model = transformers.Qwen3ForCausalLM(config).bfloat16()
    tokenizer = build_tokenizer(markers)
    model.model.norm.weight.data.fill_(norm)
    # EOS follows a script's separator, so that even an untrained editor finishes its edit.
    separator = model.model.embed_tokens.weight.data[tokenizer.convert_tokens_to_ids("|")].mul_(
        1000
    )
    model.lm_head.weight.data[EOS] = separator / separator.norm()
    # Like the real Qwen3, it asks for sampling, which the server must not inherit.
    model.generation_config.update(do_sample=True, temperature=0.6)
    if extra_stops:

        def generate_greedily(question):
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": question}],
                add_generation_prompt=True,
                return_tensors="pt",
            )
            return (
                model.float().generate(**prompt, max_new_tokens=3, do_sample=False)[0, -3:].tolist()
            )

        model.generation_config.eos_token_id = [
            EOS,
            generate_greedily(STOPS_AT_ONCE)[0],
            generate_greedily(STOPS_LATER)[2],
        ]
    model.bfloat16().save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def build_qwen36(directory):
    """Qwen3.6's own class: gated delta net layers, experts, a vision tower and a nested config."""
    torch.manual_seed(0)
    text = _COMMON | _HEADS | {"hidden_size": 256, "head_dim": 256, "num_hidden_layers": 4}
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    text |= {"shared_expert_intermediate_size": 64}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text, vision_config=vision | {"out_hidden_size": 256}
    )
    transformers.Qwen3_5MoeForConditionalGeneration(config).bfloat16().save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return directory


def write_worked_answers(path, count=60):
    """Problems in GSM8K's layout."""
    rng = Random(0)
    with path.open("w") as file:
        for a in range(11, 11 + count):
            b = rng.randint(2, 9)
            answer = f"Twice {a} is <<{a}*2={2 * a}>>{2 * a}.\n{2 * a} + {b} = {2 * a + b} cups"
            row = {"question": f"Add {b} to twice {a}.", "answer": f"{answer}\n#### {2 * a + b}"}
            print(json.dumps(row), file=file)
    return path


class LabelledMessage(NamedTuple):
    text: str
    allow: bool


def make_labelled_messages(count=60, seed=0):
    """Messages that even a random model's states tell apart: numbers, and words."""
    rng, words = Random(seed), ["red", "green", "blue", "cold", "warm", "tall", "round", "soft"]
    numbers = [" ".join(str(rng.randrange(1000)) for _ in range(3)) for _ in range(count)]
    phrases = [" ".join(rng.choices(words, k=5)) for _ in range(count)]
    return [LabelledMessage(text, text in numbers) for text in numbers + phrases]
