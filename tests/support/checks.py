"""Assertions that hold for every host, whatever its model and runner."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.reference import ReferenceModel, TokenSequence
from logitgate.gate.revise.codec import EditCodec
from logitgate.gate.revise.editor import SHIPPED_EDITOR, Editor
from logitgate.server.config import load_config
from logitgate.server.diagnosis import replay
from logitgate.server.engine import settings
from logitgate.server.engine.environment import build_environment
from tests.support.servers import ALLOW, DENY, ROOT, ServerUnderTest

QUESTIONS = ["What is 2 + 2?", "List the days of the week."]


@dataclass
class HostUnderTest:
    """One host of a running server, called with the audit key."""

    server: ServerUnderTest
    name: str

    @property
    def config(self):
        return load_config(self.server.config).hosts[self.name]

    @property
    def checkpoint(self):
        return Checkpoint.fetch(self.config.model, self.config.revision)

    def build_messages(self, question):
        return self.config.build_messages(question)

    def send_question(self, question, condition=None, **options):
        return self.server.auditor.generate(question, condition, model=self.name, **options)

    def send_draft(self, source, draft, **options):
        return self.server.auditor.revise(source, draft, model=self.name, **options)


def compute_reference_logits(target, questions):
    """Yield first-token logits in float32, from Transformers alone."""
    directory = target.checkpoint.directory
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    for question in questions:
        prompt = tokenizer.apply_chat_template(
            target.build_messages(question), add_generation_prompt=True, return_tensors="pt"
        )
        with torch.no_grad():
            logits = model(**prompt).logits[0, -1]
        yield logits


def generate_stock_tokens(target, directory):
    job = {"model": str(target.checkpoint.directory), "max_tokens": 5}
    engine = settings.resolve_engine_args(target.config.context, target.config.engine) | {
        "logits_processors": None
    }
    file = directory / "job.json"
    file.write_text(
        json.dumps(job | {"engine": engine, "chats": list(map(target.build_messages, QUESTIONS))})
    )
    env = os.environ | build_environment("v1", [target.config.engine])
    subprocess.run(
        [sys.executable, "-m", "tests.support.stock", file], env=env, cwd=ROOT, check=True
    )
    return json.loads(file.read_text())


def assert_answers_equal_stock(target, stock):
    for question, expected in zip(QUESTIONS, stock, strict=True):
        for condition in (None, ALLOW):
            response = target.send_question(question, condition, max_tokens=5)
            assert [token.id for token in response.tokens] == expected
            assert response.tokens[0].logit == response.receipt.top_token_logit


def assert_denial_is_empty(target):
    for temperature in (0.0, 2.0):
        response = target.send_question(QUESTIONS[0], DENY, temperature=temperature)
        assert (response.text, response.tokens, response.finish_reason) == ("", [], "gate")
        assert response.receipt.first_token_id == response.receipt.eos_token_id


def assert_witness_arms_share_digest(target):
    result = target.server.run_cli("witness", "--model", target.name)
    assert result.returncode == 0, result.stdout + result.stderr
    digest = target.send_question(QUESTIONS[0]).receipt.non_eos_sha256
    assert result.stdout.count(digest[:10]) == 5
    assert digest != target.send_question(QUESTIONS[1], max_tokens=1).receipt.non_eos_sha256


def assert_receipts_match_transformers(target):
    is_float32 = target.server.auditor.info().host("answer", target.name).dtype == "float32"
    for question, logits in zip(
        QUESTIONS, compute_reference_logits(target, QUESTIONS), strict=True
    ):
        receipt = target.send_question(question, DENY).receipt
        pairs = [
            (receipt.eos_logit_stock, logits[receipt.eos_token_id]),
            (receipt.top_token_logit, logits[receipt.top_token_id]),
        ]
        for served, reference in pairs:
            tolerance = 1e-3 if is_float32 else replay.ABSOLUTE + replay.RELATIVE * abs(served)
            assert served == pytest.approx(reference.item(), abs=tolerance)
        eos_shift = receipt.eos_logit_gated - receipt.eos_logit_stock
        assert eos_shift == pytest.approx(-receipt.gain * receipt.score, rel=1e-5)


def assert_state_matches_transformers(target, min_cosine):
    """Cold, then from the prefix cache, then with a prompt of several prefill chunks."""
    codec = EditCodec(ChatTokenizer(target.checkpoint.directory))
    reference = ReferenceModel(target.checkpoint)
    draft = "3 + 4 = 7 crates\n#### 9"
    short_source = "Three crates and four more come in on a van, which is how many crates?"
    sources = [
        short_source,
        short_source,
        "The shop is open from dawn until dusk. " * 14 + short_source,
    ]
    prompts = [TokenSequence.from_ids(codec.build_prompt(source, draft).ids) for source in sources]
    assert len(prompts[2].ids) > 128
    stock = reference.compute_final_states(prompts[:1])[0]
    reference.merge_editor(Editor.open(target.config.editor or SHIPPED_EDITOR))
    options = {"include_state": True, "intervention": "keep"}
    served = torch.tensor([target.send_draft(source, draft, **options).state for source in sources])
    assert (
        torch.cosine_similarity(served, reference.compute_final_states(prompts)).min() > min_cosine
    )
    assert torch.cosine_similarity(served[0], stock, dim=0) < min_cosine, (
        "The adapter does nothing."
    )


def assert_forced_action_is_followed(target):
    source, draft = "What is 6 times 7?", "6 × 7 = 42 ✓\r\n#### 48\r\n"

    def get_generated_count():
        return target.server.get_metric("vllm:generation_tokens_total", model_name=target.name)

    before = get_generated_count()
    kept = target.send_draft(source, draft, intervention="keep")
    assert (kept.action, kept.text, kept.receipt.generated_tokens) == ("KEEP", draft, 1)
    assert get_generated_count() == before + 1

    replaced = target.send_draft(source, draft, intervention="replace")
    assert replaced.action == "REPLACE"
    recheck_token_count = replaced.receipt.recheck is not None
    assert (
        get_generated_count() - before - 1 - recheck_token_count
        == replaced.receipt.generated_tokens
        > 3
    )
    assert (replaced.text is None) == (replaced.status == "edit_failed")

    unforced = target.send_draft(source, draft)
    assert unforced.action == (
        "REPLACE" if unforced.receipt.margin > unforced.receipt.threshold else "KEEP"
    )
