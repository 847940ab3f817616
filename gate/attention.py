"""Block-sparse attention for Transformers, for the mostly empty mask of a prefix tree."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION_NAME = "logitgate_sdpa"
QUERY_BLOCK_SIZE = 192


def _compute_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Run SDPA on each block of queries, with only the keys that its mask rows leave visible."""
    if mask is None or mask.dtype == torch.bool or query.shape[2] <= QUERY_BLOCK_SIZE:
        return sdpa_attention_forward(module, query, key, value, mask, **options)  # type: ignore[no-any-return]
    outputs = []
    for queries, mask_rows in zip(
        query.split(QUERY_BLOCK_SIZE, 2), mask.split(QUERY_BLOCK_SIZE, 2), strict=True
    ):
        (visible_indices,) = (mask_rows.amax((0, 1, 2)) == 0).nonzero(as_tuple=True)
        keys = key.index_select(2, visible_indices)
        values = value.index_select(2, visible_indices)
        mask_block = mask_rows.index_select(3, visible_indices)
        output, _ = sdpa_attention_forward(module, queries, keys, values, mask_block, **options)
        outputs.append(output)
    return torch.cat(outputs, 1), None


AttentionInterface.register(IMPLEMENTATION_NAME, _compute_attention)
AttentionMaskInterface.register(IMPLEMENTATION_NAME, sdpa_mask)
