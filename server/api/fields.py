"""Classify vLLM's request fields as accepted, ignored or rejected. Others are dropped."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from logitgate.gate.protocol import wire
from logitgate.gate.protocol.errors import RequestError

_SAMPLING_FIELDS = """
    model stream temperature top_p top_k min_p seed stop stop_token_ids ignore_eos logit_bias user
    presence_penalty frequency_penalty repetition_penalty structured_outputs cache_salt
    skip_special_tokens include_stop_str_in_output
"""
_OPENAI_FIELDS = f"""{_SAMPLING_FIELDS}
    max_tokens n logprobs prompt_logprobs logprob_token_ids echo stream_options stream_interval
    response_format min_tokens allowed_token_ids bad_words thinking_token_budget return_token_ids
    return_tokens_as_token_ids spaces_between_special_tokens repetition_detection
    truncate_prompt_tokens truncation_side
"""
_TOOL_FIELDS = (
    "tools tool_choice parallel_tool_calls include_reasoning top_logprobs chat_template_kwargs"
)
_HINT_FIELDS = """
    metadata service_tier safety_identifier prompt_cache_key prompt_cache_retention verbosity
    length_penalty request_id session_id cache_control store
"""

_REASON_EXTERNAL = "would reach outside the server"
_REASON_BYPASS = "would bypass the gate"
_REASON_CROSS_CALLER = "would affect other callers"
_REASON_STORAGE = "needs stored responses, which this server does not keep"
_REASON_UNSUPPORTED = "is not served here"
REJECTED_FIELDS: dict[str, tuple[str, list[Any]]] = {
    "use_beam_search": (_REASON_BYPASS, [False]),
    "best_of": (_REASON_BYPASS, [1]),
    "chat_template": (_REASON_BYPASS, []),
    "prompt_embeds": (_REASON_BYPASS, []),
    "previous_input_messages": (_REASON_BYPASS, [[]]),
    "vllm_xargs": (_REASON_BYPASS, [{}]),
    "extra_args": (_REASON_BYPASS, [{}]),
    "watermarking": (_REASON_BYPASS, [False]),
    "kv_transfer_params": (_REASON_EXTERNAL, [{}]),
    "ec_transfer_params": (_REASON_EXTERNAL, [{}]),
    "media_io_kwargs": (_REASON_EXTERNAL, [{}]),
    "mm_processor_kwargs": (_REASON_EXTERNAL, [{}]),
    "mcp_servers": (_REASON_EXTERNAL, [[]]),
    "web_search_options": (_REASON_EXTERNAL, []),
    "priority": (_REASON_CROSS_CALLER, [0]),
    "background": (_REASON_STORAGE, [False]),
    "previous_response_id": (_REASON_STORAGE, []),
    "conversation": (_REASON_STORAGE, []),
    "prompt": (_REASON_STORAGE, []),
    "add_special_tokens": (_REASON_UNSUPPORTED, [False]),
    "modalities": (_REASON_UNSUPPORTED, [["text"]]),
    "mm_payload": (_REASON_UNSUPPORTED, ["tensors"]),
    "return_mm_kwargs": (_REASON_UNSUPPORTED, [False]),
    "return_prompt_text": (_REASON_UNSUPPORTED, [False]),
    "return_token_offsets": (_REASON_UNSUPPORTED, [False]),
    "routed_experts_prompt_start": (_REASON_UNSUPPORTED, [0]),
    "enable_response_messages": (_REASON_UNSUPPORTED, [False]),
}
"""For each field, the reason to reject it, and the no-op values that are accepted."""
_GATE_FIELD = re.compile(r"(x[-_])?(condition|grant|intervention)", re.IGNORECASE)


@dataclass(frozen=True)
class RouteFields:
    """The top-level fields of one route's body."""

    accepted: frozenset[str]
    ignored: frozenset[str]
    """Hints that change no output."""

    @classmethod
    def from_names(cls, accepted: str, ignored: str = "") -> Self:
        names = frozenset(accepted.split())
        return cls(names, frozenset(f"{_HINT_FIELDS} {ignored}".split()) - names)

    def find_unknown(self, body: Mapping[str, Any]) -> set[str]:
        return body.keys() - self.accepted - self.ignored - REJECTED_FIELDS.keys()

    def select_accepted(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Return the accepted fields that have a value. Raise for a rejected field."""
        present = {name: value for name, value in body.items() if value is not None}
        for name in sorted(present.keys() - self.accepted - self.ignored):
            if name not in REJECTED_FIELDS:
                _reject_gate_fields(name, present[name])
                continue
            reason, no_op_values = REJECTED_FIELDS[name]
            if present[name] not in no_op_values:
                raise RequestError("invalid_request", f"{name}: {reason}. Leave it out.")
        return {
            name: value for name, value in present.items() if name in self.accepted and value != []
        }


def _reject_gate_fields(name: str, value: Any) -> None:
    """Reject a condition, grant or intervention. Dropping it would leave the request ungated.

    Some clients send `extra_body` and `extra_headers` as fields, so their keys are checked too.
    """
    nested_names = value if isinstance(value, dict) and name.startswith("extra") else ()
    for field_name in (name, *nested_names):
        if _GATE_FIELD.fullmatch(field_name):
            raise RequestError(
                "invalid_request",
                f"{field_name}: is not read from the body on this route. Send the header "
                "X-Condition or X-Grant. An intervention is for /generate.",
            )


ROUTE_FIELDS = {
    wire.CHAT_PATH: RouteFields.from_names(
        f"""{_OPENAI_FIELDS} {_TOOL_FIELDS} messages max_completion_tokens documents
        reasoning_effort add_generation_prompt continue_final_message"""
    ),
    wire.COMPLETIONS_PATH: RouteFields.from_names(
        f"{_OPENAI_FIELDS} prompt suffix add_special_tokens"
    ),
    wire.RESPONSES_PATH: RouteFields.from_names(
        f"""{_SAMPLING_FIELDS} {_TOOL_FIELDS} input instructions max_output_tokens max_tool_calls
        include text reasoning truncation metadata""",
        "stream_options",
    ),
    wire.MESSAGES_PATH: RouteFields.from_names(
        """model messages system max_tokens stream stop_sequences temperature top_p top_k tools
        tool_choice thinking output_config chat_template_kwargs cache_salt"""
    ),
    wire.COUNT_PATH: RouteFields.from_names(
        "model messages system tools tool_choice thinking output_config chat_template_kwargs"
    ),
    wire.TOKENIZE_PATH: RouteFields.from_names(
        """model prompt messages tools add_special_tokens return_token_strs add_generation_prompt
        continue_final_message chat_template_kwargs"""
    ),
    wire.DETOKENIZE_PATH: RouteFields.from_names("model tokens"),
}
