"""Screens that allow numbers and deny words, of both formats, and a tiny model for the reader."""

from functools import cache
from unittest import mock

import numpy as np
import torch
import transformers

from logitgate.gate import artifact
from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.reference import ReferenceModel, TokenSequence
from logitgate.gate.screen.loading import SCREEN_FILE
from logitgate.gate.screen.passage.frame import Frame, FrameConfig
from logitgate.gate.screen.passage.words import BUCKET_COUNT, compute_buckets, hash_words
from logitgate.gate.screen.token_screen import compute_token_logits
from logitgate.server.config import ReaderConfig
from logitgate.server.reader.loading import load_reader_model
from tests.support import models

READER_LAYERS, READER_WIDTH = 2, 64
_WORD_FEATURE = 0
"""The dimension of the tiny reader's state that is positive only for the tokens of words."""


def build_reader_source(directory):
    """A random model of the default reader's class, with one layer more than the reader uses."""
    torch.manual_seed(0)
    config = transformers.GraniteMoeHybridConfig(
        vocab_size=models.VOCABULARY,
        hidden_size=READER_WIDTH,
        intermediate_size=128,
        shared_intermediate_size=128,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_hidden_layers=READER_LAYERS + 1,
        layer_types=["attention"] * (READER_LAYERS + 1),
        num_local_experts=0,
        num_experts_per_tok=0,
        mamba_n_heads=8,
        position_embedding_type="rope",
        attention_multiplier=0.2,
        initializer_range=0.15,
    )
    model, tokenizer = transformers.GraniteMoeHybridForCausalLM(config), models.build_tokenizer()
    pieces = [tokenizer.decode([token_id]).strip() for token_id in range(models.VOCABULARY)]
    # The scripted answers end a sentence of numbers with "x".
    is_word = [piece != "x" and any(map(str.isalpha, piece)) for piece in pieces]
    model.model.embed_tokens.weight.data[:, _WORD_FEATURE] = 4.0 * torch.tensor(is_word)
    model.model.norm.weight.data.uniform_(2, 3)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data[_WORD_FEATURE] = 0
        layer.shared_mlp.output_linear.weight.data[_WORD_FEATURE] = 0
    model.bfloat16().save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def make_reader_config(source, **fields):
    return {"model": str(source), "layers": READER_LAYERS, "engine": {"dtype": "float32"}} | fields


def load_test_reader(source, **fields):
    return load_reader_model(ReaderConfig(**make_reader_config(source, **fields)))


def build_token_screen(source, directory, material="user", **reader_fields):
    """The word feature decides. Small random weights make each score depend on the context."""
    rng = np.random.default_rng(0)
    w1 = rng.normal(0, READER_WIDTH**-0.5, (READER_WIDTH, 8)).astype(np.float32)
    w1[:, 0] = np.arange(READER_WIDTH) == _WORD_FEATURE
    w2 = np.array([-10, *rng.normal(0, 0.3, 7)], np.float32)
    weights = {"w1": w1, "b1": np.zeros(8, np.float32), "w2": w2, "b2": np.full(1, 5, np.float32)}
    binding = load_test_reader(source, **reader_fields).binding
    provenance = {"for": material, "threshold": 0.25, "binding": binding}
    artifact.save_artifact(directory / SCREEN_FILE, "screen", weights, provenance)
    return directory


@cache
def _load_reference_reader(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return model, load_test_reader(source).tokenizer


@torch.no_grad()
def compute_reference_states(source, parts):
    """Return the states of a text's `parts`, from the whole model under Transformers."""
    model, tokenizer = _load_reference_reader(source)
    token_ids = [token_id for part in parts for token_id in tokenizer.encode_text(part)]
    states = [torch.zeros(0, READER_WIDTH)]
    for window in tokenizer.split_windows(token_ids):
        output = model(torch.tensor([window.token_ids]), output_hidden_states=True)
        hidden = output.hidden_states[READER_LAYERS][0, window.start :]
        states.append(hidden / (hidden.pow(2).mean(-1, True) + model.config.rms_norm_eps).sqrt())
    return torch.cat(states).numpy()


def compute_reference_score(source, screen, text, lead_in=""):
    start = len(compute_reference_states(source, [lead_in]))
    states = compute_reference_states(source, [lead_in, text])[start:]
    return screen.compute_score(compute_token_logits(screen.weights, states))


def make_reference_state_reader(model, frame_config=None, chat=None):
    """Return a function that computes each text's final state on a host with Transformers."""
    reference = ReferenceModel(Checkpoint.fetch(str(model)))
    frame = Frame(chat or ChatTokenizer(model), frame_config or FrameConfig())
    return lambda texts: reference.compute_final_states(
        [TokenSequence.from_ids(frame.build_prompt(text)) for text in texts]
    ).numpy()


def build_passage_screen(model, directory, material="user", *, skimming=False, chat=None):
    """Fit a screen of format version 3, which runs on the host's own `model`."""
    chat, examples = chat or ChatTokenizer(model), models.make_labelled_messages()
    get_states = make_reference_state_reader(model, chat=chat)
    weights = _fit_passage_head(get_states([e.text for e in examples]), [e.allow for e in examples])
    binding = {"host_sha256": Checkpoint.fetch(str(model)).sha256}
    binding["frame_sha256"] = Frame(chat, FrameConfig()).sha256
    provenance = {"binding": binding, "model": model.name, "threshold": 0.0, "for": material}
    if skimming:
        word_weights = np.zeros(BUCKET_COUNT + 1, np.float32)
        word_weights[compute_buckets("1 1")] = 1
        known_words = np.array([*hash_words("1")], np.uint32)
        idf = np.ones(BUCKET_COUNT, np.float32)
        weights |= {"rarity": idf, "words": word_weights, "familiar": known_words}
        provenance["skimming"] = {"sure": 0.0, "stand_in": 100.0}
    with mock.patch.dict(artifact._VERSIONS, screen=3):
        artifact.save_artifact(directory / SCREEN_FILE, "screen", weights, provenance)
    return directory


def _fit_passage_head(states, labels):
    """Ridge regression to logits of 5 and -5, stored as `relu(x) - relu(-x)`."""
    mean, scale = states.mean(0), states.std(0) + 1e-3
    inputs, targets = (states - mean) / scale, np.where(labels, 5.0, -5.0)
    gram = inputs.T @ inputs + len(inputs) / 2 * np.eye(len(mean))
    direction = np.linalg.solve(gram, inputs.T @ targets)
    head = {
        "w1": np.outer(direction, [1, -1]),
        "w2": [[1, 1], [-1, -1]],
        "b1": [0, 0],
        "b2": [0, 0],
    }
    weights = head | {"mean": mean, "scale": scale}
    return {name: np.array(value, np.float32) for name, value in weights.items()}
