"""Recomputing a receipt's logits in Transformers, apart from vLLM."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from logitgate.clients.verification.records import Record
from logitgate.gate.protocol import wire
from logitgate.gate.protocol.hashing import hash_canonical
from logitgate.gate.reference import ReferenceModel, TokenSequence
from logitgate.gate.revise.codec import EditCodec
from logitgate.gate.revise.editor import SHIPPED_EDITOR, Editor
from logitgate.server.config import AnswerConfig, Config, HostConfig, ReviseConfig
from logitgate.server.engine.tokenizer_modes import load_chat_tokenizer

# BF16 keeps eight bits, and its errors add up over the layers.
ABSOLUTE, RELATIVE = 0.5, 0.03
# In an MoE a rounding error can also change which expert a token goes to.
GATE_ABSOLUTE, GATE_RELATIVE = 1.0, 0.1

Object = dict[str, Any]


class HostReplay(ABC):
    """One host's model, loaded in Transformers."""

    def __init__(self, config: HostConfig) -> None:
        self.checkpoint = config.fetch_checkpoint()
        self.chat = load_chat_tokenizer(self.checkpoint, config)
        self.model = ReferenceModel(self.checkpoint)

    @abstractmethod
    def build_prompt(self, request: Object, receipt: Object) -> list[int] | None:
        """Return the prompt's token ids, or None if only vLLM's renderer can build them."""

    @abstractmethod
    def compare_logits(self, receipt: Object, state: Tensor) -> list[str]: ...


class AnswerReplay(HostReplay):
    def __init__(self, config: AnswerConfig) -> None:
        super().__init__(config)
        self._config = config

    def build_prompt(self, request: Object, receipt: Object) -> list[int] | None:
        if "question" in request:
            return self.chat.encode_messages(self._config.build_messages(request["question"]))
        if (receipt.get("route") or wire.CHAT_PATH) != wire.CHAT_PATH:
            return None
        dropped = receipt.get("dropped", ())
        turns = [
            _convert_message(m)
            for index, m in enumerate(request["messages"])
            if index not in dropped
        ]
        plain = all(
            m.get("role") != "tool" and not m.get("tool_calls") for m in request["messages"]
        )
        shaped = request.keys() & {"tools", "documents", "chat_template_kwargs", "reasoning_effort"}
        if receipt["version"] > 1 and (not plain or shaped or self._config.reasoning_parser):
            return None
        if any(turn["role"] == "system" for turn in turns):
            return self.chat.encode_messages(turns)
        # Version 1 put the opening of `/generate` before every chat.
        opening = self._config.build_messages("")[:-1]
        system = opening[:1] if self._config.system else []
        return self.chat.encode_messages((opening if receipt["version"] == 1 else system) + turns)

    def compare_logits(self, receipt: Object, state: Tensor) -> list[str]:
        weight = self.model.model.get_output_embeddings().weight
        logits = self.model.compute_logits(state.to(weight)).tolist()
        replayed = {
            "top_token_logit": logits[receipt["top_token_id"]],
            "eos_logit_stock": logits.pop(self.chat.eos),
        }
        best = {"top_token_logit": max(logits)}
        return _find_deviations(receipt, replayed, ABSOLUTE, RELATIVE) or _find_deviations(
            receipt, best, ABSOLUTE, RELATIVE
        )


class ReviseReplay(HostReplay):
    def __init__(self, config: ReviseConfig) -> None:
        super().__init__(config)
        editor = Editor.open(config.editor or SHIPPED_EDITOR)
        self.model.merge_editor(editor)
        self._gate = editor.load_gate("aligned")

    def build_prompt(self, request: Object, receipt: Object) -> list[int]:
        return EditCodec(self.chat).build_prompt(request["source"], request["draft"]).ids

    def compare_logits(self, receipt: Object, state: Tensor) -> list[str]:
        if self._gate.sha256 != receipt["gate_sha256"]:
            return ["the config has another gate"]
        keep, replace = self._gate.gate(state).tolist()
        replayed = {"keep_logit": keep, "replace_logit": replace}
        return _find_deviations(receipt, replayed, GATE_ABSOLUTE, GATE_RELATIVE)


_REPLAYS: dict[str, Callable[[Any], HostReplay]] = {"answer": AnswerReplay, "revise": ReviseReplay}


class Replayer:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._hosts: dict[str, HostReplay] = {}
        self.without_logits = 0

    def find_problems(self, record: Record) -> list[str]:
        receipt = record.receipt
        if receipt is None:
            return []
        name, config = receipt["host"], self._config.hosts.get(receipt["host"])
        if record.request is None:
            return ["a replay needs the request, as `ask --json` and `eval` save it"]
        if config is None or config.kind != receipt["kind"]:
            return [f"the config has no {receipt['kind']} host named {name}"]
        if receipt.get("lora_sha256"):
            return ["a replay takes no request to a LoRA adapter"]
        if any(mask["target"] != "answer" for mask in receipt.get("masks", ())):
            return ["a replay takes no request whose prompt was masked"]
        if name not in self._hosts:
            self._hosts[name] = _REPLAYS[config.kind](config)
        host = self._hosts[name]
        if host.checkpoint.revision != receipt["model_revision"]:
            return ["the config has another revision of the model"]
        prompt = host.build_prompt(record.request, receipt)
        if prompt is None:
            return ["a replay takes /generate, /revise, and chats without tools or thinking"]
        if hash_canonical(prompt) != receipt["prompt_sha256"]:
            return ["the config gives this request another prompt"]
        if receipt.get("top_token_id", 0) is None:
            self.without_logits += 1
            return []
        return host.compare_logits(
            receipt, host.model.compute_final_states([TokenSequence.from_ids(prompt)])[0]
        )


def _convert_message(message: Object) -> dict[str, str]:
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "\n".join(p.get("text", "") for p in content)
    return {"role": message["role"].replace("developer", "system"), "content": text}


def _find_deviations(
    receipt: Object, replayed: dict[str, float], absolute: float, relative: float
) -> list[str]:
    return [
        f"{name} is {receipt[name]:.3f}, and the replay gives {value:.3f}"
        for name, value in replayed.items()
        if not abs(receipt[name] - value) <= absolute + relative * abs(value)
    ]
