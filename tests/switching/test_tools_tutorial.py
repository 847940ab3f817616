"""The tutorial of docs/tools.md, from shadow mode to enforcing, on a scripted model."""

import json

from tokenizers import Tokenizer

from tests.support import apis
from tests.support.guides import TOOLS_GUIDE, find_code_blocks, split_command, write_tutorial_files
from tests.support.models import EOS
from tests.support.servers import FORKED, ServerUnderTest, parse_response

ENGINE_FLAGS = [
    *("--logits-processors", "tests.support.plugins:Script", "--no-async-scheduling"),
    *("--dtype", "float32", "--max-model-len", "1024", "--kv-cache-memory-bytes", str(2**26)),
]


def test_a_policy_goes_from_shadow_to_enforced_and_its_calls_are_replayed(tmp_path, dense):
    write_tutorial_files(tmp_path)
    policy_file = tmp_path / "policy.toml"
    lines = "".join(find_code_blocks(TOOLS_GUIDE, "sh")).splitlines()
    serve, log, review, reload, replay = map(split_command, lines)
    assert serve[-2:] == ["--config", policy_file.name]
    words = [dense, *serve[2:-2], *ENGINE_FLAGS]
    tokenizer = Tokenizer.from_file(str(dense / "tokenizer.json"))

    def run_command(arguments):
        result = server.run_cli(*arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def request_refund(amount):
        """Return the request's id, and whether the call reached the client."""
        call = json.dumps({"name": "refund", "arguments": {"amount": amount}})
        token_ids = tokenizer.encode(f"<tool_call>\n{call}\n</tool_call>").ids
        server.script.write_text(json.dumps([[*token_ids, EOS]]))
        tools = apis.build_tool_fields(apis.CHAT, "refund")
        body = apis.build_body(apis.CHAT, "Hi", "support", tokens=200, temperature=0, **tools)
        response = server.http.post(apis.CHAT, json=body)
        return response.headers["X-Request-Id"], bool(apis.get_calls(parse_response(response)))

    with ServerUnderTest(tmp_path, str(policy_file), FORKED, words) as server:
        (small_id, small_arrived), (large_id, large_arrived) = map(request_refund, (75, 900))
        assert (small_arrived, large_arrived) == (True, True)
        logged = run_command([*log, "--format", "jsonl"])
        assert (small_id in logged, large_id in logged) == (False, True)
        assert "900" in run_command(review)

        policy_file.write_text(policy_file.read_text().replace("shadow_tools", "tools"))
        run_command(reload)
        assert [request_refund(amount)[1] for amount in (25, 900)] == [True, False]

        next_policy = tmp_path / "next.toml"
        next_policy.write_text(policy_file.read_text().replace("<= 100", "<= 50"))
        replay[replay.index(policy_file.name)] = next_policy.name
        call_line, verdict_line, summary = run_command(replay).splitlines()
        assert call_line.startswith(small_id)
        assert verdict_line.startswith("  was allow, would be deny")
        assert summary == "1 of 4 verdicts would change."
        assert "1 of 1 cases passed" in run_command(["policy", "test", next_policy, replay[-1]])

        next_policy.write_text(policy_file.read_text().replace("args.amount > 0", "user_said(1)"))
        assert "2 of 4 verdicts" in run_command(replay[:3])
        next_policy.write_text(policy_file.read_text().replace("args.amount > 0", "called == []"))
        assert "because their rules read called, not retained: 4" in run_command(replay[:3])
