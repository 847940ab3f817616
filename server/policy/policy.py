"""A host's policy. It is immutable, and a request keeps the one that it started with."""

import asyncio
import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from logitgate.gate.errors import LogitgateError
from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.hashing import hash_canonical
from logitgate.gate.protocol.receipts import FAILED, PolicyStage
from logitgate.gate.protocol.wire import ConditionMode
from logitgate.server.config import AnswerConfig, DenialMessage, HostConfig
from logitgate.server.config.approvals import ApprovalsConfig
from logitgate.server.config.guards import GuardConfig
from logitgate.server.errors import ConfigError
from logitgate.server.policy.judges import JUDGES
from logitgate.server.policy.judges.judge import Judge, JudgeResources, JudgeResult, PolicyInput
from logitgate.server.policy.judges.pattern import AnswerPatternJudge, select_patterns
from logitgate.server.policy.judges.tool import ToolJudge
from logitgate.server.policy.patterns.matcher import PatternSet
from logitgate.server.policy.retained_call import mask_retained_call

POLICY_KEYS = frozenset({
    "rule", "condition", "screens", "tools", "shadow_tools", "on_denial", "keep_denied_days",
    "keep_tool_calls_days", "unread", "patterns", "guards", "max_tool_retries", "approvals",
})  # fmt: skip
"""The keys of a host's config from which its policy is built."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Policy:
    """The judges of one host, and what happens when they deny."""

    judges: tuple[Judge, ...]
    condition: ConditionMode = "optional"
    on_denial: Literal["silence", "say", "error"] = "silence"
    say: str = ""
    unread: tuple[str, ...] = ()
    keep_denied_days: float = 0
    keep_tool_calls_days: float = 0
    patterns: PatternSet | None = None
    """Those of every target and mode, which retained text is masked with."""
    guards: tuple[GuardConfig, ...] = ()
    max_tool_retries: int = 0
    approvals: ApprovalsConfig = field(default_factory=ApprovalsConfig)

    @classmethod
    def from_config(cls, name: str, config: HostConfig, resources: JudgeResources) -> Self:
        try:
            built = [judge for module in JUDGES for judge in module.build_judges(config, resources)]
        except LogitgateError as error:
            raise ConfigError(f"hosts.{name}: {error}") from error
        judges = tuple(sorted(built, key=lambda judge: judge.is_expensive))
        if not isinstance(config, AnswerConfig):
            return cls(judges)
        on_denial = config.on_denial
        return cls(
            judges,
            config.condition,
            "say" if isinstance(on_denial, DenialMessage) else on_denial,
            on_denial.say if isinstance(on_denial, DenialMessage) else "",
            tuple(config.unread),
            config.keep_denied_days,
            config.keep_tool_calls_days,
            PatternSet(config.patterns) if config.patterns else None,
            tuple(config.guards),
            config.max_tool_retries,
            config.approvals,
        )

    @cached_property
    def terms(self) -> dict[str, Any]:
        """The whole policy as JSON, which `policy_sha256` hashes."""
        judges = [
            {"judge": judge.denial.judge, "enforced": judge.denial.enforced, **judge.terms}
            for judge in self.judges
        ]
        settings = ["condition", "on_denial", "say", "unread", "keep_denied_days"]
        terms = {"judges": judges} | {name: getattr(self, name) for name in settings}
        # Left out at their defaults, so that a policy without them has the hash of its receipts.
        optional_terms = {
            "keep_tool_calls_days": self.keep_tool_calls_days,
            "max_tool_retries": self.max_tool_retries,
            "approvals": self.approvals.to_terms(),
        }
        return terms | {name: value for name, value in optional_terms.items() if value}

    @cached_property
    def sha256(self) -> str:
        return hash_canonical(self.terms)

    @cached_property
    def judged_stages(self) -> frozenset[PolicyStage]:
        return frozenset(judge.denial.at for judge in self.judges)

    @cached_property
    def enforced_stages(self) -> frozenset[PolicyStage]:
        return frozenset(judge.denial.at for judge in self.judges if judge.denial.enforced)

    @cached_property
    def reads_turns(self) -> bool:
        return any(judge.reads_turns for judge in self.judges)

    @property
    def limited_tools(self) -> list[str]:
        """The entries of `tools` that have `limits`."""
        judges = (judge for judge in self.judges if judge.denial.enforced)
        tables = (judge.table for judge in judges if isinstance(judge, ToolJudge))
        return [entry.name for table in tables for entry in table.entries.values() if entry.limits]

    @cached_property
    def sentence_judges(self) -> tuple[Judge, ...]:
        """The screens and guards of answers."""
        return tuple(judge for judge in self.judges if judge.reads_sentences)

    @cached_property
    def answer_pattern_judges(self) -> tuple[AnswerPatternJudge, ...]:
        return tuple(judge for judge in self.judges if isinstance(judge, AnswerPatternJudge))

    @cached_property
    def _echo_patterns(self) -> PatternSet:
        entries = self.patterns.configs if self.patterns else ()
        enforced = [entry for entry in entries if entry.mode == "enforce"]
        return PatternSet(select_patterns(enforced, "user", "tool-results", "answer"))

    def mask_echo(self, text: str) -> str:
        """Mask a part of the request that the reply repeats."""
        return self._echo_patterns.mask_text(text) if self.patterns else text

    async def evaluate_stage(
        self, stage: PolicyStage, policy_input: PolicyInput
    ) -> list[JudgeResult]:
        """Run the judges of `stage` in order. Each gets the edits of those before it."""
        results: list[JudgeResult] = []
        for judge in self.judges:
            is_skipped = judge.is_expensive and any(result.is_final_denial for result in results)
            if judge.denial.at == stage and not is_skipped:
                new_results = await _run_judge(judge, policy_input)
                policy_input = policy_input.apply_edits(new_results)
                results += new_results
        return [await self.prepare_retention(result) for result in results]

    async def prepare_retention(self, result: JudgeResult) -> JudgeResult:
        """Set how long the text of `result` is retained, and mask every match in that text."""
        if not result.text:
            return result
        denied_days = 0 if result.verdict.allow else self.keep_denied_days
        retention_days, text = max(denied_days, result.retention_days), result.text
        if retention_days and self.patterns:
            if result.verdict.at == "tool_call":
                text = await asyncio.to_thread(mask_retained_call, text, self.patterns)
            else:
                text = await asyncio.to_thread(self.patterns.mask_text, text)
            tool_name = result.tool_name and self.patterns.mask_text(result.tool_name)
            result = replace(result, text=text, tool_name=tool_name)
        return replace(result, retention_days=retention_days)


async def _run_judge(judge: Judge, policy_input: PolicyInput) -> list[JudgeResult]:
    try:
        return await judge.evaluate(policy_input)
    except Exception as error:
        too_large = isinstance(error, RequestError) and error.code == "context_exceeded"
        if too_large and judge.denial.enforced and judge.denial.at == "request":
            raise
        if not too_large:
            log.exception("A judge failed, and so denies.", extra={"judge": judge.denial.name})
        reason = f"{FAILED}:{'too_large' if too_large else 'error'}"
        return [JudgeResult(judge.denial.copy_with(reason=reason))]
