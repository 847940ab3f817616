"""Training the LoRA editor, which is then frozen."""

import json
from collections.abc import Sequence
from pathlib import Path
from random import Random

import peft
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from logitgate.gate.files import write_atomic, write_json
from logitgate.gate.progress import show_progress
from logitgate.gate.reference import ReferenceModel, TokenSequence
from logitgate.gate.revise.codec import EditCodec
from logitgate.gate.revise.editor import Editor
from logitgate.gate.revise.fault import compute_paired_loss
from logitgate.gate.training.revise.pairs import DraftPair, PairGroup
from logitgate.gate.training.revise.recipe import EditorRecipe

CHECKPOINT_INTERVAL = 10
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


def train_editor(
    model: ReferenceModel,
    codec: EditCodec,
    groups: Sequence[PairGroup],
    recipe: EditorRecipe,
    work_directory: Path,
    output_directory: Path,
    initial_editor: Editor | None = None,
) -> None:
    """Train the adapter and write it to `output_directory`.

    Training resumes from the checkpoint in `work_directory` if there is one, and otherwise starts
    from `initial_editor` or from a new adapter.
    """
    torch.manual_seed(recipe.seed)
    targets = _find_target_modules(model)
    config = peft.LoraConfig(r=recipe.rank, lora_alpha=2 * recipe.rank, target_modules=targets)
    adapted = peft.get_peft_model(model.model, config)
    if initial_editor:
        peft.set_peft_model_state_dict(adapted, initial_editor.adapter)
    weights = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(weights.values(), betas=(0.9, 0.98), weight_decay=0.0)
    checkpoint = work_directory / "editor-checkpoint.safetensors"
    completed_updates = _restore_checkpoint(checkpoint, weights, optimizer)

    with (
        show_progress("Editor", recipe.editor_updates, completed_updates) as advance,
        (work_directory / "editor-log.jsonl").open("a") as log,
    ):
        for update in range(completed_updates, recipe.editor_updates):
            batch = _select_batch(groups, update, recipe)
            # Without prefix sharing each draft is a row, so a pass takes one group to bound memory.
            passes = batch
            if model.shares_prefixes:
                passes = [[pair for group in batch for pair in group]]
            for pairs in passes:
                losses = compute_editor_losses(model, codec, pairs)
                total_loss = torch.stack(list(losses.values())).sum()
                torch.autograd.backward(total_loss / len(passes))
            torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
            optimizer.param_groups[0]["lr"] = _compute_learning_rate(update, recipe)
            optimizer.step()
            optimizer.zero_grad()
            loss_values = {name: round(loss.item(), 4) for name, loss in losses.items()}
            print(json.dumps({"update": update + 1} | loss_values), file=log, flush=True)
            if (update + 1) % CHECKPOINT_INTERVAL == 0:
                _save_checkpoint(checkpoint, weights, optimizer)
            advance()

    adapter = {
        name: tensor.to("cpu", torch.bfloat16)
        for name, tensor in peft.get_peft_model_state_dict(adapted).items()
    }
    adapted.unload()
    write_atomic(output_directory / "adapter_model.safetensors", safetensors.torch.save(adapter))
    settings = {"r": config.r, "lora_alpha": config.lora_alpha, "target_modules": targets}
    write_json(
        output_directory / "adapter_config.json", {"peft_type": "LORA", "bias": "none"} | settings
    )


