"""Normalize a reply of any API, so that it can be compared with stock vLLM's.

Only ids, times, the receipt and the boundaries between a stream's deltas are removed.
"""

import itertools
import json
from collections import defaultdict

import pytest

from logitgate.gate.protocol import wire

_ID_FIELDS = {"id", "call_id", "item_id", "signature"}
_TIME_FIELDS = {"created", "created_at", "completed_at"}
_DELTA_TEXT_FIELDS = {
    "content", "reasoning", "arguments", "text", "delta", "thinking", "partial_json",
}  # fmt: skip
_FIRST_CHUNK_FIELDS = {"prompt_token_ids", "prompt_text", "prompt_logprobs"}
_LAST_CHUNK_FIELDS = {"stop_reason", "system_fingerprint"}
_DELTA_KINDS = ("role", "reasoning", "content", "tool_calls")
LOGPROB_TOLERANCE = 1e-3


def normalize_reply(path, content_type, text):
    """Return the normalized form of the body `text` of a 200 response to `path`."""
    if "event-stream" not in content_type:
        return _mask_volatile_fields(json.loads(text))
    frames = [_parse_frame(frame) for frame in text.split("\n\n") if frame]
    if path in (wire.CHAT_PATH, wire.COMPLETIONS_PATH):
        assert frames.pop() == (None, "[DONE]")
        assert {name for name, _ in frames} == {None}
        return _normalize_chunks([_mask_volatile_fields(json.loads(data)) for _, data in frames])
    events = [_mask_volatile_fields(json.loads(data)) for _, data in frames]
    assert [name for name, _ in frames] == [event["type"] for event in events]
    if path == wire.RESPONSES_PATH:
        assert [event.pop("sequence_number") for event in events] == list(range(len(events)))
    return _merge_delta_events(events)


def find_differences(actual, expected, path="reply"):
    """Return one line for each field in which `actual` differs from `expected`."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        differences = [
            f"{path}.{name}: missing, expected {expected[name]!r}"
            for name in expected.keys() - actual.keys()
        ]
        for name, value in actual.items():
            if name in expected:
                differences += find_differences(value, expected[name], f"{path}.{name}")
            else:
                differences.append(f"{path}.{name}: unexpected field, with {value!r}")
        return differences
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return [
            difference
            for index, pair in enumerate(zip(actual, expected, strict=True))
            for difference in find_differences(*pair, f"{path}.{index}")
        ]
    if isinstance(expected, float):
        is_equal = actual == pytest.approx(expected, abs=LOGPROB_TOLERANCE)
    else:
        is_equal = type(actual) is type(expected) and actual == expected
    return [] if is_equal else [f"{path}: {actual!r}, expected {expected!r}"]


def _parse_frame(frame):
    """Return the name and the data of one server-sent event."""
    fields = dict(line.split(": ", 1) for line in frame.split("\n"))
    return fields.get("event"), fields["data"]


def _mask_volatile_fields(value):
    if isinstance(value, list):
        return [_mask_volatile_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    masked = {}
    for name, item in value.items():
        if name in _ID_FIELDS and isinstance(item, str) and item:
            masked[name] = "<id>"
        elif name in _TIME_FIELDS and isinstance(item, int):
            masked[name] = "<time>"
        elif name != "receipt":
            masked[name] = _mask_volatile_fields(item)
    return masked


def _merge_deltas(earlier, later, name=None):
    """Return the one delta that is equivalent to `earlier` followed by `later`."""
    if earlier is None or later is None:
        return later if earlier is None else earlier
    if isinstance(earlier, dict):
        return {
            key: _merge_deltas(earlier.get(key), later.get(key), key) for key in earlier | later
        }
    if isinstance(earlier, list) or (isinstance(earlier, str) and name in _DELTA_TEXT_FIELDS):
        return earlier + later
    assert earlier == later, f"{name} changes from {earlier!r} to {later!r} within a stream."
    return earlier


def _merge_delta_events(events):
    """Merge each run of delta events of one item or block, on Responses and Messages."""
    merged = []
    for event in events:
        if merged and _get_delta_key(event) and _get_delta_key(event) == _get_delta_key(merged[-1]):
            merged[-1] = _merge_deltas(merged[-1], event)
        else:
            merged.append(event)
    return {"kinds": [event["type"] for event in merged], "events": merged}


def _get_delta_key(event):
    """Return what two events must share to be merged, or None if `event` is no delta."""
    if event["type"] == "content_block_delta":
        return event["index"], event["delta"]["type"], sorted(event)
    if event["type"].endswith(".delta"):
        return event["output_index"], event["type"], sorted(event)
    return None


def _normalize_chunks(chunks):
    """Assemble each choice of a chat or completions stream. Choices may interleave freely."""
    choice_chunks = list(itertools.takewhile(lambda chunk: chunk["choices"], chunks))
    chunks_by_index = defaultdict(list)
    for chunk in choice_chunks:
        (choice,) = chunk["choices"]
        chunks_by_index[choice["index"]].append(chunk)
    return {
        "choices": {index: _assemble_choice(run) for index, run in chunks_by_index.items()},
        "trailing_chunks": chunks[len(choice_chunks) :],
    }


def _assemble_choice(chunks):
    kinds, field_sets, usages, assembled, calls = [], set(), [], None, {}
    for chunk in chunks:
        (choice,) = chunk.pop("choices")
        kinds += _get_chunk_kinds(choice)
        fields = (chunk.keys() | choice.keys()) - _FIRST_CHUNK_FIELDS - _LAST_CHUNK_FIELDS
        field_sets.add(" ".join(sorted(fields)))
        if usage := chunk.pop("usage", None):
            usages.append(usage)
        for call in choice.get("delta", {}).pop("tool_calls", None) or ():
            calls[call["index"]] = _merge_deltas(calls.get(call["index"]), call)
        assembled = _merge_deltas(assembled, chunk | {"choice": choice})
    token_counts = [usage["completion_tokens"] for usage in usages]
    assert token_counts == sorted(token_counts)
    assert len(usages) in (0, len(chunks))
    assert kinds.count("finish") == 1
    # A chunk that only ends the choice, or only has tokens without text, may have an empty text.
    delta = assembled["choice"].get("delta", {})
    if not delta.get("content"):
        delta.pop("content", None)
    return {
        "kinds": [kind for kind, _ in itertools.groupby(kinds)],
        "chunk_fields": sorted(field_sets),
        "assembled": assembled,
        "tool_calls": calls,
        "last_usage": usages[-1] if usages else None,
    }


def _get_chunk_kinds(choice):
    delta = choice.get("delta", {"content": choice.get("text")})
    kinds = [kind for kind in _DELTA_KINDS if delta.get(kind)]
    return [*kinds, "finish"] if choice.get("finish_reason") else kinds
