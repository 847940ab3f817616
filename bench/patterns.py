"""`python -m bench.patterns`: what all six detectors cost a stream, in rate and in delay."""

import json
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, get_args

import typer

from bench import load, results
from bench.chats import AUTH_HEADERS
from bench.conversations import ApiName
from bench.results import Ratio
from bench.scripted_model import ToolParserName, build_scripted_model
from bench.servers import MODEL_NAME, SMALL_MODEL, start_server
from bench.workloads import CALLERS, TURNS_PER_ROUND, Workload, WorkloadRunner
from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.protocol.wire import CHAT_PATH
from logitgate.server.config.patterns import DetectorName, PatternConfig
from logitgate.server.output.masking import MaskOptions, SegmentMasker
from logitgate.server.output.segments import ChoiceEnd, Segment, TextSegment
from logitgate.server.policy.patterns.matcher import PatternSet

PATTERNS = [PatternConfig(detector=name) for name in get_args(DetectorName)]
DEFAULT_PROSE = Path(__file__).parent.parent / "LICENSE"


def count_delays(texts: Sequence[str], tokenizer: ChatTokenizer) -> list[int]:
    """Return, for each token of `texts`, how many later tokens arrive before it is released."""
    patterns, delays = PatternSet(PATTERNS), []
    for text in texts:
        masker = SegmentMasker(patterns, MaskOptions(tokenizer), is_screened=False)
        decode = tokenizer.create_stream_decoder()
        segments: list[Segment] = [
            TextSegment(0, [token_id], text=decode(token_id) or "")
            for token_id in tokenizer.encode(text)
        ]
        pending_indices: deque[int] = deque()
        for index, segment in enumerate([*segments, ChoiceEnd(0)]):
            pending_indices.append(index)
            for released in masker.add_segments([segment]):
                arrival_index = pending_indices.popleft()
                if isinstance(released, TextSegment):
                    delays.append(index - arrival_index)
    return delays


def compare_rates(rounds: int) -> Iterator[Ratio]:
    """Compare two of our servers, of which one masks answers, on the assistant workload."""
    settings = {"api_keys": [AUTH_HEADERS["Authorization"].removeprefix("Bearer ")]}
    with (
        build_scripted_model(SMALL_MODEL, ToolParserName.hermes) as model,
        start_server({MODEL_NAME: model.build_host(patterns=PATTERNS)}, **settings) as masking,
        start_server({MODEL_NAME: model.build_host()}, **settings) as plain,
    ):
        runner = WorkloadRunner(model, Workload.assistant, ApiName.chat, CALLERS, TURNS_PER_ROUND)
        run_masking = runner.build_runner(masking.wait_until_started())
        run_plain = runner.build_runner(plain.wait_until_started())
        if b'"judge":"pattern"' not in run_masking(-1).replies[0]:
            raise RuntimeError(f"{CHAT_PATH} did not return a verdict of the patterns.")
        run_plain(-1)
        sides = load.alternate_rounds(rounds, run_masking, run_plain)
        rates, baseline_rates = ([result.throughput for result in side] for side in sides)
        yield Ratio("Six detectors against none", rates, baseline_rates, "requests/s", 0.97)
        costs, baseline_costs = (
            [1e3 * result.http_cpu / len(result.replies) for result in side] for side in sides
        )
        yield Ratio("Six detectors against none: HTTP process", costs, baseline_costs, "CPU ms")


def read_texts(path: Path) -> list[str]:
    content = path.read_text("utf-8")
    if path.suffix == ".jsonl":
        return [json.loads(line)["text"] for line in content.splitlines()]
    return [" ".join(paragraph.split()) for paragraph in content.split("\n\n")]


def main(
    prose: Annotated[
        Path, typer.Option(help="For the delay: a text file, or JSONL with `text`.")
    ] = DEFAULT_PROSE,
    rate: Annotated[bool, typer.Option(help="Also start two servers and compare them.")] = True,
    rounds: Annotated[int, typer.Option(min=2)] = 20,
    out: Path = Path("bench/results/patterns"),
) -> None:
    delays = count_delays(read_texts(prose), ChatTokenizer(Checkpoint.fetch(SMALL_MODEL).directory))
    mean_delay, p99_delay = statistics.fmean(delays), statistics.quantiles(delays, n=100)[-1]
    print(f"Delay over {len(delays)} tokens: mean {mean_delay:.2f}, p99 {p99_delay:g} tokens.")
    if rate:
        details = {"mean_delay_tokens": mean_delay}
        results.save_results(results.print_ratios(compare_rates(rounds)), details, out)


if __name__ == "__main__":
    typer.run(main)
