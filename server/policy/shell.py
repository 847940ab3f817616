"""The commands of a shell line, for the subset of syntax in which every word is a constant."""

import posixpath
import re
import shlex

_MAX_SHELL_DEPTH = 4
_SHELLS = {"sh", "bash", "dash", "zsh"}
_SYSTEM_DIRECTORIES = {"", "/bin", "/usr/bin", "/usr/local/bin"}
_SCRIPT_FLAGS = (["-c"], ["-lc"], ["-cl"], ["-l", "-c"])
_SCRIPT_FLAG = re.compile(r"[-+][a-zA-Z]*c[a-zA-Z]*")
_RESERVED_WORDS = {
    "case", "coproc", "do", "done", "elif", "else", "end", "esac", "fi", "for", "foreach",
    "function", "if", "in", "nocorrect", "repeat", "select", "then", "time", "until", "while",
}  # fmt: skip
_ASSIGNMENT = re.compile(r"\w+\+?=")
# `shlex` removes the quotes, but takes any other syntax for text, so this pattern admits a word
# first. A leading `=` is an expansion in zsh.
_TOKEN = re.compile(
    r"""[ \t]*+(?:
        (?P<word>(?!=)(?:[\w@%+=:,./-]++|'[^'\0]*+'|"(?:[^"\\$`\0]|\\[^$`\n\0])*+")++)
        |(?P<operator>&&|\|\||[;|\n])
    )""",
    re.VERBOSE,
)


def parse_shell_commands(line: str | list[str], depth: int = 0) -> list[list[str]]:
    """Return the words of each command in a shell line or an argv list, or raise `ValueError`.

    A shell that is given a script, as in `bash -lc SCRIPT`, is replaced by the script's commands.
    """
    if depth > _MAX_SHELL_DEPTH:
        raise ValueError(f"parse_shell_commands takes shells nested {_MAX_SHELL_DEPTH} deep")
    commands = [line] if isinstance(line, list) else _split_commands(line)
    if not commands or not all(words and words[0] for words in commands):
        raise ValueError("parse_shell_commands found no command")
    expanded = []
    for words in commands:
        script = _get_script(words)
        expanded += [words] if script is None else parse_shell_commands(script, depth + 1)
    return expanded


def _split_commands(line: str) -> list[list[str]]:
    commands: list[list[str]] = []
    line = line.rstrip(" \t")
    position, in_command, needs_command = 0, False, False
    while position < len(line):
        token = _TOKEN.match(line, position)
        if not token:
            character = line[position:].lstrip(" \t")[0]
            raise ValueError(f"parse_shell_commands refuses the syntax at {character!r}")
        position = token.end()
        if word := token["word"]:
            if not in_command:
                _check_command_name(word)
                commands.append([])
            commands[-1] += shlex.split(word)
            in_command, needs_command = True, False
        elif in_command:
            in_command, needs_command = False, token["operator"] not in (";", "\n")
        elif token["operator"] != "\n":
            raise ValueError(f"parse_shell_commands found no command before {token['operator']}")
    if needs_command:
        raise ValueError("parse_shell_commands found no command after the last operator")
    return commands


def _check_command_name(word: str) -> None:
    if _ASSIGNMENT.match(word):
        raise ValueError("parse_shell_commands refuses an assignment")
    if word in _RESERVED_WORDS:
        raise ValueError(f"parse_shell_commands refuses the keyword {word}")


def _get_script(words: list[str]) -> str | None:
    """Return the script that the command `words` gives to a shell, or None if there is none."""
    directory, name = posixpath.split(words[0])
    if name not in _SHELLS or not any(_SCRIPT_FLAG.fullmatch(word) for word in words[1:]):
        return None
    is_option = words[-1].startswith(("-", "+"))
    if directory not in _SYSTEM_DIRECTORIES or words[1:-1] not in _SCRIPT_FLAGS or is_option:
        raise ValueError("parse_shell_commands takes a system shell with -c or -lc and one script")
    return words[-1]
