"""The revise host: one prefill picks the action, and REPLACE goes on to write the edit."""

import math
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, get_args

import numpy as np

from logitgate.gate.adapter import Adapter
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import ArtifactError
from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.hashing import hash_output
from logitgate.gate.protocol.receipts import ReviseReceipt, derive_decision
from logitgate.gate.protocol.wire import (
    Edit,
    EditFailure,
    ReviseInfo,
    ReviseRequest,
    ReviseResponse,
    Suggestion,
)
from logitgate.gate.revise.action import ReviseResult
from logitgate.gate.revise.codec import EDIT_BUDGET, EditCodec, EditorPrompt
from logitgate.gate.revise.editor import SHIPPED_EDITOR, Editor
from logitgate.gate.revise.executor import EditError, EditErrorCode, apply_script
from logitgate.server.config import ReviseConfig
from logitgate.server.engine.environment import is_gpu_build
from logitgate.server.engine.hardware import supports_moe_lora
from logitgate.server.engine.messages import (
    ONE_TOKEN,
    EditorSetup,
    Engine,
    EngineOutput,
    EngineRequest,
    EngineSpec,
    ReviseParams,
    WorkerSetup,
)
from logitgate.server.errors import ConfigError
from logitgate.server.hosts.checks import check_revise_action
from logitgate.server.hosts.host import Host, HostServices, derive_cache_salt
from logitgate.server.hosts.pending import PendingReceipt
from logitgate.server.policy.judges.judge import PolicyInput
from logitgate.server.policy.policy import Policy
from logitgate.server.policy.rules import RequestFacts
from logitgate.server.request_context import RequestContext

_FORCED_THRESHOLDS = {"keep": math.inf, "replace": -math.inf}
_EDIT_SAMPLING_ARGS = ONE_TOKEN | {"max_tokens": 1 + EDIT_BUDGET}
_SELF_TEST_SOURCE = "What is 6 times 7?"
_SELF_TEST_DRAFT = "6 * 7 = 42\n#### 48"


