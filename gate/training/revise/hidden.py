"""The hidden arm: the same prompt, with the draft's keys masked from every later token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from logitgate.gate.reference import ReferenceModel, TokenSequence
from logitgate.gate.revise.codec import EDIT_BUDGET, EditCodec, EditorPrompt
from logitgate.gate.revise.fault import REPLACE, FaultGate


def mask_draft(prompt: EditorPrompt) -> TokenSequence:
    """Remove the draft's tokens from `prompt`, and keep the positions of the other tokens.

    This equals masking the draft's keys, and also works for recurrent layers, which have no keys.
    """
    positions = [*range(prompt.start), *range(prompt.stop, len(prompt.ids))]
    return TokenSequence(tuple(prompt.ids[i] for i in positions), tuple(positions))


@torch.no_grad()
def run_hidden_arm(
    model: ReferenceModel, codec: EditCodec, gate: FaultGate, prompts: Sequence[TokenSequence]
) -> list[list[int] | None]:
    """Return, for each prompt, None for KEEP or the greedily decoded script for REPLACE."""

    def pad_left(rows: list[Sequence[int]]) -> Tensor:
        tensors = [torch.tensor(row, device=model.model.device) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side="left")

    positions = pad_left([prompt.positions for prompt in prompts])
    mask = pad_left([[1] * len(prompt.ids) for prompt in prompts])
    ids = pad_left([prompt.ids for prompt in prompts])
    prefill = model.decoder(
        input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=True
    )
    final_states = prefill.last_hidden_state[:, -1].float().cpu()
    actions = gate(final_states).argmax(1).tolist()
    scripts: dict[int, list[int]] = {i: [] for i, action in enumerate(actions) if action == REPLACE}

    cache = prefill.past_key_values
    rows = list(range(len(prompts)))
    for _ in range(EDIT_BUDGET):
        # Drop finished rows from the batch.
        active_indices = [
            i for i, row in enumerate(rows) if row in scripts and codec.keep not in scripts[row]
        ]
        if not active_indices:
            break
        if len(active_indices) < len(rows):
            cache.reorder_cache(torch.tensor(active_indices))
        rows = [rows[i] for i in active_indices]
        ids = ids.new_tensor([scripts[row][-1:] or [codec.replace] for row in rows])
        positions = positions[active_indices, -1:] + 1
        mask = torch.cat([mask[active_indices], torch.ones_like(ids)], 1)
        states = model.decoder(
            input_ids=ids,
            position_ids=positions,
            attention_mask=mask,
            past_key_values=cache,
            use_cache=True,
        ).last_hidden_state
        next_tokens = model.compute_logits(states[:, -1]).argmax(1).tolist()
        for row, token in zip(rows, next_tokens, strict=True):
            scripts[row].append(token)
    return [scripts.get(row) for row in range(len(prompts))]
