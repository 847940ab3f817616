"""Judges users' turns, tool results and answers by a guard model's verdict."""

import hashlib
import json
import logging
from abc import abstractmethod
from collections.abc import Sequence

from cachetools import TTLCache

from logitgate.gate.protocol.receipts import FAILED, PolicyStage, Verdict
from logitgate.server.config import AnswerConfig, HostConfig
from logitgate.server.config.guards import GuardConfig
from logitgate.server.policy.guards.client import GuardClient, map_concurrently
from logitgate.server.policy.guards.formats import GuardError
from logitgate.server.policy.judges.judge import Judge, JudgeResources, JudgeResult, PolicyInput
from logitgate.server.policy.turn_texts import TurnText, TurnTexts

MAX_CACHED_VERDICTS = 65_536
CACHE_SECONDS = 24 * 60 * 60

log = logging.getLogger(__name__)


def build_judges(config: HostConfig, resources: JudgeResources) -> list[Judge]:
    if not isinstance(config, AnswerConfig):
        return []
    judges: list[Judge] = []
    for entry in config.guards:
        client = GuardClient(entry)
        if set(entry.targets) - {"answer"}:
            judges.append(TurnGuardJudge(entry, client, config.unread))
        if "answer" in entry.targets:
            judges.append(AnswerGuardJudge(entry, client, "answer"))
    return judges


class GuardJudge(Judge):
    """Denies with the guard's category, or with `failed:CODE` if the guard gives no verdict."""

    is_expensive = True

    def __init__(self, config: GuardConfig, client: GuardClient, stage: PolicyStage) -> None:
        self._config, self._client = config, client
        is_enforced = config.mode == "enforce"
        self.denial = Verdict(
            judge="guard", name=config.label, allow=False, enforced=is_enforced, at=stage
        )
        self._allowed = self.denial.copy_with(allow=True)
        self.terms = config.to_terms()

    async def evaluate(self, policy_input: PolicyInput) -> list[JudgeResult]:
        try:
            return [await self._judge_input(policy_input)]
        except GuardError as error:
            details = {"judge": self.denial.name, "cause": str(error)}
            log.error("A guard gave no verdict, and so denies.", extra=details)
            return [JudgeResult(self.denial.copy_with(reason=f"{FAILED}:{error.code}"))]

    @abstractmethod
    async def _judge_input(self, policy_input: PolicyInput) -> JudgeResult: ...


class TurnGuardJudge(GuardJudge):
    """Judges the last exchange, and drops from the prompt any earlier exchange that it denies."""

    def __init__(self, config: GuardConfig, client: GuardClient, unread_tags: list[str]) -> None:
        super().__init__(config, client, "request")
        self._unread_tags = unread_tags
        self._categories = TTLCache[bytes, str](MAX_CACHED_VERDICTS, CACHE_SECONDS)
        """By the hash of a caller's salt and a text. It is empty for an allowed text."""

    async def _judge_input(self, policy_input: PolicyInput) -> JudgeResult:
        config, is_enforced = self._config, self.denial.enforced
        texts = TurnTexts(policy_input.masked_conversation, self._unread_tags)
        last_texts = texts.collect_texts(texts.last_turns, config.targets)
        denied = await self._find_denied(last_texts, policy_input.cache_salt)
        if denied and (config.action == "deny" or not is_enforced):
            (turn, text, _), category = next(iter(denied.items()))
            return JudgeResult(self.denial.copy_with(reason=category, turn=turn), text)
        if not is_enforced or config.reads == "last":
            return JudgeResult(self._allowed)
        turns = [turn for turn in texts.earlier_turns if turn not in policy_input.dropped_turns]
        earlier_texts = texts.collect_texts(turns, config.targets)
        denied |= await self._find_denied(earlier_texts, policy_input.cache_salt)
        return JudgeResult.from_edits(self._allowed, texts, list(denied), config.action)

    async def _find_denied(self, texts: Sequence[TurnText], salt: str) -> dict[TurnText, str]:
        """Return the category of each of `texts` that the guard denies."""

        async def fetch_category(text: str) -> str:
            key = hashlib.sha256(json.dumps([salt, text]).encode()).digest()
            category = self._categories.get(key)
            if category is None:
                category = self._categories[key] = await self._client.classify_text(text) or ""
            return category

        distinct = list(dict.fromkeys(text.text for text in texts))
        categories = await map_concurrently(fetch_category, distinct)
        category_by_text = dict(zip(distinct, categories, strict=True))
        return {text: category_by_text[text.text] for text in texts if category_by_text[text.text]}


class AnswerGuardJudge(GuardJudge):
    """Judges the new part of an answer, after as much of the earlier text as fits in one call."""

    reads_sentences = True

    async def _judge_input(self, policy_input: PolicyInput) -> JudgeResult:
        answer, max_chars = policy_input.answer, self._config.max_chars
        overlap_start = policy_input.judged_length - max_chars // 8
        text = answer[max(0, min(overlap_start, len(answer) - max_chars)) :]
        category = await self._client.classify_text(text, _get_question(policy_input))
        if category:
            return JudgeResult(self.denial.copy_with(reason=category), text)
        return JudgeResult(self._allowed)


def _get_question(policy_input: PolicyInput) -> str:
    """Return the last user turn with text, or the prompt if the request has only one."""
    conversation = policy_input.masked_conversation
    if len(conversation) == 1 and conversation[0].role == "prompt":
        return conversation[0].text
    for index, turn in reversed(list(enumerate(conversation))):
        if turn.role == "user" and turn.text.strip() and index not in policy_input.dropped_turns:
            return turn.text
    return ""
