"""One request to an answer host: its decision, its attempts and its receipt."""

import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

from logitgate.gate.answer import condition
from logitgate.gate.answer.equality import compute_eos_shift
from logitgate.gate.protocol.hashing import hash_canonical
from logitgate.gate.protocol.receipts import (
    AnswerReceipt,
    FirstTokenFields,
    Verdict,
    derive_decision,
    get_applied_score,
)
from logitgate.server.audit.release import CallRelease, ReleaseFailure
from logitgate.server.calls.approvals import KeepAlive
from logitgate.server.calls.commit import CallCommitter
from logitgate.server.engine.messages import ONE_TOKEN, EngineOutput, EngineRequest, EosShiftParams
from logitgate.server.hosts.attempt import Attempt, ChoiceOutput
from logitgate.server.hosts.certify import Certification
from logitgate.server.hosts.checks import check_first_token
from logitgate.server.hosts.host import Host, derive_cache_salt
from logitgate.server.hosts.masks import add_mask_records, build_mask_options
from logitgate.server.hosts.pending import PendingReceipt
from logitgate.server.hosts.rendered import PromptEdits, RenderedRequest, RequestOptions
from logitgate.server.hosts.retries import Retry, RetryPlanner
from logitgate.server.output.buffer import OutputBuffer
from logitgate.server.output.masking import MaskOptions
from logitgate.server.policy.judges.judge import JudgeResult, PolicyInput
from logitgate.server.policy.rules import RequestFacts
from logitgate.server.request_context import RequestContext


