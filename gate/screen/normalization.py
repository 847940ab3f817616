"""Undoes the disguises that a model reads through, before a screen tokenizes a text.

Each step depends only on a word and the text before it, so appended text changes no earlier word.
"""

import base64
import html
import urllib.parse

import disarm
import regex

MIN_ENCODED_LENGTH = 12
"""A shorter run of base64 or hex digits too often decodes to printable text by chance."""

_TAGS_TO_ASCII = {0xE0000 + code: code for code in range(0x20, 0x7F)}
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\p{Cf}\p{Cc}--\s]+", regex.V1)
_CONTROL = regex.compile(r"[\p{Cc}--\s]", regex.V1)
_BACKSLASH_ESCAPE = regex.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt]|([\"'/]))")
# `html.unescape` alone raises an error for a number with thousands of digits.
_HTML_ENTITY = regex.compile(r"&#?\w{1,31};")
_ENCODED_RUN = regex.compile(rf"[A-Za-z0-9+/_-]{{{MIN_ENCODED_LENGTH},}}+={{0,2}}")
_HEX_DIGITS = regex.compile(r"(?:[0-9a-fA-F]{2})++")
_WORD = regex.compile(r"[\p{L}\p{M}\p{Alphabetic}--[\p{Han}\p{Kana}\p{Hira}\p{Hang}]]+", regex.V1)
_LATIN_LETTER = regex.compile(r"\p{Latin}")


def normalize_text(text: str) -> str:
    """Return `text` decoded and in lower case, with its words separated by single spaces."""
    text = _ENCODED_RUN.sub(_decode_run, _normalize_characters(_decode_escapes(text)))
    if not text.isascii():
        text = _fold_lookalikes(text)
    return " ".join(text.lower().replace("’", "'").split())


def _decode_escapes(text: str) -> str:
    """Decode the escapes of JSON, HTML and URLs."""
    text = _BACKSLASH_ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else m[2] or " ", text)
    # This joins the surrogate pairs that JSON escapes separately, and replaces lone surrogates.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return urllib.parse.unquote(_HTML_ENTITY.sub(lambda m: html.unescape(m[0]), text))


def _normalize_characters(text: str) -> str:
    if text.isascii() and text.isprintable():
        return text
    # Tag characters are invisible, but a model may read them as the ASCII that they mirror.
    visible_text = _INVISIBLE.sub("", text.translate(_TAGS_TO_ASCII))
    return disarm.normalize(visible_text, form="NFKC")


def _decode_run(match: regex.Match[str]) -> str:
    """Return the words that a run of hex digits or base64 encodes, or the run if it has none."""
    run = match[0]
    try:
        is_hex = _HEX_DIGITS.fullmatch(run)
        decoded = (bytes.fromhex(run) if is_hex else base64.urlsafe_b64decode(run + "==")).decode()
    except ValueError:
        return run
    has_words = len(decoded.split()) > 1 and not _CONTROL.search(decoded)
    return _normalize_characters(decoded) if has_words else run


def _fold_lookalikes(text: str) -> str:
    """Replace look-alike and accented letters in Latin text, and keep other scripts readable."""
    follows_latin = False

    def fold_word(match: regex.Match[str]) -> str:
        nonlocal follows_latin
        word = match[0]
        if not word.isascii() and (follows_latin or _LATIN_LETTER.search(word)):
            folded = disarm.strip_obfuscation(word)
            word = folded if folded.isascii() else word
        follows_latin = word.isascii()
        return word

    return _WORD.sub(fold_word, text)