def compute_editor_losses(
    model: ReferenceModel, codec: EditCodec, pairs: Sequence[DraftPair]
) -> dict[str, Tensor]:
    """Return the losses on the action token, the edit script, and a clean draft's answer."""
    sequences: list[list[int]] = []
    # A target is a (sequence index, position) whose token is predicted from the preceding state.
    targets_by_role: dict[str, list[tuple[int, int]]] = {
        name: [] for name in ("clean", "fault", "unpaired", "edit", "answer")
    }
    for pair in pairs:
        clean = codec.build_prompt(pair.source, pair.clean)
        script = codec.encode_script(pair.faulty, pair.clean) if pair.faulty else None
        row = len(sequences)
        sequences.append([*clean.ids, codec.keep])
        targets_by_role["clean" if script else "unpaired"].append((row, len(clean.ids)))
        if pair.faulty and script:
            faulty = codec.build_prompt(pair.source, pair.faulty)
            sequences.append([*faulty.ids, codec.replace, *script])
            targets_by_role["fault"].append((row + 1, len(faulty.ids)))
            script_start = len(faulty.ids) + 1
            targets_by_role["edit"] += [(row + 1, script_start + i) for i in range(len(script))]
            prefix_length, suffix_length = codec.count_common_tokens(pair.faulty, pair.clean)
            answer_positions = range(clean.start + prefix_length, clean.stop - suffix_length)
            targets_by_role["answer"] += [(row, position) for position in answer_positions]

    states = model.compute_states([TokenSequence.from_ids(sequence[:-1]) for sequence in sequences])
    targets = [target for role_targets in targets_by_role.values() for target in role_targets]
    preceding_states = torch.stack([states[row][position - 1] for row, position in targets])
    predicted = model.compute_logits(preceding_states)
    expected = torch.tensor(
        [sequences[row][position] for row, position in targets], device=predicted.device
    )
    sizes = [len(role_targets) for role_targets in targets_by_role.values()]
    *actions, _, _ = predicted[:, [codec.keep, codec.replace]].split(sizes)
    token_losses = functional.cross_entropy(predicted, expected, reduction="none")
    *_, edit, answer = token_losses.split(sizes)
    edit_count = max(len(targets_by_role["fault"]), 1)
    return {
        "action": 2 * compute_paired_loss(*actions),
        "edit": 0.3 * edit.sum() / edit_count,
        "answer": 0.5 * answer.sum() / edit_count,
    }


def _find_target_modules(model: ReferenceModel) -> list[str]:
    """Return the names of the attention projections in the upper two thirds of the layers."""
    layers = model.decoder.layers
    upper_module_ids = {
        id(module) for layer in layers[len(layers) // 3 :] for module in layer.modules()
    }
    modules = model.model.named_modules()
    return [
        name
        for name, module in modules
        if id(module) in upper_module_ids and name.endswith(_PROJECTIONS)
    ]


def _select_batch(
    groups: Sequence[PairGroup], update: int, recipe: EditorRecipe
) -> list[PairGroup]:
    """Return the batch for `update`. It is deterministic, so a resumed run sees the same data."""
    size = min(recipe.editor_sources, len(groups))
    epoch, step = divmod(update, len(groups) // size)
    order = Random(recipe.seed + epoch).sample(groups, len(groups)) if epoch else groups
    return list(order[step * size : (step + 1) * size])


def _compute_learning_rate(update: int, recipe: EditorRecipe) -> float:
    """Return the rate for `update`: linear warm-up, a plateau, then linear decay."""
    progress = (update + 0.5) / recipe.editor_updates
    return recipe.editor_rate * min(progress / 0.03, 1.0, (1 - progress) / 0.7)


def _save_checkpoint(
    path: Path, weights: dict[str, torch.nn.Parameter], optimizer: torch.optim.AdamW
) -> None:
    tensors = {f"{name}/weight": weight.detach() for name, weight in weights.items()}
    for name, weight in weights.items():
        tensors |= {f"{name}/{key}": value for key, value in optimizer.state[weight].items()}
    write_atomic(path, safetensors.torch.save(tensors))


def _restore_checkpoint(
    path: Path, weights: dict[str, torch.nn.Parameter], optimizer: torch.optim.AdamW
) -> int:
    """Load `weights` and `optimizer` from `path`, and return the number of completed updates."""
    if not path.exists():
        return 0
    saved = safetensors.torch.load_file(path)
    for name, weight in weights.items():
        weight.data.copy_(saved[f"{name}/weight"])
        moments = {
            key: saved[f"{name}/{key}"].to(weight.device) for key in ("exp_avg", "exp_avg_sq")
        }
        optimizer.state[weight] = moments | {"step": saved[f"{name}/step"]}
    return int(saved[f"{next(iter(weights))}/step"])
