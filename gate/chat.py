"""Tokenization of chat prompts, in which a user's text can never become a marker token."""

import itertools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer, normalizers
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import ArtifactError
from logitgate.gate.tokenizer_backend import export_tokenizer_spec

ChatMessages = Sequence[Mapping[str, str]]
AddedToken = Mapping[str, Any]
"""An entry of a tokenizer's `added_tokens`."""


class ChatTokenizer:
    """A model's chat template and tokenizer, with escaping of markers in untrusted text.

    A marker is an added token such as `<|im_end|>`. A tokenizer matches markers before it
    normalizes. `escape` inserts a random secret into each marker in a user's text, and the
    normalizer deletes it. The marker's characters therefore reach the model as ordinary tokens, and
    all other text tokenizes exactly as it does in stock vLLM.
    """

    def __init__(
        self, directory: Path, template: str | None = None, *, trust_remote_code: bool = False
    ) -> None:
        """Load the tokenizer in `directory`. `template` overrides its chat template.

        Python code in `directory` runs only if `trust_remote_code` is true.
        """
        try:
            # As in vLLM's `hf` tokenizer mode, a tekken.json must not override tokenizer.json.
            self._hf_tokenizer = AutoTokenizer.from_pretrained(
                directory, trust_remote_code=trust_remote_code, mistral_format=False
            )
        except (OSError, ValueError, ImportError) as error:
            raise ArtifactError(f"Cannot load the tokenizer in {directory}: {error}") from error
        self._hf_tokenizer.chat_template = template or self._hf_tokenizer.chat_template
        if not self._hf_tokenizer.chat_template or self._hf_tokenizer.eos_token_id is None:
            raise ArtifactError(
                f"{directory} is not a chat model: it has no chat template or no EOS. A host's "
                "chat_template, or --chat-template, can give it a template."
            )
        self.eos: int = self._hf_tokenizer.eos_token_id

        spec = export_tokenizer_spec(self._hf_tokenizer)
        markers = [
            token
            for token in spec["added_tokens"]
            if token["special"] or token["content"][0] in "<["
        ]
        for marker in markers:
            marker["normalized"] = False
        self.marker_ids = frozenset(marker["id"] for marker in markers)
        marker_texts = [marker["content"] for marker in markers]
        self._marker_pattern = _compile_marker_pattern(marker_texts)
        boundary_markers = _find_boundary_markers(markers, spec["added_tokens"])
        self._boundary_pattern = _compile_marker_pattern(boundary_markers)
        self._marker_prefixes = {
            text[:length] for text in marker_texts for length in range(1, len(text))
        }
        first_characters = "".join({marker["content"][0] for marker in markers})
        self._first_character_pattern = re.compile(f"[{re.escape(first_characters)}]")
        self._max_marker_length = max(map(len, marker_texts))
        self._secret = f"\ue000{secrets.token_hex(8)}\ue000"
        self._tokenizer = Tokenizer.from_str(
            json.dumps(spec | {"truncation": None, "padding": None})
        )
        steps = [normalizers.Replace(self._secret, "")]
        if self._tokenizer.normalizer is not None:
            steps.append(self._tokenizer.normalizer)
        self._tokenizer.normalizer = normalizers.Sequence(steps)
        self.max_token_length = max(map(len, self._tokenizer.get_vocab()))

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, template: str | None = None) -> Self:
        """Load the tokenizer of `checkpoint`, with its `trust_remote_code` setting."""
        return cls(checkpoint.directory, template, trust_remote_code=checkpoint.trust_remote_code)

    def escape(self, text: str) -> str:
        """Return `text` with each marker escaped, so that `encode` treats it as ordinary text."""
        if not self._first_character_pattern.search(text):
            return text
        # A template may concatenate two texts, so also escape a marker prefix at the end of `text`.
        end = len(text.rstrip())
        tail = range(max(end - self._max_marker_length, 0), end)
        offsets = [offset for offset in tail if text[offset:end] in self._marker_prefixes]
        for offset in reversed(offsets):
            text = text[: offset + 1] + self._secret + text[offset + 1 :]
        return self._marker_pattern.sub(lambda match: match[0] + self._secret, text)

    def escape_json(self, value: Any) -> Any:
        """Escape every string in the JSON `value`, including object keys."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape_json, value))
        return self.escape(value) if isinstance(value, str) else value

    def render(self, messages: ChatMessages) -> str:
        """Apply the chat template to `messages`, with their content escaped."""
        escaped = [
            {"role": message["role"], "content": self.escape(message["content"])}
            for message in messages
        ]
        return str(
            self._hf_tokenizer.apply_chat_template(
                escaped,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
            )
        )

    def encode(self, rendered: str) -> list[int]:
        """Tokenize `rendered`. Each unescaped marker in it becomes a marker token."""
        return self.encode_batch([rendered])[0]

    def encode_batch(self, rendered: list[str]) -> list[list[int]]:
        # Unlike `encode`, the batch call releases the GIL.
        encodings = self._tokenizer.encode_batch_fast(rendered, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def split_at_markers(self, rendered: str) -> list[str]:
        """Split `rendered` before markers, so that the parts tokenize as the whole does."""
        offsets = [match.start() for match in self._boundary_pattern.finditer(rendered, 1)]
        return [rendered[start:stop] for start, stop in itertools.pairwise([0, *offsets, None])]

    def get_token_offsets(self, rendered: str) -> list[tuple[int, int]]:
        """Return the start and stop character offsets of each token of `encode(rendered)`."""
        return list(self._tokenizer.encode(rendered, add_special_tokens=False).offsets)

    def encode_messages(self, messages: ChatMessages) -> list[int]:
        return self.encode(self.render(messages))

    def encode_text(self, text: str) -> list[int]:
        """Tokenize untrusted `text`. The result contains no marker token."""
        return self.encode(self.escape(text))

    def create_stream_decoder(self) -> Callable[[int], str | None]:
        """Return an incremental decoder, which gives None for a token that ends mid-character."""
        return partial(DecodeStream(skip_special_tokens=False).step, self._tokenizer)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))


def _find_boundary_markers(
    markers: Sequence[AddedToken], added_tokens: Sequence[AddedToken]
) -> list[str]:
    """Return the markers whose tokenization neither depends on nor alters the preceding text."""
    if any(token["single_word"] for token in added_tokens):
        return []
    inner_characters = {character for token in added_tokens for character in token["content"][1:]}
    return [
        marker["content"]
        for marker in markers
        if not marker["lstrip"] and marker["content"][0] not in inner_characters
    ]


def _compile_marker_pattern(markers: Sequence[str]) -> re.Pattern[str]:
    """Compile a pattern that matches the first character of any of `markers`.

    A model may have thousands of markers, so they are grouped by their first two characters.
    """
    branches = []
    for prefix, group in itertools.groupby(sorted(markers), lambda marker: marker[:2]):
        suffixes = "|".join(re.escape(marker[2:]) for marker in group)
        branches.append(f"{re.escape(prefix[0])}(?={re.escape(prefix[1:])}(?:{suffixes}))")
    return re.compile("|".join(branches) or "(?!)")
