"""The links, commands, options and config keys in the docs exist, and their configs load."""

import re

import pytest
import typer.main
from typer.testing import CliRunner

from logitgate.server.cli import app
from logitgate.server.config import AnswerConfig, Config, ReaderConfig, ReviseConfig
from tests.support.guides import ROOT, find_code_blocks

README = ROOT / "README.md"
GUIDES = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *GUIDES, *sorted(ROOT.glob("gate/weights/*/README.md"))]
CLI = typer.main.get_command(app)


def format_page_id(page):
    return str(page.relative_to(ROOT))


def read_prose(page):
    """Return the page without its code blocks, in which `#` starts a comment."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def find_anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    duplicates = {f"{name}-{index}" for name in anchors for index in range(1, anchors.count(name))}
    return {*anchors, *duplicates}


def find_relative_links(page):
    """Yield the path and the anchor of each link or image that has no URL scheme."""
    for file, anchor in re.findall(r"\]\((?![a-z]+:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        yield (page.parent / file).resolve() if file else page, anchor


def find_broken_links(page):
    return [
        (target.name, anchor)
        for target, anchor in find_relative_links(page)
        if not target.exists() or (anchor and anchor not in find_anchors(target))
    ]


def find_unknown_words(text):
    """Yield each subcommand or option of a `logitgate` command in `text` that the CLI lacks."""
    code = "\n".join(re.findall(r"(?s)```.*?```|`[^`]+`", text))
    for line in re.findall(r"(?m)(?:^|`|\$ |\$\(|bin/)logitgate ([a-z]+[^`\n#|>]*)", code):
        if line.startswith("serve"):  # vLLM parses its flags.
            continue
        command, words = CLI, line.split()
        while words and hasattr(command, "commands") and not words[0].startswith("-"):
            name = words.pop(0)
            if name not in command.commands:
                yield name
                break
            command = command.commands[name]
        options = {name for param in command.params for name in param.opts + param.secondary_opts}
        for word in words:
            if word.startswith("--") and word.partition("=")[0] not in {*options, "--help"}:
                yield word


@pytest.mark.parametrize("page", PAGES, ids=format_page_id)
def test_every_relative_link_has_its_file_and_anchor(page):
    assert find_broken_links(page) == []


def test_a_missing_file_or_anchor_is_found_and_a_comment_is_no_heading(tmp_path):
    page = tmp_path / "page.md"
    links = "[a](#the-title) [b](page.md#comment) ![c](missing.png) [d](https://example.com/#e)"
    page.write_text(f"# The `title`\n\n```sh\n# comment\n```\n\n{links}")
    assert find_broken_links(page) == [("page.md", "comment"), ("missing.png", "")]


def test_every_guide_is_reachable_from_the_readme():
    visited, pending = set(), [README]
    while pending:
        page = pending.pop()
        if page in PAGES and page not in visited:
            visited.add(page)
            pending.extend(target for target, _ in find_relative_links(page))
    assert [guide.name for guide in GUIDES if guide not in visited] == []


@pytest.mark.parametrize("page", [README, *GUIDES], ids=format_page_id)
def test_every_command_and_option_exists(page):
    assert list(find_unknown_words(page.read_text("utf-8"))) == []


def test_an_unknown_command_or_option_is_found():
    text = "logitgate has `logitgate log --refusals --nope`.\n```\n$ logitgate policy missing\n```"
    assert list(find_unknown_words(text)) == ["--nope", "missing"]


def test_every_example_that_defines_a_host_passes_config_check(tmp_path):
    blocks = [block for page in (README, *GUIDES) for block in find_code_blocks(page, "toml")]
    examples = [block for block in blocks if "kind =" in block]
    assert len(examples) >= 5
    config = tmp_path / "config.toml"
    for example in examples:
        config.write_text(example, "utf-8")
        options = [] if "model =" in example else ["--drop-in", "--tool-parser", "hermes"]
        result = CliRunner().invoke(app, ["config", "check", str(config), "--no-secrets", *options])
        assert result.exit_code == 0, (example, result.exception)


@pytest.mark.parametrize("section", [Config, AnswerConfig, ReviseConfig, ReaderConfig])
def test_the_configuration_page_names_every_key(section):
    text = (ROOT / "docs/configuration.md").read_text("utf-8")
    documented = set(re.findall(r"[`\[](\w+)", text))
    assert section.model_fields.keys() - documented == set()
