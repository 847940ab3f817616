"""Checks that a receipt's hashes match the request, response and result row saved with it."""

import copy
from typing import Any

from logitgate.clients.evaluation.cases import EvalResult, check_response
from logitgate.clients.verification.records import (
    CheckResults,
    Object,
    Record,
    find_receipt_carrier,
)
from logitgate.gate.protocol import hashing, keys, wire
from logitgate.gate.protocol.receipts import ModelReceipt, Receipt

_DERIVED_FIELDS = ("decision", "text", "margin", "error", "passed")
_VERSION_1_FIELDS = {
    "answer": {"text", "tokens", "finish_reason"},
    "revise": {"action", "status", "text", "edit", "error"},
}


def check_bindings(record: Record, receipt: Receipt) -> CheckResults:
    checks = {}
    request, response = record.request, record.response
    if request is not None:
        route = receipt.route or wire.infer_route(request)
        request_hash = hashing.hash_request(route, request, receipt.version)
        checks["it is for another request"] = receipt.request_sha256 == request_hash
    if response is None:
        return checks
    if not isinstance(receipt, ModelReceipt):
        return {"a refusal has no response": False}
    if receipt.version == 1:
        checks["it is for another output"] = _matches_version_1_output(response, receipt)
    else:
        output_hash = hashing.hash_output(response, receipt.version)
        checks["it is for another output"] = receipt.output_sha256 == output_hash
        if record.events is not None:
            stream_hash = _hash_stream(record.events, receipt.version)
            checks["it is for another stream"] = receipt.stream_sha256 == stream_hash
        if receipt.route != wire.ReviseRequest.path:
            checks["the response has a field that the server does not send"] = (
                "state" not in response
            )
        elif request is not None and not request.get("include_state"):
            checks["it has a state that was not asked for"] = response.get("state") is None
    if record.row and all(checks.values()):
        checks |= _check_row(record.row, response)
    return checks


def is_partial(record: Record, receipt: Receipt) -> bool:
    """Return whether `record` has streamed text that the hashes of `receipt` cannot verify."""
    if receipt.version == 1:
        is_chunk = (record.response or {}).get("object") == "chat.completion.chunk"
        return is_chunk or bool(record.events)
    # The last event of these two repeats the whole answer.
    repeats_answer = receipt.route in (wire.GenerateRequest.path, wire.RESPONSES_PATH)
    is_stream = isinstance(receipt, ModelReceipt) and receipt.stream_sha256 is not None
    return (
        is_stream and not repeats_answer and record.response is not None and record.events is None
    )


def _hash_stream(events: list[Object], version: int) -> str:
    unsigned = copy.deepcopy(events)
    for carrier in filter(None, map(find_receipt_carrier, unsigned)):
        del carrier["receipt"]
    return hashing.hash_canonical(unsigned, version)


def _check_row(row: EvalResult, response: Object) -> CheckResults:
    recomputed = check_response(row.case, response, row.audited)
    checks = {
        f"the row's `{name}` does not follow from its response": getattr(row, name)
        == getattr(recomputed, name)
        for name in _DERIVED_FIELDS
    }
    response_receipt = response["receipt"]
    matches_full_receipt = (
        not row.audited
        or row.audited == response_receipt
        or response_receipt["commitment"] == keys.compute_commitment(row.audited)
    )
    return checks | {
        "the row's full receipt is not that of its response": matches_full_receipt,
        "the row's `reason` does not fit its verdict": (row.reason is None) == row.passed,
    }


def _matches_version_1_output(response: Object, receipt: Any) -> bool:
    """Version 1 hashed a few fields. The others must equal what that version sent."""
    unhashed = {"id": receipt.id, "model": receipt.host, "receipt": response["receipt"]}
    if "choices" not in response:
        hashed = {name: response.get(name) for name in _VERSION_1_FIELDS[receipt.kind]}
        unhashed |= (
            {"state": response["state"]} if "state" in response and "action" in hashed else {}
        )
        return bool(
            response == hashed | unhashed
            and receipt.output_sha256 == hashing.hash_canonical(hashed, 1)
        )

    (choice,) = response["choices"]
    reason, is_denied = choice["finish_reason"], receipt.decision == "deny"
    choice_fields = {"index": 0, "finish_reason": reason, "logprobs": None}
    unhashed["created"] = response["created"]
    if response["object"] == "chat.completion.chunk":
        delta = {"role": "assistant", "content": ""} if is_denied else {}
        expected = unhashed | {
            "object": response["object"],
            "choices": [choice_fields | {"delta": delta}],
        }
        return response == expected and (reason == "content_filter") == is_denied
    text = choice["message"]["content"]
    expected = unhashed | {
        "object": "chat.completion",
        "choices": [choice_fields | {"message": {"role": "assistant", "content": text}}],
        "usage": {
            "prompt_tokens": receipt.prompt_tokens,
            "completion_tokens": receipt.generated_tokens,
            "total_tokens": receipt.prompt_tokens + receipt.generated_tokens,
        },
    }
    finish = {"content_filter": "gate", "stop": "stop", "length": "length"}[reason]
    hashed = {"text": text, "tokens": [], "finish_reason": finish}
    return bool(response == expected and receipt.output_sha256 == hashing.hash_canonical(hashed, 1))
