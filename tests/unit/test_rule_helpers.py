"""The helpers of rules, against the programs that read the same values."""

import email.policy
import email.utils
import json
import os
import subprocess
from contextlib import suppress

import httpx
import pytest
import urllib3
from hypothesis import given, settings
from hypothesis import strategies as st

from logitgate.server.policy.helpers import get_email_domain, get_url_host, is_subpath
from logitgate.server.policy.rules import Rule
from logitgate.server.policy.shell import parse_shell_commands
from tests.support.servers import require_program

SEEDED = settings(derandomize=True, deadline=None, max_examples=400)


def join_pieces(common, rare=(), max_size=4):
    """Strings that are mostly valid, so that many reach the comparison."""
    pieces = st.sampled_from([*common * (1 + 3 * len(rare) // len(common)), *rare])
    return st.lists(pieces, min_size=1, max_size=max_size).map("".join)


def collect_accepted(helper, strategy):
    """Return the generated inputs that `helper` accepts, with its results."""
    accepted = {}

    @SEEDED
    @given(strategy)
    def check_text(text):
        with suppress(ValueError):
            accepted[text] = helper(text)

    check_text()
    assert len(accepted) >= 40
    return accepted


def test_a_rule_can_call_each_helper():
    rule = Rule(
        'get_email_domain("Ann@Acme.COM") == "acme.com" && is_subpath("/a/b", "/a")'
        ' && get_url_host("HTTPS://Docs.Acme.com:8443/a?b=c@d") == "docs.acme.com"'
        ' && parse_shell_commands(["bash", "-lc", "ls -l | wc"]) == [["ls", "-l"], ["wc"]]'
    )
    assert rule.evaluate({}) is None


@pytest.mark.parametrize(
    ("helper", "value"),
    [
        *(("get_email_domain", text) for text in (
            "eve@evil.com, a@acme.com", "Ann <a@acme.com>", "a@acme.com ", "a@acme.com\n", "a",
            "eve%evil.com@acme.com", "evil.com!eve@acme.com", '"e@evil.com"@acme.com', "@acme.com",
            "a@acme.com.", "a@[10.0.0.1]", "a@\u212acme.com", "=?utf-8?q?e?=@acme.com", ["a@b.c"],
        )),
        *(("get_url_host", text) for text in (
            "acme.com", "//acme.com", "ftp://acme.com", "https://acme.com@evil.com", "https:///a",
            "https://evil.com\\@acme.com", "https://acme.com /", "https://ac\tme.com", "http://a.b.",
            "http://0x7f.1", "http://2130706433", "http://127.0.0.01", "http://[0:0::1]", 5,
            "http://%61cme.com", "http://acme。com", "http://a:99999", "http:acme.com",
        )),
        *(("parse_shell_commands", line) for line in (
            "", " \n", "ls $(id)", "ls `id`", 'ls "$HOME"', "ls *", "ls a?", "ls [ab]", "ls {a,b}",
            "ls ~", "A=1 ls", "ls > a", "ls < a", "ls & id", "ls |& id", "(ls)", "ls # a", "ls &&",
            "; ls", "ls ;; id", "ls 'a", "ls \\\nid", "! ls", "if ls; then id; fi", "''", "ls\rid",
            "sh -c 'ls $(id)'", "./sh -c ls", "bash -c ls extra", "bash -O extglob -c ls", [],
            ["sh", "-c"], ["ls", 1], None,
        )),
    ],
    ids=ascii,
)  # fmt: skip
def test_an_ambiguous_value_denies_whichever_way_the_rule_compares(helper, value):
    for operator in ("==", "!="):
        denial = Rule(f"{helper}(claims.a) {operator} claims.b").evaluate(
            {"claims": {"a": value, "b": "other"}}
        )
        assert denial.reason in ("failed:error", "failed:type")


def test_an_accepted_address_is_one_address_with_that_domain_to_mail_parsers():
    part = join_pieces(["a", "B", "x.y", "-", "1"], [*' ,;:<>()"\\@%!.+\n[]', "=?", "é"], 3)
    addresses = st.tuples(part, part).map("@".join)
    for text, domain in collect_accepted(get_email_domain, addresses).items():
        ((_, address),) = email.utils.getaddresses([text])
        (parsed,) = email.policy.default.header_factory("To", text).addresses
        assert address.rpartition("@")[2].lower() == parsed.domain.lower() == domain


def test_an_accepted_url_has_that_host_to_url_parsers():
    hosts = join_pieces(["a", "B.c", "x-y", "10.0.0.1"], [*"@:\\#?/.% \t1", "0x", "[::1]", ":80"])
    schemes = st.sampled_from(["http://", "HTTPS://", "https://", "http:/", "http:///"])
    urls = st.tuples(schemes, hosts, st.sampled_from(["", "/@a", "?@a", "#@a"])).map("".join)
    accepted = collect_accepted(get_url_host, urls)
    for url, host in accepted.items():
        assert httpx.URL(url).host == urllib3.util.parse_url(url).host.strip("[]") == host
    # Node.js has the WHATWG parser, as browsers do.
    script = "console.log(JSON.stringify(process.argv.slice(1).map(u => new URL(u).hostname)))"
    output = subprocess.check_output([require_program("node"), "-e", script, *accepted])
    assert [host.strip("[]") for host in json.loads(output)] == list(accepted.values())


@SEEDED
@given(join_pieces(["/a", "/ab", "/..", "/.", "/"], max_size=7), st.sampled_from(["", "/", "/."]))
def test_a_subpath_is_one_to_the_operating_system(rest, suffix):
    directory = "/nonexistent/a"
    resolved = os.path.realpath(directory + rest)
    expected = os.path.commonpath([resolved, directory]) == directory
    assert is_subpath(directory + rest, directory + suffix) == expected
    assert not is_subpath(directory[1:] + rest, directory)


def test_is_subpath_resolves_a_doubled_root_and_refuses_a_backslash():
    assert is_subpath("//etc/passwd", "/etc")
    with pytest.raises(ValueError, match="backslash"):
        is_subpath("/work/..\\etc", "/work")


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_an_accepted_line_runs_exactly_those_commands_in_a_shell(shell, tmp_path):
    # The only program on the PATH logs its words, and fails if its first argument is `fail`.
    recorder = tmp_path / "record"
    recorder.write_text(
        '#!/bin/sh\nprintf \'%s\\0\' record "$@" END > "$LOG/$$"\n[ "$1" != fail ]\n'
    )
    recorder.chmod(0o755)
    words = join_pieces(
        [" a", " -b=c", "é", " 'x $y;\n'", ' "p \\" \\\\ \\n|"', "''", " ", "\t", ",%@:"],
        [*"'\"\\$`*?~#!{}()=;|&", "$A", "\\\n"],
    )
    separators = ["; record ", " && record ", "|record ", "\nrecord ", " &&\n record "]
    separators.append("; record fail || record ")
    tails = st.lists(st.tuples(st.sampled_from(separators), words).map("".join), max_size=2)
    lines = st.builds(lambda first, rest: f"record {first}{''.join(rest)}", words, tails)
    accepted = collect_accepted(parse_shell_commands, lines)
    compared_count = 0
    for index, (line, commands) in enumerate(accepted.items()):
        if any(command[0] != "record" for command in commands):
            continue
        log = tmp_path / str(index)
        log.mkdir()
        environment = {"PATH": str(tmp_path), "LOG": str(log)}
        subprocess.run([require_program(shell), "-c", line], env=environment, cwd=log, check=True)
        executed = [file.read_text().split("\0")[:-2] for file in log.iterdir()]
        assert sorted(executed) == sorted(commands), line
        assert parse_shell_commands([shell, "-c", line]) == commands
        compared_count += 1
    assert compared_count >= 40