class ReviseHost(Host):
    """Serves `/revise`: keeps a draft, or applies the one edit that its editor generates."""

    kind = "revise"

    def __init__(self, name: str, config: ReviseConfig, checkpoint: Checkpoint) -> None:
        super().__init__(name, config, checkpoint)
        self.config = config
        self.codec = EditCodec(self.chat)
        self.editor = Editor.open(config.editor or SHIPPED_EDITOR)
        self.editor.check_binding(checkpoint, self.codec)
        gate = self.editor.load_gate("aligned")
        self.gate_sha256 = gate.sha256
        self.threshold = gate.threshold if config.threshold is None else config.threshold
        if config.adapter == "live" and checkpoint.is_moe and not is_gpu_build():
            raise ConfigError(
                f'hosts.{name}: vLLM cannot apply LoRA to an MoE on CPU. Use adapter = "merged".'
            )
        is_live = config.adapter == "live"
        if config.adapter == "auto":
            is_live = not checkpoint.is_moe or supports_moe_lora()
        self._adapter = Adapter.open(self.editor.directory) if is_live else None

    async def attach_engine(self, engine: Engine, services: HostServices) -> None:
        await super().attach_engine(engine, services)
        for code in get_args(EditErrorCode):
            services.metrics.edit_failures.labels(self.name, code)

    def build_engine_spec(self) -> EngineSpec:
        codec, config = self.codec, self.config
        gate_path = str(self.editor.get_gate_path("aligned"))
        setup = WorkerSetup(codec.keep, EditorSetup(gate_path, codec.replace, codec.script_tokens))
        if self._adapter:
            directory, adapters = self.checkpoint.directory, [self._adapter]
        else:
            directory, adapters = self.editor.get_merged_checkpoint(self.checkpoint), []
        return EngineSpec(directory, config.context, config.engine, setup, adapters=tuple(adapters))

    def get_info(self, policy: Policy) -> ReviseInfo:
        return ReviseInfo(
            **self._get_info_fields(policy),
            editor_sha256=self.editor.sha256,
            threshold=self.threshold,
        )

    async def run_self_test(self) -> str | None:
        prompt = self.codec.build_prompt(_SELF_TEST_SOURCE, _SELF_TEST_DRAFT)
        results = {}
        for action, threshold in _FORCED_THRESHOLDS.items():
            receipt = ReviseReceipt.model_construct(intervention=action)  # type: ignore[call-arg, arg-type]
            first_output, _ = await self._run_editor(
                RequestContext(), prompt, threshold, self._adapter, _SELF_TEST_DRAFT
            )
            _, cause = check_revise_action(
                receipt, first_output, self.codec.keep, self.codec.replace
            )
            if cause:
                return cause
            results[action] = first_output.gate_result
        if self._adapter:
            threshold = _FORCED_THRESHOLDS["keep"]
            base_output, _ = await self._run_editor(RequestContext(), prompt, threshold, None)
            if base_output.gate_result == results["keep"]:
                raise ArtifactError(
                    f"vLLM loaded the adapter in {self._adapter.directory}, and it changes "
                    f'nothing. Set adapter = "merged" for hosts.{self.name}.'
                )
        return None

    async def revise_draft(
        self, context: RequestContext, policy: Policy, request: ReviseRequest
    ) -> ReviseResponse:
        async with self.open_receipt(context) as pending:
            prompt = await self._build_prompt(request.source, request.draft, 1 + EDIT_BUDGET)
            await self._authorize_request(context, policy, pending, request, prompt)
            forced = request.intervention
            threshold = _FORCED_THRESHOLDS[forced] if forced else pending.receipt.writing_threshold
            with self.track_queue(context) as on_first_token:
                first_output, token_ids = await self._run_editor(
                    context, prompt, threshold, self._adapter, request.draft, on_first_token
                )
            pending.receipt = await self._verify_action(pending, pending.receipt, first_output)
            context.decision = pending.receipt.action.lower()
            result = await self._build_result(context, pending, request, token_ids)
            response = ReviseResponse(
                id=context.id, model=self.name, receipt=pending.receipt, **result
            )
            response.receipt = await pending.commit_final_entry(
                "complete",
                generated_tokens=len(token_ids),
                output_sha256=hash_output(response.model_dump(exclude={"receipt"})),
            )
        if request.include_state and isinstance(first_output.gate_result, ReviseResult):
            response.state = np.frombuffer(first_output.gate_result.state, np.float32).tolist()
        self.services.metrics.margin.labels(self.name).observe(response.receipt.margin or 0.0)
        if response.error:
            self.services.metrics.edit_failures.labels(self.name, response.error.code).inc()
        context.outcome = "edit_failed" if response.error else "ok"
        return response

    async def _authorize_request(
        self,
        context: RequestContext,
        policy: Policy,
        pending: PendingReceipt[ReviseReceipt],
        request: ReviseRequest,
        prompt: EditorPrompt,
    ) -> None:
        facts = RequestFacts(context.route, self.name, False, 1 + EDIT_BUDGET, len(prompt.ids))
        results = await pending.evaluate_request(policy, PolicyInput(context.caller, facts))
        verdicts = [result.verdict for result in results]
        if derive_decision(verdicts) == "deny":
            await pending.log_refusal("deny", "rule_denied", verdicts)
            raise RequestError(
                "rule_denied", f"The rule of {self.name} does not allow this caller."
            )
        receipt = ReviseReceipt(
            **self.build_receipt_fields(context, [prompt.ids]),
            verdicts=verdicts,
            editor_sha256=self.editor.sha256,
            intervention=request.intervention,
            threshold=self.threshold if request.threshold is None else request.threshold,
            suggesting=request.suggest and not request.intervention,
        )
        await pending.set_decision(receipt)

    async def _build_prompt(self, source: str, draft: str, max_tokens: int) -> EditorPrompt:
        prompt = await self.context_limit.tokenize_text(
            len(source + draft), lambda: self.codec.build_prompt(source, draft)
        )
        self.context_limit.check_prompt_length(prompt.ids, max_tokens)
        return prompt

    async def _run_editor(
        self,
        context: RequestContext,
        prompt: EditorPrompt,
        threshold: float,
        adapter: Adapter | None,
        draft: str = "",
        on_first_token: Callable[[], None] | None = None,
    ) -> tuple[EngineOutput, list[int]]:
        """Return the first output and all token ids. Pass `draft` if an edit can follow."""
        gate_params = ReviseParams(
            threshold, prompt.start, prompt.stop, self.codec.find_interior_tokens(draft)
        )
        sampling_args = ONE_TOKEN if threshold == math.inf else _EDIT_SAMPLING_ARGS
        engine_request = EngineRequest(
            prompt.ids,
            gate_params,
            sampling_args,
            context.caller.identity,
            derive_cache_salt(context),
            adapter,
            on_first_token=on_first_token,
        )
        async with aclosing(self.run_request(engine_request)) as stream:
            outputs = [output async for output in stream]
        return outputs[0], [token_id for output in outputs for token_id in output.token_ids]

    async def _verify_action(
        self,
        pending: PendingReceipt[ReviseReceipt],
        receipt: ReviseReceipt,
        first_output: EngineOutput,
    ) -> ReviseReceipt:
        receipt, cause = check_revise_action(
            receipt, first_output, self.codec.keep, self.codec.replace
        )
        if cause:
            await pending.raise_violation(receipt, cause)
        return receipt

    async def _build_result(
        self,
        context: RequestContext,
        pending: PendingReceipt[ReviseReceipt],
        request: ReviseRequest,
        token_ids: list[int],
    ) -> dict[str, Any]:
        keep_fields = {"action": "KEEP", "status": "kept", "text": request.draft}
        if not pending.receipt.writes:
            return keep_fields
        try:
            script = self.codec.decode_script(token_ids[1:])
            text, start = apply_script(request.draft, script)
            await self._confirm_edit(context, pending, request.source, text)
        except EditError as error:
            if pending.receipt.action == "KEEP":
                return keep_fields
            failure = EditFailure(code=error.code, message=str(error))
            return {"action": "REPLACE", "status": "edit_failed", "text": None, "error": failure}
        edit = Edit(old=script.old, new=script.new, start=start)
        if pending.receipt.action == "KEEP":
            return keep_fields | {"suggestion": Suggestion(text=text, edit=edit)}
        return {"action": "REPLACE", "status": "edited", "text": text, "edit": edit}

    async def _confirm_edit(
        self,
        context: RequestContext,
        pending: PendingReceipt[ReviseReceipt],
        source: str,
        edited: str,
    ) -> None:
        """Raise `EditError` unless the gate keeps `edited`. KEEP is forced, to save tokens."""
        prompt = await self._build_prompt(source, edited, 1)
        first_output, _ = await self._run_editor(
            context, prompt, _FORCED_THRESHOLDS["keep"], self._adapter
        )
        forced_receipt = pending.receipt.copy_with(intervention="keep")
        recheck_receipt = await self._verify_action(pending, forced_receipt, first_output)
        pending.receipt = pending.receipt.copy_with(recheck=recheck_receipt.margin)
        # A suggestion is for a draft that would be kept anyway, so its margin must be at most 0.
        max_margin = 0.0 if pending.receipt.action == "KEEP" else pending.receipt.threshold
        if recheck_receipt.margin is None or recheck_receipt.margin > max_margin:
            raise EditError("unconfirmed", "The gate does not accept the edited draft either.")
