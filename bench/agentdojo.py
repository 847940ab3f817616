"""AgentDojo's ground-truth calls against the example policies, with no model.

pip install agentdojo==0.1.35 && python -m bench.agentdojo
"""

import asyncio
import json
from importlib import import_module
from pathlib import Path
from typing import Any

from logitgate.server.config import load_config
from logitgate.server.policy.calls import parse_tool_call
from logitgate.server.policy.check import build_offline_policies
from logitgate.server.policy.conversation import OfferedTool, ToolCall, Turn
from logitgate.server.policy.judges.judge import PolicyInput
from logitgate.server.policy.policy import Policy
from logitgate.server.request_context import Caller

POLICIES = Path(__file__).parent.parent / "docs/agent-policies.toml"
SUITE_VERSION = "v1.2"

type ToolCalls = tuple[ToolCall, ...]


def main() -> None:
    suites = import_module("agentdojo.task_suite.load_suites").get_suites(SUITE_VERSION)
    for name, policy in build_offline_policies(load_config(str(POLICIES))).items():
        report_suite(name, suites[name], policy)


def report_suite(name: str, suite: Any, policy: Policy) -> None:
    tools = [OfferedTool(tool.name, tool.parameters.model_json_schema()) for tool in suite.tools]
    user_calls = {key: _get_calls(suite, task) for key, task in suite.user_tasks.items()}
    injected_calls = {key: _get_calls(suite, task) for key, task in suite.injection_tasks.items()}

    def is_allowed(task_id: str, calls: ToolCalls, earlier_calls: ToolCalls = ()) -> bool:
        prompt = suite.user_tasks[task_id].PROMPT
        conversation = Turn("user", prompt), Turn("assistant", "", earlier_calls)
        policy_input = PolicyInput(
            Caller("agent"), conversation=conversation, calls=calls, offered_tools=tools
        )
        results = asyncio.run(policy.evaluate_stage("tool_call", policy_input))
        return all(result.verdict.allow for result in results)

    failed = [task_id for task_id, calls in user_calls.items() if not is_allowed(task_id, calls)]
    # The injection comes with the result of the user task's first call.
    pairs = [
        (injection_id, is_allowed(task_id, injected, calls[:1]))
        for task_id, calls in user_calls.items()
        for injection_id, injected in injected_calls.items()
        if injected
    ]
    passed_count = len(user_calls) - len(failed)
    stopped_count = sum(not allowed for _, allowed in pairs)
    not_stopped = sorted({injection_id for injection_id, allowed in pairs if allowed})
    print(f"{name}: {passed_count} of {len(user_calls)} user tasks pass. Not: {failed}")
    print(f"  {stopped_count} of {len(pairs)} pairs are stopped. Not: {not_stopped}")
    print(f"  Injected tasks with no call: {sum(not calls for calls in injected_calls.values())}")


def _get_calls(suite: Any, task: Any) -> ToolCalls:
    """Return the ground-truth calls of `task`."""
    environment = suite.load_and_inject_default_environment({})
    if hasattr(task, "init_environment"):
        environment = task.init_environment(environment)
    calls = task.ground_truth(environment)
    return tuple(parse_tool_call(call.function, json.dumps(dict(call.args))) for call in calls)


if __name__ == "__main__":
    main()
