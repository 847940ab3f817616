"""Runs inside each vLLM worker, and attaches the logits hook once the model has loaded."""

import importlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from vllm.distributed import get_pp_group, get_tp_group

from logitgate.gate.answer.bound import OutputHead, PromptCertificate, UncoveredHeadError
from logitgate.gate.checkpoint import hash_model_files
from logitgate.server.engine.channel import ResultSender, WorkerSockets
from logitgate.server.engine.logits_hook import LogitsHook
from logitgate.server.engine.messages import ResultRoute, WorkerSetup


class WorkerExtension:
    """RPC methods that vLLM mixes into its worker class, hence the prefix."""

    def logitgate_connect(self: Any, route: str) -> None:
        """Connect to the calling HTTP process's `route`."""
        if not hasattr(self, "logitgate_sockets"):
            # A server that is killed outright must not leave its engine holding the device.
            self.logitgate_sockets = WorkerSockets(lambda: os._exit(1))
        self.logitgate_sockets.connect_route(msgspec.json.decode(route, type=ResultRoute))

    def logitgate_attach(self: Any, setup: str, runner_module: str) -> None:
        """Attach the hook, unless another HTTP process has. Call `logitgate_connect` first."""
        if not hasattr(self, "logitgate_is_attached"):
            _attach_hook(self, msgspec.json.decode(setup, type=WorkerSetup), runner_module)
            self.logitgate_is_attached = True

    def logitgate_hash_files(self: Any, paths: list[str]) -> str:
        """Return a digest of this node's model and of the files at `paths`."""
        return hash_model_files(Path(self.model_config.model), paths)

    def logitgate_compute_certificate(self: Any, eos: int) -> tuple[float, float] | str | None:
        """Return the certificate's fields for this rank's shard of the head, or an error text."""
        if not get_pp_group().is_last_rank:
            return None
        model = _get_text_model(self.get_model())
        layer = model.lm_head
        norm = getattr(getattr(model, "model", None), "norm", None)
        head = OutputHead(
            self.model_config.hf_text_config.model_type,
            getattr(layer, "weight", None),
            getattr(norm, "weight", None),
            model.logits_processor.scale,
            getattr(layer, "bias", None) is not None,
            model.logits_processor.soft_cap,
        )
        try:
            weight, shard = head.get_bound_weights()[0].detach(), layer.shard_indices
        except UncoveredHeadError as error:
            return str(error)
        rows = weight[: shard.num_org_elements]
        eos_index = eos - shard.org_vocab_start_index
        eos_row = (
            rows[eos_index].float().clone() if 0 <= eos_index < len(rows) else rows[0].float() * 0
        )
        certificate = PromptCertificate.from_head(
            replace(head, weight=rows), get_tp_group().all_reduce(eos_row)
        )
        return certificate.lead, certificate.size

    def logitgate_ping(self) -> None:
        """Do nothing. The reply is the heartbeat."""


def _get_text_model(model: Any) -> Any:
    return getattr(model, "language_model", model)


def _attach_hook(worker: Any, setup: WorkerSetup, runner_module: str) -> None:
    model, runner = worker.get_model(), worker.model_runner
    if not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
        # vLLM makes a stage's input buffers in its warm-up, which an eager CPU engine skips.
        runner.intermediate_tensors = model.make_empty_intermediate_tensors(
            runner.max_num_tokens, worker.model_config.dtype, worker.device
        )
    if not get_pp_group().is_last_rank:
        return
    # Every tensor-parallel rank samples, so each applies the gate, and one reports.
    sends_results = get_tp_group().is_first_rank
    sender = ResultSender(worker.logitgate_sockets, runner.max_num_reqs) if sends_results else None
    hook = LogitsHook(setup, worker.device, sender)
    model.compute_logits = partial(hook.compute_logits, model.compute_logits)
    importlib.import_module(runner_module).attach_hook(runner, hook)
