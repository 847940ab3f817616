"""The swapped and hidden arms of a frozen editor, as qualification runs them."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import torch

from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.device import select_cpu_dtype
from logitgate.gate.reference import ReferenceModel
from logitgate.gate.revise.codec import EditCodec
from logitgate.gate.revise.editor import Editor
from logitgate.gate.revise.executor import EditError, apply_script
from logitgate.gate.revise.fault import REPLACE
from logitgate.gate.training.revise.hidden import mask_draft, run_hidden_arm

Action = Literal["KEEP", "REPLACE"]


class ControlArms:
    """Runs the two control arms of an editor, which the server does not serve."""

    def __init__(self, editor: Editor, checkpoint: Checkpoint) -> None:
        self._editor = editor
        self._checkpoint = checkpoint
        self._codec = EditCodec(ChatTokenizer.from_checkpoint(checkpoint))
        editor.check_binding(checkpoint, self._codec)
        self._swapped_gate = editor.load_gate("swapped").gate
        self._hidden_gate = editor.load_gate("hidden").gate
        self.served_gate = editor.load_gate("aligned")

    @classmethod
    def from_directory(cls, directory: Path, *, trust_remote_code: bool = False) -> Self:
        editor = Editor.open(directory)
        checkpoint = Checkpoint.fetch(
            editor.manifest["model"],
            editor.manifest["revision"],
            trust_remote_code=trust_remote_code,
        )
        return cls(editor, checkpoint)

    @cached_property
    def _model(self) -> ReferenceModel:
        model = ReferenceModel(self._checkpoint, select_cpu_dtype())
        model.merge_editor(self._editor)
        return model

    def run_swapped(self, state: Sequence[float]) -> Action:
        return "REPLACE" if self._swapped_gate(torch.tensor(state)).argmax() == REPLACE else "KEEP"

    def run_hidden(self, rows: Sequence[tuple[str, str]]) -> list[tuple[Action, str | None]]:
        """Return the action and output text (None if the edit fails) for each (source, draft)."""
        prompts = [mask_draft(self._codec.build_prompt(*row)) for row in rows]
        # Two drafts of equal length give the same masked prompt, which is run once.
        unique_prompts = list(dict.fromkeys(prompts))
        unique_scripts = run_hidden_arm(self._model, self._codec, self._hidden_gate, unique_prompts)
        scripts = dict(zip(unique_prompts, unique_scripts, strict=True))
        return [
            self._apply_script(draft, scripts[prompt])
            for (_, draft), prompt in zip(rows, prompts, strict=True)
        ]

    def _apply_script(self, draft: str, script: list[int] | None) -> tuple[Action, str | None]:
        if script is None:
            return "KEEP", draft
        try:
            return "REPLACE", apply_script(draft, self._codec.decode_script(script))[0]
        except EditError:
            return "REPLACE", None
