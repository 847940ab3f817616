"""Each kind of host's lines in the start-up banner."""

import json
from dataclasses import dataclass

from logitgate.gate.answer.condition import WITNESS_EQUAL, WITNESS_UNEQUAL
from logitgate.server.hosts.answer import AnswerHost
from logitgate.server.hosts.revise import ReviseHost
from logitgate.server.policy.policy import Policy

_CONDITION_MODES = {
    "optional": "Conditions are optional: any caller can leave one out or write a true one.",
    "required": "A condition is required, and any caller can write a true one.",
    "signed": "Every request needs a signed grant.",
}


@dataclass(frozen=True)
class ExampleRequest:
    """The server details that the banner's example commands need."""

    url: str
    keyless: bool
    audience: str
    model: str | None
    """None for the first host of its kind."""

    def format_curl(self, path: str, body: dict[str, str], condition: str | None = None) -> str:
        key_header = "" if self.keyless else ' -H "Authorization: Bearer $LOGITGATE_API_KEY"'
        condition_header = f" -H 'X-Condition: {condition}'" if condition else ""
        text = json.dumps(body | ({"model": self.model} if self.model else {}))
        return f"  curl -s{key_header} {self.url}{path}{condition_header} -d '{text}'"


def format_answer_banner(host: AnswerHost, policy: Policy, example: ExampleRequest) -> list[str]:
    lines = [f"  {host.certification.summary}", f"  {_CONDITION_MODES[policy.condition]}"]
    if host.config.rule is not None:
        lines.append(f"  Its rule is {host.config.rule}")
    info = host.get_info(policy)
    lines += [f"  The screen {screen.name} is set to {screen.mode}." for screen in info.screens]
    lines += [
        f"  The {kind} {check.name} is set to {check.mode}: {check.action} in "
        f"{', '.join(check.targets)}."
        for kind, checks in (("pattern", info.patterns), ("guard", info.guards))
        for check in checks
    ]
    if host.config.tools is not None:
        lines.append(f"  It has rules for these tools: {', '.join(host.config.tools) or 'none'}.")
    if policy.condition == "signed":
        return [*lines, f"  The audience of its grants is {example.audience}"]
    if info.screens:
        return lines
    body = {"question": "What is 2 + 2?"}
    return lines + [
        example.format_curl("/generate", body, condition)
        for condition in (WITNESS_EQUAL, WITNESS_UNEQUAL)
    ]


def format_revise_banner(host: ReviseHost, policy: Policy, example: ExampleRequest) -> list[str]:
    body = {"source": "What is 6 times 7?", "draft": "6 * 7 = 42\n#### 48"}
    return [example.format_curl("/revise", body)]
