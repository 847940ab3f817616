"""The `tokenizers` form of a Transformers tokenizer, which escaping markers requires."""

import json
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import TikTokenConverter

from logitgate.gate.errors import ArtifactError

if TYPE_CHECKING:
    import tiktoken

_PROBE_TEXT = "It's  12,345.6 km\r\n\tto the café (東京) 🎉.\n\n"


def export_tokenizer_spec(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Return the contents of a `tokenizer.json` that is equivalent to `tokenizer`."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return dict(json.loads(tokenizer.backend_tokenizer.to_str()))
    return dict(json.loads(_convert_tiktoken(tokenizer).to_str()))


def _convert_tiktoken(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """Convert a remote-code tokenizer that wraps a `tiktoken.Encoding`, as Kimi's does."""
    import tiktoken

    class_name = type(tokenizer).__name__
    encodings = [item for item in vars(tokenizer).values() if isinstance(item, tiktoken.Encoding)]
    if len(encodings) != 1:
        raise ArtifactError(
            f"The tokenizer {class_name} is built on neither `tokenizers` nor `tiktoken`, so chat "
            "markers in a user's text cannot be escaped."
        )
    converted: Tokenizer = _EncodingConverter(encodings[0]).converted()
    for text in (_PROBE_TEXT, *encodings[0].special_tokens_set):
        expected_ids = tokenizer.encode(text, add_special_tokens=False)
        if converted.encode(text, add_special_tokens=False).ids != expected_ids:
            raise ArtifactError(
                f"The tokenizer {class_name} and its `tiktoken` encoding tokenize {text!r} "
                "differently, so it cannot be converted."
            )
    return converted


class _EncodingConverter(TikTokenConverter):  # type: ignore[misc]
    """Transformers' converter, reading an encoding in memory and keeping its special token ids."""

    def __init__(self, encoding: "tiktoken.Encoding") -> None:
        super().__init__(pattern=encoding._pat_str, extra_special_tokens=encoding._special_tokens)
        self._encoding = encoding

    def load_tiktoken_bpe(self, _path: None) -> dict[bytes, int]:
        return self._encoding._mergeable_ranks

    def extract_vocab_merges_from_model(
        self, path: None
    ) -> tuple[dict[str, int], list[tuple[str, str]]]:
        vocabulary, merges = super().extract_vocab_merges_from_model(path)
        return vocabulary | self._encoding._special_tokens, merges
