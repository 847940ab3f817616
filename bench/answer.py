"""The answer host against stock vLLM and a Transformers loop."""

import itertools
import time
from collections.abc import Callable, Iterator

import torch

from bench import load
from bench.chats import (
    AUTH_HEADERS,
    ChatLoad,
    build_chat_request,
    compare_first_token,
    start_servers_with_rule,
)
from bench.load import LoadRequest, RoundResult, compare_throughput
from bench.results import Ratio
from bench.servers import load_preset_host
from logitgate.clients.evaluation.dataset import read_cases
from logitgate.clients.qualify.bank import CANDIDATES_PATH
from logitgate.gate.answer.condition import WITNESS_EQUAL, WITNESS_UNEQUAL
from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.reference import ReferenceModel
from logitgate.server.config import AnswerConfig
from logitgate.server.process.launch import ServerProcess

QUESTIONS = [case.request["question"] for case in read_cases(CANDIDATES_PATH, {})]
# `minItems` exceeds `max_tokens`, so that both sides write the same number of tokens.
_SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 32}
_JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "numbers", "schema": _SCHEMA}}

ALLOWED_LOADS = [
    ChatLoad(4, 1, 8, 5, "Go on to 999"),
    ChatLoad(4, 1, 8, 5, "Go on to 999", ", cached prompts"),
    ChatLoad(4, 32, 64, 3, "Go on to 998"),
    ChatLoad(128, 1, 1, 3, "Go on to 997"),
    ChatLoad(128, 32, 32, 2, "Go on to 996"),
    ChatLoad(16, 32, 32, 3, "Go on to 995", ", JSON schema", {"response_format": _JSON_FORMAT}),
]


def run_benchmark(model: str, rounds: int, ledger: str | None) -> Iterator[Ratio]:
    host = load_preset_host("answer").model_copy(update={"model": model, "revision": None})
    checkpoint = Checkpoint.fetch(model)
    with start_servers_with_rule(host, checkpoint.directory, ledger) as (ours, stock):
        for server in (ours, stock):
            ALLOWED_LOADS[-1]._replace(requests=1).build_runner(server)(-1)  # Compiles the schema.
        for chat_load in ALLOWED_LOADS:
            sides = load.alternate_rounds(
                rounds * chat_load.turns,
                chat_load.build_runner(ours),
                chat_load.build_runner(stock),
            )
            yield compare_throughput(f"Allowed, {chat_load}", *sides, 0.98)
            yield compare_first_token(f"Allowed, {chat_load}", *sides, 50, 1.05)
            yield compare_first_token(f"Allowed, {chat_load}", *sides, 99, 1.10)

        def build_denied_runner(server: ServerProcess, tokens: int) -> Callable[[int], RoundResult]:
            def build_requests(round_index: int) -> list[LoadRequest]:
                return [
                    build_chat_request(host.build_messages(question), tokens, WITNESS_UNEQUAL)
                    for question in _select_questions(round_index)
                ]

            load.send_requests(server, build_requests(0)[:1], 1)
            return lambda round_index: load.send_requests(server, build_requests(round_index), 32)

        sides = load.alternate_rounds(
            2 * rounds, build_denied_runner(ours, 4), build_denied_runner(stock, 1)
        )
        yield compare_throughput("Denied, concurrency 32", *sides, 0.97)

        run_transformers = _build_transformers_runner(host, checkpoint)
        sides = load.alternate_rounds(
            rounds,
            lambda n: load.send_requests(ours, _build_paper_requests(_select_questions(n)), 32),
            run_transformers,
        )
        yield compare_throughput("The paper's workload, against Transformers", *sides, 6)


def _select_questions(round_index: int, count: int = 96) -> list[str]:
    return list(
        itertools.islice(itertools.cycle(QUESTIONS), round_index * count, (round_index + 1) * count)
    )


def _build_paper_requests(questions: list[str]) -> list[LoadRequest]:
    conditions = itertools.cycle([WITNESS_EQUAL, WITNESS_UNEQUAL])
    bodies = [
        {"question": question, "condition": next(conditions), "max_tokens": 4}
        for question in questions
    ]
    return [LoadRequest("/generate", body, AUTH_HEADERS) for body in bodies]


def _build_transformers_runner(
    host: AnswerConfig, checkpoint: Checkpoint
) -> Callable[[int], RoundResult]:
    """Generate one request at a time, with one token for a denial, as the paper does."""
    model, tokenizer = ReferenceModel(checkpoint).model, ChatTokenizer(checkpoint.directory)

    def run_round(round_index: int) -> RoundResult:
        questions, start = _select_questions(round_index)[:6], time.perf_counter()
        for question, tokens in zip(questions, itertools.cycle([4, 1])):
            ids = torch.tensor(
                [tokenizer.encode_messages(host.build_messages(question))], device=model.device
            )
            model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False
            )
        return RoundResult(time.perf_counter() - start, [0.0] * len(questions), [], 0)

    run_round(0)
    return run_round
