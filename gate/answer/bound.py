"""The certificate for every prompt: an upper bound on any logit's lead over EOS, and the gain."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import ArtifactError

# BF16 rounds the normed state twice and a logit up to twice, by at most 2**-8 each time.
ROUNDING = 2.0**-6
# exp(-128) is exactly 0 in float32, so a token that far behind is never sampled.
UNDERFLOW = 128.0

# Model types that end in an RMSNorm and a linear head. The norm multiplies by its stored weight in
# `_PLAIN_NORM_TYPES`, and by 1 + that weight in `_OFFSET_NORM_TYPES`.
_PLAIN_NORM_TYPES = """
    llama llama4_text mistral ministral ministral3 mixtral phi3 smollm3 olmo2 gemma4_text
    granite granitemoe granitemoeshared granitemoehybrid deepseek_v2 deepseek_v3 glm glm4 glm4_moe
    qwen2 qwen2_moe qwen3 qwen3_moe qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text qwen3_vl_text
    qwen3_vl_moe_text gpt_oss
"""
_OFFSET_NORM_TYPES = "qwen3_5_text qwen3_5_moe_text qwen3_next gemma2 gemma3_text"
_NORM_OFFSETS = dict.fromkeys(_PLAIN_NORM_TYPES.split(), 0.0) | dict.fromkeys(
    _OFFSET_NORM_TYPES.split(), 1.0
)
_DECODER_PREFIXES = ("model", "model.language_model", "language_model.model")
_HEAD_NAMES = ("lm_head", "language_model.lm_head")
_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class UncoveredHeadError(ArtifactError):
    """The bound does not apply to this model's output head."""


@dataclass(frozen=True)
class OutputHead:
    """A model's final norm and output projection, read from a checkpoint or from an engine."""

    model_type: str
    weight: torch.Tensor | None
    """[vocabulary, width], or one tensor-parallel rank's shard of the rows."""
    norm: torch.Tensor | None
    scale: float
    has_bias: bool
    cap: float | None = None
    """The soft cap, for a model that maps each logit to cap * tanh(logit / cap)."""

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Read the head as vLLM does: a stored `lm_head` is used even with tied embeddings."""
        config = checkpoint.text_config
        layers = [*_HEAD_NAMES, *(f"{prefix}.embed_tokens" for prefix in _DECODER_PREFIXES)]
        weight = checkpoint.load_tensor(*(f"{layer}.weight" for layer in layers))
        norm = checkpoint.load_tensor(*(f"{prefix}.norm.weight" for prefix in _DECODER_PREFIXES))
        bias = checkpoint.load_tensor(*(f"{head}.bias" for head in _HEAD_NAMES))
        return cls(
            model_type=config.get("model_type", ""),
            weight=weight,
            norm=norm,
            scale=config.get("logit_scale", 1) / config.get("logits_scaling", 1),
            has_bias=bias is not None,
            cap=config.get("final_logit_softcapping"),
        )

    def get_bound_weights(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the projection W and the norm weight g, or raise `UncoveredHeadError`."""
        if self.model_type not in _NORM_OFFSETS:
            raise UncoveredHeadError(
                f"its architecture, {self.model_type}, is not covered by the bound"
            )
        if self.has_bias:
            raise UncoveredHeadError("its output head has a bias")
        if self.weight is None or self.norm is None or self.weight.dtype not in _FLOAT_DTYPES:
            raise UncoveredHeadError("its output head or final norm is quantized or missing")
        return self.weight, self.norm.cpu().double() + _NORM_OFFSETS[self.model_type]


@dataclass(frozen=True)
class PromptCertificate:
    """Bounds on a model's logits that hold for every prompt."""

    lead: float
    """The upper bound on |logit[i] - logit[eos]|, in exact arithmetic."""
    size: float
    """The upper bound on |logit[i]|."""

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, eos: int) -> Self:
        head = OutputHead.from_checkpoint(checkpoint)
        weight, _ = head.get_bound_weights()
        return cls.from_head(head, weight[eos])

    @classmethod
    def from_head(cls, head: OutputHead, eos_row: torch.Tensor) -> Self:
        """Compute lead = max_i sqrt(d) * ||(W[i] - W[eos]) * g|| * scale, or twice the soft cap."""
        weight, g = head.get_bound_weights()
        if head.cap:
            size = abs(head.cap * head.scale)
            return cls(2 * size, size)
        scale = math.sqrt(len(g)) * abs(head.scale)
        eos = eos_row.cpu().double() * g
        lead = size = 0.0
        for rows in weight.split(4096):
            scaled = rows.cpu().double() * g
            lead = max(lead, scale * (scaled - eos).norm(dim=1).max().item())
            size = max(size, scale * scaled.norm(dim=1).max().item())
        return cls(lead, size)

    @property
    def rounding(self) -> float:
        return ROUNDING * (self.lead + self.size)

    def compute_gain(self, worst_score: float, temperature: float) -> float:
        """Return the minimum integer gain that decides every prompt at up to `temperature`."""
        return float(math.ceil((self.lead + self.rounding + UNDERFLOW * temperature) / worst_score))
