"""The flags of the 144 recipes with tools that vLLM publishes, each with a tool rule."""

import json
import re
from pathlib import Path

import pytest
from vllm.parser import ParserManager

from logitgate.server.api.tool_syntaxes import SYNTAX_BUILDERS, check_tool_parser
from logitgate.server.config import AnswerConfig
from logitgate.server.engine import flags
from logitgate.server.errors import ConfigError
from logitgate.server.process.source import ConfigSource
from tests.support.servers import ROOT, write_config

RECIPES = list(map(json.loads, (Path(__file__).parent / "recipes.jsonl").read_text().splitlines()))
MIN_PASSING_COUNT = 105


def find_refusal(recipe, policy_path, capsys):
    """Return why the recipe stops the start before its model is loaded, or None."""
    try:
        arguments = [recipe["model"], *recipe["flags"]]
        config = ConfigSource.from_arguments([policy_path], arguments, {}).load_config()
        ((name, host),) = config.hosts.items()
        assert host.tools
        check_tool_parser(name, host)
        ParserManager.get_parser(host.tool_parser, host.reasoning_parser, enable_auto_tools=True)
    except (ConfigError, TypeError) as error:
        return str(error)
    except SystemExit:
        # As in `vllm serve`, argparse reports a flag that this version of vLLM does not have.
        return capsys.readouterr().err.splitlines()[-1]
    return None


def test_most_recipes_pass_and_each_other_is_refused_by_name(tmp_path, monkeypatch, capsys):
    parser = flags.create_parser()
    monkeypatch.setattr(flags, "create_parser", lambda: parser)
    monkeypatch.setattr("logitgate.server.process.source.import_vllm", lambda: None)
    policy_path = write_config(tmp_path, hosts={"a": {"kind": "answer", "tools": {"find": "true"}}})
    monkeypatch.chdir(tmp_path)
    for path in {Path(word) for recipe in RECIPES for word in recipe["flags"] if ".jinja" in word}:
        # These recipes tell the user to download a chat template.
        assert not path.is_absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{{ messages }}")
    refusals = [(recipe, find_refusal(recipe, policy_path, capsys)) for recipe in RECIPES]
    assert len(refusals) == 144
    assert sum(refusal is None for _, refusal in refusals) >= MIN_PASSING_COUNT
    for recipe, refusal in refusals:
        named = re.findall(r"""--[\w-]+|(?<=["'])\w+(?=["'])""", refusal or "")
        assert refusal is None or set(named) & set(recipe["flags"]), refusal


@pytest.mark.parametrize("rules", ["tools", "shadow_tools"])
@pytest.mark.parametrize(
    ("parsers", "cause"),
    [
        ({}, "has no tool_parser"),
        ({"tool_parser": "xlam"}, 'whether "xlam" repairs or drops a call'),
        ({"tool_parser": "hermes", "reasoning_parser": "kimi_k3"}, 'reasoning_parser "kimi_k3"'),
    ],
)
def test_tool_rules_are_refused_with_a_parser_that_cannot_be_verified(rules, parsers, cause):
    check_tool_parser("a", AnswerConfig(kind="answer", model="m", **parsers))
    host = AnswerConfig(kind="answer", model="m", **parsers, **{rules: {"find": "true"}})
    with pytest.raises(ConfigError, match=f"hosts.a: .*{cause}"):
        check_tool_parser("a", host)


def test_the_docs_list_every_supported_parser():
    rows = re.findall(
        r"^\| [^|]+ \| (`(?!tool_parser)[^|]+) \|", (ROOT / "docs/models.md").read_text(), re.M
    )
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == SYNTAX_BUILDERS.keys()
