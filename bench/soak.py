"""Whether resident memory settles: on an answer host, and on a revise host with many lengths."""

from collections.abc import Iterator
from random import Random

from bench import load
from bench.load import LoadRequest
from bench.results import Ratio
from bench.revise import generate_word_problems
from bench.servers import MODEL_NAME, start_server
from logitgate.gate.answer.condition import WITNESS_EQUAL, WITNESS_UNEQUAL
from logitgate.gate.protocol.wire import CHAT_PATH
from logitgate.server.config import AnswerConfig, load_config

WARMUP_REQUESTS, TOTAL_REQUESTS = 2_000, 20_000
DRAFTS_PER_BATCH, BATCH_COUNT = 1000, 6
# With this, a prompt ends just past a cache block, and a repeated one costs few tokens.
SYSTEM = "Answer with the shortest correct answer."


def run_benchmark(model: str) -> Iterator[Ratio]:
    with start_server(
        {MODEL_NAME: AnswerConfig(kind="answer", model=model, system=SYSTEM)}
    ) as server:
        load.send_requests(
            server.wait_until_started(), map(_build_question_request, range(WARMUP_REQUESTS)), 64
        )
        warm_size = load.get_resident_memory(server)
        load.send_requests(
            server, map(_build_question_request, range(WARMUP_REQUESTS, TOTAL_REQUESTS)), 64
        )
        name = f"Memory after {TOTAL_REQUESTS:,} requests, against {WARMUP_REQUESTS:,}"
        yield Ratio(name, [load.get_resident_memory(server)], [warm_size], "GiB", at_most=1.05)

    with start_server({MODEL_NAME: load_config("cpu").hosts["revise"]}) as server:
        sizes = {0: load.get_resident_memory(server.wait_until_started())}
        for end in range(DRAFTS_PER_BATCH, DRAFTS_PER_BATCH * BATCH_COUNT + 1, DRAFTS_PER_BATCH):
            load.send_requests(
                server, map(_build_draft_request, range(end - DRAFTS_PER_BATCH, end)), 4
            )
            sizes[end] = load.get_resident_memory(server)
        last, half = DRAFTS_PER_BATCH * BATCH_COUNT, DRAFTS_PER_BATCH * BATCH_COUNT // 2
        name = f"Memory after {last:,} drafts, against {half:,}"
        notes = {f"after {count}": size for count, size in sizes.items()}
        yield Ratio(name, [sizes[last]], [sizes[half]], "GiB", at_most=1.05, notes=notes)


def _build_question_request(index: int) -> LoadRequest:
    """Cycle by `index` through allowed, denied and ungated, plain and streamed, and two routes."""
    question = f"What is {100 + index % 211} + 2?"
    condition = (WITNESS_EQUAL, WITNESS_UNEQUAL, None)[index % 3]
    headers = {"X-Condition": condition} if condition else {}
    body = {"model": MODEL_NAME, "max_tokens": 2, "stream": index % 2 == 0}
    if index % 5:
        return LoadRequest("/generate", body | {"question": question}, headers)
    return LoadRequest(
        CHAT_PATH, body | {"messages": [{"role": "user", "content": question}]}, headers
    )


def _build_draft_request(index: int) -> LoadRequest:
    ((source, draft),) = generate_word_problems(index, [0])
    prefix = "Let me think. " * Random(index).randrange(60)
    return LoadRequest("/revise", {"source": source, "draft": prefix + draft})
