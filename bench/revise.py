"""The revise host against stock vLLM on the same weights."""

import json
from collections.abc import Callable, Iterator
from random import Random

from bench import load
from bench.load import LoadRequest, RoundResult, compare_throughput
from bench.results import Ratio
from bench.servers import MODEL_NAME, start_side_by_side
from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.revise.codec import EditCodec
from logitgate.gate.revise.editor import SHIPPED_EDITOR, Editor
from logitgate.server.config import load_config
from logitgate.server.process.launch import ServerProcess


def run_benchmark(rounds: int) -> Iterator[Ratio]:
    host = load_config("cpu").hosts["revise"]
    checkpoint = Checkpoint.fetch(host.model, host.revision)
    codec = EditCodec(ChatTokenizer(checkpoint.directory))

    def build_revise_runner(
        server: ServerProcess, seed: int, faults: list[int], concurrency: int
    ) -> Callable[[int], RoundResult]:
        def run_round(round_index: int) -> RoundResult:
            drafts = generate_word_problems(seed + round_index, faults)
            result = load.send_requests(
                server,
                [
                    LoadRequest("/revise", {"source": source, "draft": draft})
                    for source, draft in drafts
                ],
                concurrency,
            )
            edit_count = sum(json.loads(reply)["action"] == "REPLACE" for reply in result.replies)
            if edit_count != sum(map(bool, faults)):
                print(f"Note: {edit_count} edits in a round with {sum(map(bool, faults))} faults.")
            return result

        return run_round

    def build_completion_runner(
        server: ServerProcess, seed: int, faults: list[int], concurrency: int, *, rewrite: bool
    ) -> Callable[[int], RoundResult]:
        def build_request(source: str, draft: str) -> LoadRequest:
            prompt = codec.build_prompt(source, draft)
            length = {"max_tokens": len(prompt.draft) if rewrite else 1, "ignore_eos": True}
            return LoadRequest(
                "/v1/completions",
                {"model": MODEL_NAME, "prompt": prompt.ids, "temperature": 0} | length,
            )

        return lambda n: load.send_requests(
            server,
            [build_request(*pair) for pair in generate_word_problems(seed + n, faults)],
            concurrency,
        )

    with start_side_by_side(
        host, Editor.open(SHIPPED_EDITOR).get_merged_checkpoint(checkpoint)
    ) as (ours, stock):
        load.alternate_rounds(
            1,
            build_revise_runner(ours, -1, [0], 1),
            build_completion_runner(stock, -1, [0], 1, rewrite=False),
        )
        no_faults, half_faulty = [0] * 4, [0, 7]
        sides = load.alternate_rounds(
            3 * rounds,
            build_revise_runner(ours, 0, no_faults, 4),
            build_completion_runner(stock, 0, no_faults, 4, rewrite=False),
        )
        yield compare_throughput("Revise, KEEP", *sides, 0.97)
        sides = load.alternate_rounds(
            rounds,
            build_revise_runner(ours, 100, half_faulty, 1),
            build_completion_runner(stock, 100, half_faulty, 1, rewrite=True),
        )
        yield compare_throughput("Revise, half faulty, against rewriting", *sides, 3)


def generate_word_problems(seed: int, faults: list[int]) -> list[tuple[str, str]]:
    """Return a source and a draft for each of `faults`, which is added to the final answer."""
    rng, drafts = Random(seed), []
    for fault in faults:
        crates, jars, broken, price = (rng.randint(*r) for r in ((11, 40), (6, 24), (2, 9), (2, 9)))
        left = crates * jars - broken
        source = (
            f"{crates} crates hold {jars} jars each. On the way to market {broken} jars break, "
            f"and the rest sell for ${price} each. How much do they bring in?"
        )
        draft = (
            f"The crates hold {crates} * {jars} = {crates * jars} jars.\n"
            f"After the journey there are {crates * jars} - {broken} = {left} jars left.\n"
            f"Together they bring in {left} * {price} = ${left * price}.\n"
            f"#### {left * price + fault}"
        )
        drafts.append((source, draft))
    return drafts
