"""A faster CPU implementation of mixture-of-experts layers, for Transformers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

IMPLEMENTATION_NAME = "logitgate"
# oneDNN compiles a kernel per shape, so each expert's row count is padded to a multiple of this.
ROW_ALIGNMENT = 16


def _run_experts(self: Any, states: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Route `states` [n, width] to `experts` [n, k], and sum the outputs by `weights` [n, k]."""
    if self.has_bias or self.is_transposed or not self.has_gate:
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](self, states, experts, weights)  # type: ignore[no-any-return]
    expert_indices = experts.flatten()
    counts = expert_indices.bincount(minlength=self.num_experts)
    padded_counts = (counts + ROW_ALIGNMENT - 1) // ROW_ALIGNMENT * ROW_ALIGNMENT
    order = expert_indices.argsort()
    padding = padded_counts - counts
    preceding_padding = padding.cumsum(0) - padding
    row_indices = torch.empty_like(order)
    row_indices[order] = torch.arange(len(order)) + preceding_padding[expert_indices[order]]
    token_indices = row_indices.new_zeros(int(padded_counts.sum()))
    token_indices[row_indices] = torch.arange(len(row_indices)) // experts.shape[1]

    blocks = functional.embedding(token_indices, states).split(padded_counts.tolist())
    outputs = []
    for block, up, down in zip(blocks, self.gate_up_proj, self.down_proj, strict=True):
        if len(block):
            activations = self._apply_gate(functional.linear(block, up))
            outputs.append(functional.linear(activations, down))
    expert_outputs = functional.embedding(row_indices.view_as(experts), torch.cat(outputs))
    return (expert_outputs * weights[..., None].to(expert_outputs.dtype)).sum(1)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION_NAME, _run_experts)
