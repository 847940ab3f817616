import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from logitgate.gate.answer.bound import PromptCertificate
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.reference import ReferenceModel
from logitgate.server.config import AnswerConfig
from logitgate.server.errors import ConfigError
from logitgate.server.hosts.certify import Certification
from tests.support import families
from tests.support.models import EOS


@pytest.mark.parametrize("name", ["high_margin_model", "qwen36"])
def test_the_worst_hidden_state_reaches_the_bound_and_does_not_pass_it(request, name):
    checkpoint = Checkpoint.fetch(str(request.getfixturevalue(name)))
    reference = ReferenceModel(checkpoint)
    certificate = PromptCertificate.from_checkpoint(checkpoint, EOS)
    head = reference.model.get_output_embeddings().weight
    norm = reference.decoder.norm
    gain = norm(torch.ones_like(head[:1]))
    logits = reference.compute_logits(norm(100 * (head - head[EOS]) * gain))
    assert (logits - logits[:, [EOS]]).max().item() == pytest.approx(certificate.lead, rel=1e-4)


def test_the_default_gain_leaves_other_tokens_no_probability_at_all(high_margin_model):
    config = AnswerConfig(kind="answer", model=str(high_margin_model))
    certificate = Certification.from_checkpoint(config, Checkpoint.fetch(config.model), EOS)
    worst = torch.tensor(
        [certificate.prompts.lead, certificate.gain * certificate.gate.certificate.worst_score]
    )
    assert (worst / 2.0).softmax(0).tolist() == [0.0, 1.0]
    assert certificate.certified
    assert not Certification.from_checkpoint(
        config.model_copy(update={"gain": 32}), Checkpoint.fetch(config.model), EOS
    ).certified


@pytest.mark.parametrize("cause", ["bias", "architecture"])
def test_a_head_outside_the_bound_needs_an_explicit_gain(dense, tmp_path, cause):
    directory = shutil.copytree(dense, tmp_path / "model")
    if cause == "bias":
        weights = safetensors.torch.load_file(dense / "model.safetensors")
        safetensors.torch.save_file(
            weights | {"lm_head.bias": torch.zeros(1)}, directory / "model.safetensors"
        )
    else:
        (directory / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    config = AnswerConfig(kind="answer", model=str(directory))
    checkpoint = Checkpoint.fetch(str(directory))
    with pytest.raises(ConfigError, match=f"{cause}.*Set `gain`"):
        Certification.from_checkpoint(config, checkpoint, EOS)
    assert not Certification.from_checkpoint(
        config.model_copy(update={"gain": 999}), checkpoint, EOS
    ).certified


def test_the_bound_follows_a_tied_models_own_head_and_its_logit_scale(dense, tmp_path):
    directory = shutil.copytree(dense, tmp_path / "model")
    config = json.loads((dense / "config.json").read_text())
    (directory / "config.json").write_text(
        json.dumps(config | {"tie_word_embeddings": True, "logit_scale": 3})
    )
    plain, changed = (
        PromptCertificate.from_checkpoint(Checkpoint.fetch(str(f)), EOS) for f in (dense, directory)
    )
    assert changed.lead == pytest.approx(3 * plain.lead)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_the_bound_is_what_a_familys_own_last_layers_can_reach(tmp_path, family):
    checkpoint = Checkpoint.fetch(str(families.build_family_model(family, tmp_path)))
    model_class = getattr(transformers, checkpoint.config["architectures"][0])
    model = model_class.from_pretrained(tmp_path, dtype=torch.float32)
    config = checkpoint.text_config
    (norm,) = [m for name, m in model.named_modules() if name.endswith("model.norm")]
    with torch.no_grad():
        # The state that points along a row's difference from EOS gives that row its greatest lead.
        gaps = model.lm_head.weight - model.lm_head.weight[EOS]
        g = norm(torch.ones(gaps.shape[1]))
        logits = model.lm_head(norm(1000 * gaps * g)) / config.get("logits_scaling", 1)
    reached = (logits.diagonal() - logits[:, EOS]).max()
    lead = PromptCertificate.from_checkpoint(checkpoint, EOS).lead
    cap = config.get("final_logit_softcapping")
    assert lead == (2 * cap if cap else pytest.approx(reached.item(), rel=1e-3))
