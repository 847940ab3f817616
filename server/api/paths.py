"""The routes that are compatible with `vllm serve`. Importing this module does not import vLLM."""

from logitgate.gate.protocol import wire

GENERATION_PATHS = (wire.CHAT_PATH, wire.COMPLETIONS_PATH, wire.RESPONSES_PATH, wire.MESSAGES_PATH)
TOKEN_PATHS = (wire.TOKENIZE_PATH, wire.DETOKENIZE_PATH, wire.COUNT_PATH)
"""Those that run no model."""
