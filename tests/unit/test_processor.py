import pytest
import torch
from transformers import AutoModelForCausalLM

from logitgate.gate.answer.processor import EosGate, proven_gain
from logitgate.gate.errors import ConditionError
from tests.support.models import EOS
from tests.support.servers import ALLOW, DENY


def test_transformers_answers_as_stock_or_stops_with_no_server(high_margin_model):
    model = AutoModelForCausalLM.from_pretrained(high_margin_model)
    ids = torch.tensor([[5, 6, 7]] * 3)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4, "pad_token_id": EOS}
    gate = EosGate(ids, [ALLOW, DENY, None], eos=EOS, gain=proven_gain(str(high_margin_model), EOS))
    stock = model.generate(ids, do_sample=False, **options)[0, 3:].tolist()
    gated = model.generate(ids, do_sample=False, logits_processor=[gate], **options)[:, 3:].tolist()
    assert gated == [stock, [EOS] * 4, stock]
    assert len({reading.non_eos_sha256 for reading in gate.readings}) == 1
    sampled = model.generate(
        ids, temperature=2.0, num_return_sequences=2, logits_processor=[gate], **options
    )
    assert (sampled[:, 3] == EOS).tolist() == [False, False, True, True, False, False]
    with pytest.raises(ConditionError, match="EOS is masked"):
        model.generate(ids, min_new_tokens=2, logits_processor=[gate], **options)
