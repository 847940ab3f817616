"""The host's model in Transformers, for training and for replaying receipts without vLLM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers
from torch import Tensor

from logitgate.gate import attention, experts
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import ArtifactError
from logitgate.gate.revise.editor import Editor


@dataclass(frozen=True)
class TokenSequence:
    """Token ids with their position ids, which may have gaps."""

    ids: Sequence[int]
    positions: Sequence[int]

    @classmethod
    def from_ids(cls, ids: Sequence[int]) -> Self:
        return cls(ids, range(len(ids)))


def _load_model(checkpoint: Checkpoint, options: dict[str, Any]) -> transformers.PreTrainedModel:
    # The checkpoint's own class keeps the module names by which vLLM matches an adapter.
    architecture = checkpoint.config["architectures"][0]
    if model_class := getattr(transformers, architecture, None):
        return model_class.from_pretrained(checkpoint.directory, **options)
    if "AutoModelForCausalLM" not in checkpoint.config.get("auto_map", {}):
        raise ArtifactError(
            f"Transformers does not implement {architecture}, the class of {checkpoint.name}."
        )
    if not checkpoint.trust_remote_code:
        raise ArtifactError(
            f"{checkpoint.name} implements {architecture} in its own Python code. Set "
            "trust_remote_code to run that code."
        )
    return transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.directory, trust_remote_code=True, **options
    )


class ReferenceModel:
    """A frozen Transformers model that computes hidden states and logits."""

    def __init__(self, checkpoint: Checkpoint, cpu_dtype: str = "float32") -> None:
        transformers.logging.disable_progress_bar()
        if torch.cuda.is_available():
            load_options: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": "auto"}
        else:
            load_options = {"dtype": cpu_dtype}
            if checkpoint.is_moe:
                load_options["experts_implementation"] = experts.IMPLEMENTATION_NAME
        self.model = _load_model(checkpoint, load_options)
        offloaded = [name for name, weight in self.model.named_parameters() if weight.is_meta]
        if offloaded:
            # An offloaded layer is reloaded for each forward pass, which would undo `merge_editor`.
            raise ArtifactError(
                f"{checkpoint.name} does not fit the free GPU memory: {len(offloaded)} of its "
                "weights would be offloaded. Stop other work, or make more GPUs visible."
            )
        self.model.requires_grad_(False)
        self.decoder = self.model.get_decoder()
        self._config = self.decoder.config
        layer_types = set(getattr(self._config, "layer_types", None) or ["full_attention"])
        sliding_window = getattr(self._config, "sliding_window", None)
        self.shares_prefixes = layer_types == {"full_attention"} and not sliding_window
        if self.shares_prefixes and self._config._attn_implementation == "sdpa":
            self.model.set_attn_implementation(attention.IMPLEMENTATION_NAME)

    def compute_logits(self, states: Tensor) -> Tensor:
        """Apply the output head to `states`, with the model's logit scaling and soft cap."""
        logits: Tensor = self.model.get_output_embeddings()(states).float()
        logits = logits / getattr(self._config, "logits_scaling", 1)
        logits = logits * getattr(self._config, "logit_scale", 1)
        if cap := getattr(self._config, "final_logit_softcapping", None):
            return torch.tanh(logits / cap) * float(cap)
        return logits

    def compute_states(self, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        """Return each sequence's final-layer states [length, width], as if it had run alone."""
        return (
            self._run_as_tree(sequences) if self.shares_prefixes else self._run_as_batch(sequences)
        )

    def _run_as_tree(self, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        """Pack `sequences` into one row as a prefix tree, in which tokens attend to ancestors."""
        nodes: dict[tuple[int, int, int], int] = {}
        paths = []
        for sequence in sequences:
            path = [-1]
            for token, position in zip(sequence.ids, sequence.positions, strict=True):
                path.append(nodes.setdefault((path[-1], token, position), len(nodes)))
            paths.append(path[1:])
        mask = torch.full((len(nodes), len(nodes)), torch.finfo(self.model.dtype).min)
        for (parent, _, _), node in nodes.items():
            if parent >= 0:
                mask[node] = mask[parent]
            mask[node, node] = 0
        _, ids, positions = torch.tensor(list(nodes)).T
        mask = mask[None, None].to(self.model.dtype)
        (states,) = self._run_decoder(ids[None], positions[None], mask)
        return [states[path] for path in paths]

    def _run_as_batch(self, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        """Run one padded row per sequence: recurrent and windowed layers take no tree mask."""

        def pad_rows(rows: list[Sequence[int]]) -> Tensor:
            return torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row) for row in rows], batch_first=True
            )

        states = self._run_decoder(
            pad_rows([sequence.ids for sequence in sequences]),
            pad_rows([sequence.positions for sequence in sequences]),
            pad_rows([[1] * len(sequence.ids) for sequence in sequences]),
        )
        return [row[: len(sequence.ids)] for row, sequence in zip(states, sequences, strict=True)]

    def _run_decoder(self, ids: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        device = self.model.device
        states: Tensor = self.decoder(
            input_ids=ids.to(device),
            position_ids=positions.to(device),
            attention_mask=mask.to(device),
            use_cache=False,
        ).last_hidden_state
        return states

    def merge_editor(self, editor: Editor) -> None:
        """Add the LoRA update of `editor` to the model's weights, in place."""
        for name, a, b in editor.iter_lora_factors():
            weight = self.model.get_parameter(name)
            weight.data = (weight.float() + (b @ a).to(weight.device)).to(weight.dtype)

    @torch.no_grad()
    def compute_final_states(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Return the final-layer state at the last token of each sequence, as [n, width]."""
        final_states = [states[-1] for states in self.compute_states(sequences)]
        return torch.stack(final_states).float().cpu()
