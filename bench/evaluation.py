"""The peak memory of `logitgate eval` at 10,000 and 100,000 rows.

A mock server repeats one response, since only the client is measured.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from aiohttp import web

from bench import load
from bench.results import Ratio
from logitgate.gate.protocol.receipts import AnswerReceipt
from logitgate.gate.protocol.wire import AnswerInfo, GenerateResponse, ServerInfo
from logitgate.server.process.launch import ServerProcess, find_free_port

SMALL_ROW_COUNT, LARGE_ROW_COUNT = 10_000, 100_000
# The memory of one row's id: a short string and its slot in a set that is being resized.
ID_BYTES = 160


def run_benchmark() -> Iterator[Ratio]:
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        mock_server = ServerProcess(
            [sys.executable, "-m", "bench.evaluation", str(port)], port, Path(directory) / "log", {}
        )
        with mock_server.wait_for_path("/info"):
            small, large = (
                _measure_eval_memory(mock_server.url, row_count, Path(directory))
                for row_count in (SMALL_ROW_COUNT, LARGE_ROW_COUNT)
            )
    max_ratio = round(1 + (LARGE_ROW_COUNT - SMALL_ROW_COUNT) * ID_BYTES / 2**20 / small, 2)
    notes = {
        "bytes for each added row": (large - small) * 2**20 / (LARGE_ROW_COUNT - SMALL_ROW_COUNT)
    }
    yield Ratio(
        f"eval memory, {LARGE_ROW_COUNT:,} rows against {SMALL_ROW_COUNT:,}",
        [large],
        [small],
        "MiB",
        at_most=max_ratio,
        notes=notes,
    )


def _measure_eval_memory(url: str, row_count: int, directory: Path) -> float:
    file = directory / f"{row_count}.jsonl"
    with file.open("w") as lines:
        for index in range(row_count):
            print(json.dumps({"question": f"What is {index} + 2?", "note": "x" * 200}), file=lines)
    command = [
        sys.executable,
        "-m",
        "logitgate.server.cli",
        "eval",
        file.name,
        f"--url={url}",
        "--concurrency=4",
    ]
    return load.measure_peak_memory(command, directory, {})


def _run_mock_server(port: int) -> None:
    identity = {"model": "m", "model_revision": "r", "gate_sha256": "g", "gain": 1.0}
    host = {"name": "a", "dtype": "", "context": 1, "condition": "optional", "certified": True}
    info = AnswerInfo.model_validate(identity | host | {"table": [], "offset": 0})
    fields = dict.fromkeys(
        ["id", "host", "request_sha256", "prompt_sha256", "non_eos_sha256"], "0" * 64
    )
    numbers = dict.fromkeys(
        ["created", "prompt_tokens", "eos_token_id", "margin", "non_eos_unchanged"], 1
    )
    ungated = dict.fromkeys(["condition", "intervention", "score"]) | {"decision": "ungated"}
    receipt = AnswerReceipt.model_validate(identity | fields | numbers | ungated)
    server = ServerInfo(version="", view="caller", audience="", public_key="", hosts=[info])
    response = GenerateResponse(
        id="", model="a", text="4", tokens=[], finish_reason="stop", receipt=receipt
    )
    bodies = {"/info": server.model_dump_json(), "/generate": response.model_dump_json()}

    async def handle_request(request: web.Request) -> web.Response:
        return web.Response(text=bodies[request.path])

    app = web.Application()
    app.add_routes([web.get("/info", handle_request), web.post("/generate", handle_request)])
    web.run_app(app, host="127.0.0.1", port=port, print=None)


if __name__ == "__main__":
    _run_mock_server(int(sys.argv[1]))
