"""Tokenizer files in the layout of DeepSeek's and Mistral's repositories, with no chat template."""

import json
from importlib.resources import files

from transformers import AutoTokenizer
from transformers.integrations.mistral import convert_tekken_tokenizer

BAR = "\N{FULLWIDTH VERTICAL LINE}"
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
DEEPSEEK_MARKERS = [f"begin{SPACE}of{SPACE}sentence", "User", "Assistant", "System"]
MISTRAL_VOCABULARY_SIZE = 4096


def write_deepseek_tokenizer(directory):
    """Add DeepSeek's markers to the tokenizer in `directory`."""
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens([f"<{BAR}{name}{BAR}>" for name in DEEPSEEK_MARKERS], special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": f"<{BAR}end{SPACE}of{SPACE}sentence{BAR}>"})
    _replace_tokenizer(directory, tokenizer)


def write_mistral_tokenizer(directory):
    """Write the start of mistral_common's Tekken vocabulary, in both formats."""
    tekken = json.loads((files("mistral_common") / "data/tekken_240718.json").read_text())
    size = MISTRAL_VOCABULARY_SIZE
    tekken["config"] |= {"default_vocab_size": size, "num_vocab_tokens": size}
    tekken["vocab"] = tekken["vocab"][: size - tekken["config"]["default_num_special_tokens"]]
    (directory / "tekken.json").write_text(json.dumps(tekken))
    _replace_tokenizer(directory, convert_tekken_tokenizer(str(directory / "tekken.json")))


def _replace_tokenizer(directory, tokenizer):
    for name in ("chat_template.jinja", "special_tokens_map.json", "vocab.json", "merges.txt"):
        (directory / name).unlink(missing_ok=True)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(directory)
