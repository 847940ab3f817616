"""The registry of host kinds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from logitgate.gate.protocol import wire
from logitgate.server.hosts import banner
from logitgate.server.hosts.answer import AnswerHost
from logitgate.server.hosts.host import Host
from logitgate.server.hosts.revise import ReviseHost
from logitgate.server.policy.policy import Policy


@dataclass(frozen=True)
class HostKind:
    """The implementation of one value of a host's `kind`."""

    host_class: Callable[..., Host]
    format_banner: Callable[[Any, Policy, banner.ExampleRequest], list[str]]
    """Returns the host's lines in the start-up banner."""


HOST_KINDS: dict[wire.HostKindName, HostKind] = {
    "answer": HostKind(AnswerHost, banner.format_answer_banner),
    "revise": HostKind(ReviseHost, banner.format_revise_banner),
}
