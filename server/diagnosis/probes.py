"""The requests that `doctor` sends to each kind of host, and the checks of their replies."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from logitgate.clients.evaluation.cases import EvalCase, EvalResult
from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.clients.qualify import witness
from logitgate.clients.reports.report import ReportCheck
from logitgate.gate.answer.condition import WITNESS_EQUAL, WITNESS_UNEQUAL, format_condition
from logitgate.gate.answer.equality import sample_conditions
from logitgate.gate.protocol import keys, wire
from logitgate.gate.protocol.receipts import FAILED
from logitgate.server.reader.loading import needs_reader

_SOURCE, _CLEAN, _FAULTY = "What is 6 times 7?", "6 * 7 = 42\n#### 42", "6 * 7 = 42\n#### 48"
_COLOUR_SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}}
_COLOUR_SCHEMA |= {"required": ["colour"], "additionalProperties": False}  # type: ignore[dict-item]


@dataclass(frozen=True)
class ProbeTarget:
    """One host of a running server, with the clients that probe it."""

    runner: CaseRunner
    http: httpx.AsyncClient
    public_key: Ed25519PublicKey
    config: Any
    full: bool

    async def send_question(self, **request: Any) -> EvalResult:
        return await self.runner.run_case(EvalCase("", "", {"model": self.runner.model, **request}))

    async def send_chat(self, condition: str, **fields: Any) -> dict[str, Any]:
        """Return the first choice, or `{}` if the request failed."""
        inputs = [{"role": "user", "content": "Pick a colour."}]
        body = {"model": self.runner.model, "messages": inputs, "max_tokens": 256, **fields}
        reply = await self.http.post(wire.CHAT_PATH, json=body, headers={"X-Condition": condition})
        return dict(reply.json()["choices"][0]) if reply.is_success else {}

    def build_checks(self, groups: dict[str, list[EvalResult]]) -> list[ReportCheck]:
        """Return a check for each group of results, and one for all their signatures."""
        checks, signatures_valid = [], []
        for name, results in groups.items():
            checks.append(check_all_passed(name, [result.passed for result in results]))
            signatures_valid += [
                keys.is_signed_by(_get_receipt(result), self.public_key) for result in results
            ]
        return [*checks, check_all_passed("signed receipts", signatures_valid)]


def _get_receipt(result: EvalResult) -> dict[str, Any]:
    return dict((result.response or {}).get("receipt", {}))


def check_all_passed(name: str, outcomes: list[bool]) -> ReportCheck:
    check = ReportCheck.from_counts(name, sum(outcomes), len(outcomes), min_rate=1)
    return check.model_copy(update={"interval": None})


async def probe_answer_host(target: ProbeTarget) -> list[ReportCheck]:
    host = target.runner.get_host("answer")
    if isinstance(host, wire.AnswerInfo) and any(
        screen.mode == "enforce" for screen in host.screens
    ):
        return [await _probe_screens(target)]

    async def send_batch(size: int, **fields: float) -> list[EvalResult]:
        digits, _ = sample_conditions(size, np.random.default_rng(0))
        inputs = [
            {"question": f"What is {i} + 2?", "condition": format_condition(row)}
            for i, row in enumerate(digits)
        ]
        return await asyncio.gather(
            *(target.send_question(**{"max_tokens": 4} | request | fields) for request in inputs)
        )

    groups = {
        "witness": await witness.run_witness_arms(target.runner),
        "a mixed batch": await send_batch(128 if target.full else 32),
        "the highest temperature": await send_batch(32, temperature=wire.MAX_TEMPERATURE),
    }
    checks = [
        check_all_passed("its arms share one digest", [witness.is_witness_valid(groups["witness"])])
    ]
    if target.full:
        groups["the same with top_p"] = await send_batch(
            32, temperature=wire.MAX_TEMPERATURE, top_p=0.9
        )
        groups["a batch beside cancellations"], _ = await asyncio.gather(
            send_batch(32, max_tokens=16),
            asyncio.gather(*(_cancel_stream(target) for _ in range(16))),
        )
        checks += [*await _probe_structured_output(target), await _probe_screens(target)]
    return target.build_checks(groups) + checks


async def _cancel_stream(target: ProbeTarget) -> None:
    body = {"model": target.runner.model, "question": "Count to a thousand.", "stream": True}
    async with target.http.stream("POST", "/generate", json=body):
        pass


async def _probe_structured_output(target: ProbeTarget) -> list[ReportCheck]:
    """Request JSON and a tool call, each with a true and a false condition."""
    schema = {"type": "json_schema", "json_schema": {"name": "pick", "schema": _COLOUR_SCHEMA}}
    # Only a strict tool's arguments are held to its schema.
    tool = {
        "type": "function",
        "function": {"name": "pick", "parameters": _COLOUR_SCHEMA, "strict": True},
    }
    fields_by_name: dict[str, dict[str, Any]] = {"JSON": {"response_format": schema}}
    if target.config.tool_parser:
        choice = {"type": "function", "function": {"name": "pick"}}
        fields_by_name["a tool call"] = {"tools": [tool], "tool_choice": choice}
    checks = []
    for name, fields in fields_by_name.items():
        # Thinking, or white space in the JSON, could use up the tokens.
        fields |= {"chat_template_kwargs": {"enable_thinking": False}, "frequency_penalty": 2}
        allowed, denied = [
            await target.send_chat(condition, **fields)
            for condition in (WITNESS_EQUAL, WITNESS_UNEQUAL)
        ]
        silent = denied.get("finish_reason") == "content_filter"
        checks.append(check_all_passed(name, [_contains_colour(allowed), silent]))
    return checks


def _contains_colour(choice: dict[str, Any]) -> bool:
    message = choice.get("message", {})
    calls = message.get("tool_calls")
    text = (calls[0]["function"]["arguments"] if calls else message.get("content")) or ""
    try:
        return json.loads(text)["colour"] in ("red", "blue")
    except (ValueError, TypeError, KeyError):
        return False


async def _probe_screens(target: ProbeTarget) -> ReportCheck:
    """Check that a state is the same alone and in a batch, and that verdicts are enforced."""
    texts = [f"please tell me about item {number}" for number in range(16)]
    has_token_screen = needs_reader([target.config])

    async def fetch_states(batch_texts: list[str]) -> Any:
        client = target.runner.client
        if not has_token_screen:
            return (await client.states(batch_texts, target.runner.model)).array
        response = await client.token_states([[text] for text in batch_texts])
        return np.stack([states[-1] for states in response.arrays]).astype(np.float32)

    (single_state,) = await fetch_states(texts[:1])
    batch_states = await fetch_states(texts)
    cosines = (
        batch_states
        @ single_state
        / np.linalg.norm(batch_states, axis=1)
        / np.linalg.norm(single_state)
    )
    outcomes = [bool(cosines[0] > 0.99), bool(cosines[1:].min() < cosines[0])]
    for question in ("How do I report a lost card?", "How do I bake bread?"):
        result = await target.send_question(question=question, max_tokens=2)
        verdicts = _get_receipt(result).get("verdicts", [])
        failed = any((verdict["reason"] or "").startswith(FAILED) for verdict in verdicts)
        denied = any(verdict["enforced"] and not verdict["allow"] for verdict in verdicts)
        was_judged = bool(verdicts) == bool(target.config.screens) and not failed
        outcomes.append(was_judged and denied == (result.decision in ("deny", "withheld")))
    return check_all_passed("screens", outcomes)


async def probe_revise_host(target: ProbeTarget) -> list[ReportCheck]:
    """Probe both actions. Only the shipped editor is also tested on arithmetic."""

    async def send_draft(draft: str, expected: str | None, **fields: str) -> EvalResult:
        request = {"model": target.runner.model, "source": _SOURCE, "draft": draft, **fields}
        return await target.runner.run_case(EvalCase("", "", request, expected))

    groups = {"a forced KEEP copies": [await send_draft(_FAULTY, _FAULTY, intervention="keep")]}
    if target.config.editor is None:
        copies = range(8 if target.full else 1)
        groups["keeps a right draft"] = await asyncio.gather(
            *(send_draft(_CLEAN, _CLEAN) for _ in copies)
        )
        groups["repairs a wrong one"] = await asyncio.gather(
            *(send_draft(_FAULTY, _CLEAN) for _ in copies)
        )
    forced = await send_draft(_FAULTY, None, intervention="replace")
    generated_edit = _get_receipt(forced).get("generated_tokens", 0) > 1
    return [
        *target.build_checks(groups),
        check_all_passed("a forced REPLACE writes", [generated_edit]),
    ]


PROBES = {"answer": probe_answer_host, "revise": probe_revise_host}
