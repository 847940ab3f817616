"""Run the agent loop of `bench.agent_loop` on Granite 4.0 350M, with vLLM's `granite4` parser.

python -m bench.agent_loop_granite4
"""

import asyncio
import tomllib

from bench.agent_loop import POLICY, request_refund
from bench.servers import start_server
from logitgate.server.config import AnswerConfig

SETTINGS = {
    "model": "ibm-granite/granite-4.0-350m",
    "tool_parser": "granite4",
    "context": 1024,
    "max_tokens": 100,
    "engine": {"dtype": "float32", "kv_cache_memory_bytes": 2**28},
}


def main() -> None:
    config = tomllib.loads(POLICY.read_text("utf-8"))
    with start_server({"support": AnswerConfig(**config["hosts"]["support"] | SETTINGS)}) as server:
        for amount in (25, 900):
            paid, reply = asyncio.run(request_refund(server.wait_until_started().url, amount))
            print(f"Asked for {amount}: paid {paid}, and said {reply!r}", flush=True)


if __name__ == "__main__":
    main()
