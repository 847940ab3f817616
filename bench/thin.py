"""The thin model, whose steps are so cheap that the HTTP process limits the rate, as on a GPU."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from bench import load
from bench.chats import ChatLoad, start_servers_with_rule
from bench.results import Ratio
from logitgate.gate.checkpoint import Checkpoint
from logitgate.server.config import AnswerConfig

QWEN3_VOCABULARY_SIZE = 151_936
LOAD = ChatLoad(4, 32, 320, 4, "Go on to 999")


def run_benchmark(model: str, rounds: int, ledger: str | None) -> Iterator[Ratio]:
    with (
        build_thin_model(model) as host,
        start_servers_with_rule(host, Path(host.model), ledger) as (ours, stock),
    ):
        sides = load.alternate_rounds(
            rounds * LOAD.turns, LOAD.build_runner(ours), LOAD.build_runner(stock)
        )
    yield load.compare_throughput(f"Thin model, {LOAD}", *sides, 0.95)


@contextmanager
def build_thin_model(tokenizer_model: str) -> Iterator[AnswerConfig]:
    """Yield a host with random weights and the tokenizer of `tokenizer_model`."""
    tokenizer = load_tokenizer(tokenizer_model)
    model = create_random_model(tokenizer, QWEN3_VOCABULARY_SIZE)
    # Scaled down, the ids that the tokenizer lacks are never the top token.
    model.lm_head.weight.data[len(tokenizer) :] /= 4
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        yield AnswerConfig(kind="answer", model=directory)


def load_tokenizer(model: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(Checkpoint.fetch(model).directory)


def create_random_model(tokenizer: Any, vocabulary_size: int) -> Any:
    """Return a Qwen3 of one layer and width 64."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": vocabulary_size}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "qwen3", **sizes, eos_token_id=tokenizer.eos_token_id
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
