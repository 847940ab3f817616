"""Input files and scripted replies for the tests of `eval` and `log`."""

import json


def write_jsonl(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def format_call(name, **arguments):
    """Return a tool call in the syntax of the `hermes` parser."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
