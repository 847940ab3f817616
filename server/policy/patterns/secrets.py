"""The forms of keys and tokens that the `secret` detector knows.

Each is a pair of RE2 regexes: a short prefix, and the rest.
"""

_BASE62 = "[A-Za-z0-9]"
_BASE64 = "[A-Za-z0-9+/]"
_BASE64URL = "[A-Za-z0-9_-]"
_KEY_LABEL = "[A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----"

DISTINCT_FORMS = {
    # The header alone is no secret. A key that has no footer is masked to the end of the text.
    "private key": (
        "-----BEGIN ",
        rf"{_KEY_LABEL}(?s:.{{0,200}}?){_BASE64}{{16}}(?s:.*?)(?:-----END {_KEY_LABEL}|\z)",
    ),
    "age": ("AGE-", "SECRET-KEY-1[A-Z0-9]{58,}"),
    "Anthropic, OpenAI": ("sk-", f"(?:ant|proj|svcacct|admin|or-v1)-{_BASE64URL}{{20,}}"),
    "DigitalOcean": ("do[opr]_", "v1_[a-f0-9]{64,}"),
    "GitHub": ("gh[pousr]_", f"{_BASE62}{{30,}}"),
    "GitHub, fine-grained": ("github_", "pat_[A-Za-z0-9_]{22,}"),
    "GitLab": ("gl(?:pat|dt|rt|ptt)-", rf"{_BASE64URL}{{20,}}(?:\.[0-9a-z]+)*"),
    "Google OAuth client": ("GOCSPX-", f"{_BASE64URL}{{28,}}"),
    "Google OAuth token": (r"ya29\.", f"[A-Za-z0-9_.-]{{30,}}{_BASE64URL}"),
    "JWT": ("eyJ", rf"{_BASE64URL}{{8,}}\.eyJ{_BASE64URL}{{8,}}\.{_BASE64URL}{{8,}}"),
    "PyPI": ("pypi-", f"AgE{_BASE64URL}{{50,}}"),
    "SendGrid": (r"SG\.", rf"{_BASE64URL}{{22}}\.{_BASE64URL}{{43,}}"),
    "Shopify": ("shp", "(?:at|ca|pa|ss)_[a-fA-F0-9]{32,}"),
    "Slack": ("(?:xox[abeprs]|xapp)-", "[0-9]+-[A-Za-z0-9-]{10,}"),
    "Slack webhook": (r"hooks\.", rf"slack\.com/services/T\w+/B\w+/{_BASE62}{{20,}}"),
    "Stripe": ("[sr]k_", f"(?:live|test)_{_BASE62}{{16,}}"),
    "Stripe webhook": ("whsec_", f"{_BASE64}{{32,}}"),
}
"""These are found wherever they begin."""

WORD_FORMS = {
    "AWS access key id": ("(?:AKIA|ASIA)", "[A-Z0-9]{16,}"),
    "Google API": ("AIza", f"{_BASE64URL}{{35,}}"),
    "Groq, Hugging Face, npm, xAI": ("(?:gsk_|hf_|npm_|xai-)", f"{_BASE62}{{30,}}"),
    "OpenAI and compatible APIs": ("sk-", f"{_BASE62}{{20,}}{_BASE64URL}*"),
}
"""These must begin a word, because their prefixes also occur in identifiers and in base64."""

NAMED_FORMS = {
    "AWS secret access key": (
        r"""(?i:secret_?access_?key)\\?["']? ?[:=] ?\\?["']?""",
        f"{_BASE64}{{40,}}",
    ),
    "Azure storage": ("AccountKey=", f"{_BASE64}{{86}}=="),
}
"""The prefix of these is the name of a setting, which is not masked."""
