"""Encoding and decoding of the editor's prompt and of its script, `REPLACE old => new EOS`."""

import itertools
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.errors import ArtifactError
from logitgate.gate.files import hash_json
from logitgate.gate.revise import values
from logitgate.gate.revise.constraints import ScriptTokens
from logitgate.gate.revise.executor import EditError, EditScript, apply_script

SYSTEM_PROMPT = "Check the final answer."
EDIT_BUDGET = 48


@dataclass(frozen=True)
class EditorPrompt:
    """The token ids of the editor's prompt, in which the draft is `ids[start:stop]`."""

    ids: list[int]
    start: int
    stop: int

    @property
    def draft(self) -> list[int]:
        return self.ids[self.start : self.stop]


class EditCodec:
    """Converts drafts and edit scripts to and from the token ids of one model."""

    def __init__(self, chat: ChatTokenizer) -> None:
        self.chat = chat
        # A stop token ends generation at any position, so KEEP must be EOS and not a word.
        self.keep = chat.eos
        self.replace = self._find_single_token("REPLACE", "Replace", "replace", "#")
        self.separator = self._find_single_token("=>", "|")
        self._placeholder = secrets.token_hex(16)

    def _find_single_token(self, *candidates: str) -> int:
        for ids in map(self.chat.encode_text, candidates):
            if len(ids) == 1:
                return ids[0]
        raise ArtifactError(f"The host's tokenizer has no single token for any of {candidates}.")

    @property
    def script_tokens(self) -> ScriptTokens:
        digit_encodings = map(self.chat.encode_text, "0123456789")
        digits = [ids[0] for ids in digit_encodings if len(ids) == 1]
        return ScriptTokens(self.keep, self.separator, self.chat.encode_text(",")[-1], digits)

    @property
    def sha256(self) -> str:
        """A hash that changes with the template, the tokenizer, the prompt text or the markers."""
        probe = self.build_prompt("What is 6 × 7?\nA) 42", "6 * 7 = 42, so:\n#### 42")
        return hash_json([probe.ids, self.keep, self.replace, self.separator])

    def build_prompt(self, source: str, draft: str) -> EditorPrompt:
        turn = {"role": "user", "content": f"{source}\n\nDraft:\n{self._placeholder}"}
        rendered = self.chat.render([{"role": "system", "content": SYSTEM_PROMPT}, turn])
        # The draft is tokenized separately and bypasses the template, which might trim it.
        prefix_ids, suffix_ids = map(self.chat.encode, rendered.split(self._placeholder))
        draft_ids = self.chat.encode_text(draft)
        start = len(prefix_ids)
        return EditorPrompt(prefix_ids + draft_ids + suffix_ids, start, start + len(draft_ids))

    def decode_script(self, generated: Sequence[int]) -> EditScript:
        """Parse `generated`, the tokens that follow the REPLACE marker."""
        if not generated or generated[-1] != self.keep:
            raise EditError("budget_exhausted", "The edit did not end within its token budget.")
        body = list(generated[:-1])
        if self.separator not in body or not self.chat.marker_ids.isdisjoint(body):
            raise EditError("malformed_script", "The editor's output is not `old => new`.")
        separator_index = body.index(self.separator)
        old = self.chat.decode(body[:separator_index])
        new = self.chat.decode(body[separator_index + 1 :])
        return EditScript(old, new)

    def find_interior_tokens(self, draft: str) -> list[int]:
        """Return the indices of the tokens of `draft` that start inside a value or a character."""
        escaped = self.chat.escape(draft)
        interior_offsets = values.find_interior_offsets(escaped)
        spans = self.chat.get_token_offsets(escaped)
        return [
            index
            for index, ((_, previous_stop), (start, _)) in enumerate(itertools.pairwise(spans), 1)
            if start in interior_offsets or start < previous_stop
        ]

    def encode_script(self, faulty: str, clean: str) -> list[int] | None:
        """Return the script that turns `faulty` into `clean`, or None if none fits the budget."""
        faulty_ids = self.chat.encode_text(faulty)
        clean_ids = self.chat.encode_text(clean)
        prefix_length, suffix_length = self.count_common_tokens(faulty, clean)
        # Widen `old` until its last whole occurrence in `faulty` is the one to replace.
        while True:
            tokens = [*faulty_ids[prefix_length : len(faulty_ids) - suffix_length], self.separator]
            tokens += [*clean_ids[prefix_length : len(clean_ids) - suffix_length], self.keep]
            if len(tokens) > EDIT_BUDGET:
                return None
            with suppress(EditError):
                if apply_script(faulty, self.decode_script(tokens))[0] == clean:
                    return tokens
            if prefix_length:
                prefix_length -= 1
            elif suffix_length:
                suffix_length -= 1
            else:
                return None

    def count_common_tokens(self, faulty: str, clean: str) -> tuple[int, int]:
        """Return the token lengths of the common prefix and suffix, never splitting a value."""
        faulty_ids = self.chat.encode_text(faulty)
        clean_ids = self.chat.encode_text(clean)
        faulty_interior = self.find_interior_tokens(faulty)
        clean_interior = self.find_interior_tokens(clean)
        prefix_length = _count_common_prefix(faulty_ids, clean_ids)
        while prefix_length in faulty_interior or prefix_length in clean_interior:
            prefix_length -= 1
        suffix_length = _count_common_prefix(
            faulty_ids[prefix_length:][::-1], clean_ids[prefix_length:][::-1]
        )
        while (
            len(faulty_ids) - suffix_length in faulty_interior
            or len(clean_ids) - suffix_length in clean_interior
        ):
            suffix_length -= 1
        return prefix_length, suffix_length


def _count_common_prefix(a: list[int], b: list[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