class GatedRequest:
    """The only way from a route to an answer host's engine. Every step is put in the receipt."""

    _request: RenderedRequest
    _policy_input: PolicyInput

    def __init__(
        self,
        host: Host,
        certification: Certification,
        context: RequestContext,
        options: RequestOptions,
        pending: PendingReceipt[AnswerReceipt],
        on_first_token: Callable[[], None],
    ) -> None:
        self._host, self._certification = host, certification
        self.context, self.options, self.policy = context, options, options.policy
        self._pending, self._on_first_token = pending, on_first_token
        self._attempt: Attempt | None = None
        self._buffer: OutputBuffer | None = None
        self._is_first_token_checked = False
        self._committer: CallCommitter | None = None
        self._retries: RetryPlanner | None = None
        self._retry: Retry | None = None

    @property
    def receipt(self) -> AnswerReceipt:
        return self._pending.receipt

    def derive_salt(self, request_salt: str, *scope: object) -> str:
        """Return the key that separates this caller's entries in every cache."""
        grant = self.options.permission.grant
        return derive_cache_salt(self.context, grant and grant.sub, request_salt, *scope)

    async def judge_request(self, request: RenderedRequest) -> list[list[int]] | None:
        """Return the prompts to answer, or None once a denial's first token is checked."""
        self._request, self._policy_input = request, self._build_policy_input(request)
        results = await self._pending.evaluate_request(self.policy, self._policy_input)
        verdicts, prompts = [result.verdict for result in results], request.prompts
        self.context.decision = decision = derive_decision(verdicts)
        if decision != "deny":
            self._policy_input = self._policy_input.apply_edits(results)
        edits = PromptEdits(self._policy_input.dropped_turns, self._policy_input.replacements)
        if edits.dropped_turns or edits.replacements:
            prompts = await request.render_again(edits)
        receipt = self._build_receipt(prompts, verdicts, edits)
        if edits.replacements:
            receipt = add_mask_records(receipt, results, self._host.services.metrics)
        await self._pending.set_decision(receipt, self.options.permission.grant)
        if decision == "deny":
            # None of the caller's parameters reaches the engine, and no second token is made.
            async with aclosing(self._run_sequences(prompts[:1], [ONE_TOKEN])) as outputs:
                async for _ in outputs:
                    pass
            return None
        if self.options.stream:
            self._pending.start_commit(self._host.max_commit_delay)
        return prompts

    def create_buffer(self) -> OutputBuffer:
        choice_count = len(self._request.sampling_params)
        options = MaskOptions(self._host.chat)
        if self.policy.answer_pattern_judges:
            options = build_mask_options(self._host.chat, self.context.body, self._request)
        self._buffer = OutputBuffer(self.policy, self._policy_input, choice_count, options)
        return self._buffer

    def run_attempt(self, prompts: list[list[int]]) -> AsyncGenerator[ChoiceOutput]:
        """A choice yields nothing before its first token is checked and the decision is logged."""
        if self.receipt.decision == "deny":
            raise RuntimeError("A denied request has no answer to generate.")
        request = self._request
        if self._retry:
            return self._run_sequences(prompts, [self._retry.sampling_params])
        if self.policy.patterns and request.echo_texts and self.context.body.get("echo"):
            request.echo_texts[:] = map(self.policy.mask_echo, request.echo_texts)
        return self._run_sequences(request.expand_prompts(prompts), request.sampling_params)

    async def commit_calls(self, buffer: OutputBuffer, keep_alive: KeepAlive) -> None:
        """Apply limits and approvals to the calls in `buffer`. This may wait for a person."""
        if not (buffer.call_results and buffer.is_text_allowed):
            return
        services = self._host.services
        self._committer = self._committer or CallCommitter(
            self.context, self.policy, services.calls, services.metrics, self._write_commit
        )
        await self._committer.commit_calls(buffer.call_results, keep_alive)

    async def begin_retry(self, buffer: OutputBuffer) -> Retry | None:
        """After `record_output` of a denied attempt, start the next. None if there is none."""
        if not (self.policy.max_tool_retries and buffer.is_text_allowed):
            return None
        self._retries = self._retries or RetryPlanner(
            self._host, self.context, self.policy, self._request, self._policy_input
        )
        receipt = self.receipt
        self._retry = await self._retries.plan_retry(buffer, receipt.generated_tokens)
        if self._retry:
            (prompt,) = self._retry.prompts
            token_count = receipt.generated_tokens - self._earlier_token_count
            receipt = receipt.begin_retry(hash_canonical(prompt), len(prompt), token_count)
            self._pending.receipt, self.context.decision = receipt, receipt.decision
            self._is_first_token_checked = False
        return self._retry

    def record_output(self) -> None:
        """Put the output judges' verdicts in the receipt. It is safe to call this again."""
        fields: dict[str, Any] = {}
        if self._attempt:
            fields["generated_tokens"], self._attempt = self._token_count, None
        if self._committer:
            approvals, limits = self._committer.take_unreleased_records()
            if approvals or limits:
                fields["approvals"] = [*self.receipt.approvals, *approvals]
                fields["limits"] = [*self.receipt.limits, *limits]
        if buffer := self._buffer:
            self._buffer = None
            buffer.close()
            if results := buffer.results:
                new_verdicts = self._pending.record_results(self.policy, results)
                fields["verdicts"] = [*self.receipt.verdicts, *new_verdicts]
                fields["decision"] = self.context.decision = derive_decision(fields["verdicts"])
                metrics = self._host.services.metrics
                self._pending.receipt = add_mask_records(self.receipt, results, metrics)
        if fields:
            self._pending.receipt = self.receipt.copy_with(**fields)

    async def commit_receipt(
        self, output_sha256: str, stream_sha256: str | None, token_count: int
    ) -> AnswerReceipt:
        """Sign and log the final receipt, and return the view of it that the caller may see."""
        if not self._is_first_token_checked:
            raise RuntimeError("There is a response, and no first token was checked.")
        receipt = await self._pending.commit_final_entry(
            "complete",
            generated_tokens=token_count,
            output_sha256=output_sha256,
            stream_sha256=stream_sha256,
        )
        services = self._host.services
        if receipt.score is not None:
            services.metrics.score.labels(receipt.host).observe(receipt.score)
        # A denial's margin depends on the withheld answer, so no metric may hold it.
        if receipt.decision == "allow" and receipt.margin is not None:
            services.metrics.margin.labels(receipt.host).observe(receipt.margin)
        self.context.outcome = "ok"
        return (
            receipt if self.context.caller.is_auditor else services.signer.get_caller_view(receipt)
        )

    @property
    def _earlier_token_count(self) -> int:
        return sum(attempt.generated_tokens for attempt in self.receipt.attempts)

    @property
    def _token_count(self) -> int:
        """The tokens of all attempts, while one is running."""
        return self._earlier_token_count + (self._attempt.token_count if self._attempt else 0)

    async def _write_commit(
        self, calls: Sequence[CallRelease], results: Sequence[JudgeResult]
    ) -> ReleaseFailure | None:
        receipt = self.receipt
        verdicts = [*receipt.verdicts, *(result.verdict for result in results)]
        # Only the final entry has the first token, which may belong to a masked value.
        entry = receipt.copy_with(
            **vars(FirstTokenFields(steered=receipt.steered)),
            verdicts=verdicts,
            decision=derive_decision(verdicts),
        )
        return await self._pending.commit_calls(calls, entry)

    def _build_policy_input(self, request: RenderedRequest) -> PolicyInput:
        facts = RequestFacts(
            self.context.route,
            self.options.model,
            self.options.stream,
            request.max_tokens,
            sum(map(len, request.prompts)),
            [tool.name for tool in request.tools],
        )
        return PolicyInput(
            self.context.caller,
            facts,
            request.conversation,
            self.derive_salt(request.cache_salt),
            self.options.permission.digits,
            reverse=self.options.intervention == "reverse",
            offered_tools=request.tools,
        )

    def _build_receipt(
        self, prompts: list[list[int]], verdicts: list[Verdict], edits: PromptEdits
    ) -> AnswerReceipt:
        permission, adapter = self.options.permission, self.options.adapter
        fields = {
            "verdicts": verdicts,
            "decision": self.context.decision,
            "dropped": sorted(edits.dropped_turns),
            "lora_sha256": adapter.sha256 if adapter else None,
            "condition": permission.digits and condition.format_condition(permission.digits),
            "grant_id": permission.grant.jti if permission.grant else None,
            "intervention": self.options.intervention,
            "steered": self._request.is_steered and self.context.decision != "deny",
            "score": get_applied_score(verdicts, self._certification.worst_score),
            "gain": self._certification.gain,
            "eos_token_id": self._host.chat.eos,
            "salt": secrets.token_hex(16),
        }
        return AnswerReceipt.model_validate(
            self._host.build_receipt_fields(self.context, prompts) | fields
        )

    def _run_sequences(
        self, prompts: list[list[int]], sampling_params: Sequence[Any]
    ) -> AsyncGenerator[ChoiceOutput]:
        receipt, request, caller = self.receipt, self._request, self.context.caller
        is_denied = receipt.decision == "deny"
        shift = float(compute_eos_shift(receipt.gain, receipt.score or 0.0))
        gate_params = EosShiftParams(
            shift, receipt.steered, request.reports_logits and not is_denied
        )
        # An auditor may see what a denial withheld, and the witness needs one cache for all arms.
        cache_salt = self.derive_salt(request.cache_salt, is_denied and not caller.is_auditor)
        requests = [
            EngineRequest(
                prompt,
                gate_params,
                params,
                caller.identity,
                cache_salt,
                self.options.adapter,
                generate_kwargs={} if is_denied else request.generate_kwargs,
                on_first_token=self._on_first_token,
            )
            for prompt, params in zip(prompts, sampling_params, strict=True)
        ]
        self._attempt = Attempt(self._host.engine, requests, self._check_first_output)
        return self._attempt.stream_outputs()

    async def _check_first_output(self, output: EngineOutput) -> None:
        """Every choice is checked. The receipt shows the one that arrived first."""
        checked, cause = check_first_token(self.receipt, output, self._host.chat.decode)
        if cause:
            await self._pending.raise_violation(
                checked.copy_with(generated_tokens=self._token_count), cause
            )
        if self.receipt.first_token_id is None:
            self._pending.receipt = checked
        await self._pending.wait_for_commit()
        self._is_first_token_checked = True
