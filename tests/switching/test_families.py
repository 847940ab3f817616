"""Each model family in real vLLM, against Transformers and against its own certificate."""

import pytest

from logitgate.gate.answer.bound import PromptCertificate
from logitgate.server.hosts.certify import Certification
from tests.support import checks, families
from tests.support.models import EOS
from tests.support.servers import ALLOW, FORKED, ServerUnderTest, make_answer_config


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    directory = tmp_path_factory.mktemp("families")
    models = {
        name: families.build_family_model(name, directory / name) for name in families.FAMILIES
    }
    models["int8"] = families.build_quantized_model(directory / "int8")
    hosts = {
        name: make_answer_config(model, {"dtype": "bfloat16"}) for name, model in models.items()
    }
    with ServerUnderTest(directory, env=FORKED, hosts=hosts) as server:
        yield server


@pytest.mark.parametrize("name", [*families.FAMILIES, "int8"])
def test_a_family_is_certified_answers_and_is_silent_when_denied(served, name):
    target, info = checks.HostUnderTest(served, name), served.caller.info().host("answer", name)
    assert info.certified
    assert info.gain == Certification.from_checkpoint(target.config, target.checkpoint, EOS).gain
    answered = target.send_question(checks.QUESTIONS[0], ALLOW)
    lead = answered.receipt.top_token_logit - answered.receipt.eos_logit_stock
    assert answered.tokens
    assert lead <= PromptCertificate.from_checkpoint(target.checkpoint, EOS).lead
    checks.assert_denial_is_empty(target)
