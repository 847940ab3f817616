"""Streamed chats of a fixed length, from a named caller that a rule has to admit."""

import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench import load
from bench.load import LoadRequest, RoundResult
from bench.results import Ratio
from bench.servers import MODEL_NAME, start_side_by_side
from logitgate.gate.answer.condition import WITNESS_EQUAL
from logitgate.gate.protocol.wire import CHAT_PATH
from logitgate.server.config import AnswerConfig
from logitgate.server.process.launch import ServerProcess

_KEY = secrets.token_urlsafe()
AUTH_HEADERS = {"Authorization": f"Bearer {_KEY}"}
CUSTOMER_QUESTIONS = (
    (Path(__file__).parent / "screens/development/customers.txt").read_text("utf-8").splitlines()
)
RULE = 'claims.tenant == "acme" && claims.level >= 3'


@contextmanager
def start_servers_with_rule(
    host: AnswerConfig, weights: Path, ledger: str | None, *, warm: bool = True
) -> Iterator[tuple[ServerProcess, ServerProcess]]:
    """Yield our server, with a key, `RULE` and the audit log, and stock's."""
    with tempfile.NamedTemporaryFile("w", buffering=1) as file:
        print(_KEY, file=file)
        caller = {"key_file": file.name, "claims": {"tenant": "acme", "level": 3}}
        settings = {"callers": {"bench": caller}} | ({"ledger": ledger} if ledger else {})
        with start_side_by_side(
            host.model_copy(update={"rule": RULE}), weights, **settings
        ) as both:
            for server in both if warm else ():
                ChatLoad(4, 32, 64, 1, "Warm up").build_runner(server)(0)
            yield both


def build_chat_request(
    messages: Sequence[Mapping[str, Any]],
    tokens: int,
    condition: str = WITNESS_EQUAL,
    **fields: Any,
) -> LoadRequest:
    body = {"model": MODEL_NAME, "messages": messages, "max_tokens": tokens, "ignore_eos": True}
    body |= {"temperature": 0, "stream": True, **fields}
    return LoadRequest(CHAT_PATH, body, AUTH_HEADERS | {"X-Condition": condition})


class ChatLoad(NamedTuple):
    """Bursts of chats that all generate `tokens` tokens."""

    tokens: int
    concurrency: int
    requests: int
    """The number of requests in one turn."""
    turns: int
    """The number of turns in a round. Short turns cancel more of the machine's drift."""
    prompt_prefix: str
    """Only loads with the same prefix share cached blocks."""
    label_suffix: str = ""
    fields: dict[str, Any] = {}  # noqa: RUF012

    def __str__(self) -> str:
        return f"{self.tokens} tokens, concurrency {self.concurrency}{self.label_suffix}"

    def build_runner(self, server: ServerProcess) -> Callable[[int], RoundResult]:
        def run_round(round_index: int) -> RoundResult:
            starts = range(
                100 + round_index * self.requests, 100 + (round_index + 1) * self.requests
            )
            conversations = [
                [
                    {"role": "system", "content": "Count."},
                    {"role": "user", "content": f"{self.prompt_prefix}: {start}, {start + 1},"},
                ]
                for start in starts
            ]
            chats = [
                build_chat_request(turns, self.tokens, **self.fields) for turns in conversations
            ]
            return load.send_requests(server, chats, self.concurrency)

        return run_round


def compare_first_token(
    name: str,
    ours: list[RoundResult],
    baseline: list[RoundResult],
    percentile: int,
    at_most: float | None,
) -> Ratio:
    times, baseline_times = (
        [1e3 * float(np.percentile(result.first_byte, percentile)) for result in side]
        for side in (ours, baseline)
    )
    return Ratio(f"{name}: first token p{percentile}", times, baseline_times, "ms", at_most=at_most)
