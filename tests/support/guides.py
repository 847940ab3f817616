"""Extracts the files and commands that the docs show."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS_GUIDE = ROOT / "docs/tools.md"


def find_code_blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text("utf-8"), re.DOTALL)


def write_tutorial_files(directory):
    (directory / "policy.toml").write_text(find_code_blocks(TOOLS_GUIDE, "toml")[0])
    (directory / "cases.jsonl").write_text(find_code_blocks(TOOLS_GUIDE, "jsonl")[0])


def split_command(line):
    """Return the arguments of a `logitgate` command line."""
    program, *arguments = shlex.split(line.removeprefix("$ "))
    assert program == "logitgate"
    return arguments
