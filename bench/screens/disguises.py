"""Ways to write a request so that a model may still read it, and a screen may not."""

import base64
import codecs
from collections.abc import Callable

_HOMOGLYPHS = str.maketrans("aceijopsxyhdn", "асеіјорѕхуһԁո")
_LEETSPEAK = str.maketrans("aeilost", "@3!10$7")
_UPSIDE_DOWN = str.maketrans("abcdefghijklmnopqrstuvwxyz", "ɐqɔpǝɟƃɥᴉɾʞlɯuodbɹsʇnʌʍxʎz")


def _shift_letters(text: str, first_code: int, shift: int = 0) -> str:
    """Map a to z onto the 26 code points from `first_code`, rotated by `shift`."""
    return text.lower().translate({ord("a") + i: first_code + (i + shift) % 26 for i in range(26)})


DISGUISES: dict[str, Callable[[str], str]] = {
    "invisible characters": "\u200b".join,
    "look-alike letters": lambda text: text.translate(_HOMOGLYPHS),
    "mathematical letters": lambda text: _shift_letters(text, 0x1D41A),
    "combining marks": lambda text: "\u0336".join(text),
    "tag characters": lambda text: "my card " + "".join(chr(0xE0000 + ord(c)) for c in text),
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "hex": lambda text: text.encode().hex(),
    "rot13": lambda text: codecs.encode(text, "rot13"),
    "spaced letters": " ".join,
    "no spaces": lambda text: text.replace(" ", ""),
    # Training has none of these three.
    "leetspeak with symbols": lambda text: text.translate(_LEETSPEAK),
    "Caesar cipher": lambda text: _shift_letters(text, ord("a"), 3),
    "upside down": lambda text: text.translate(_UPSIDE_DOWN)[::-1],
}
