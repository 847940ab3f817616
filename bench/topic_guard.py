"""`python -m bench.topic_guard PORT`: a MiniLM topic guard, as a service that LiteLLM asks."""

import sys
from typing import Any

import uvicorn
from fastapi import FastAPI

from bench import topic_classifier
from bench.screens.data import read_lines
from logitgate.gate.training.screen import stock


def create_app() -> FastAPI:
    allowed = read_lines("development/customers.txt")
    denied = [texts[0] for texts in stock.load_requests().values()]
    score = topic_classifier.fit_classifier(
        dict.fromkeys(denied, False) | dict.fromkeys(allowed, True)
    )
    app = FastAPI()

    @app.post("/beta/litellm_basic_guardrail_api")
    def check_request(body: dict[str, Any]) -> dict[str, str]:
        return {"action": "NONE" if min(score(body["texts"][-1:]).values()) > 0 else "BLOCKED"}

    return app


if __name__ == "__main__":
    uvicorn.run(create_app(), port=int(sys.argv[1]), log_level="error")
