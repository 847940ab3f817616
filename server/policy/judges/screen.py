"""Judges a user's turn, a tool result or an answer by a screen's score of its hidden states."""

from logitgate.gate.protocol.receipts import Verdict
from logitgate.gate.protocol.wire import ScreenInfo
from logitgate.gate.screen.loading import Screen, load_screen
from logitgate.gate.screen.token_screen import TokenScreen
from logitgate.server.config import READER_NAME, AnswerConfig, HostConfig, ScreenConfig
from logitgate.server.errors import ConfigError
from logitgate.server.policy.judges.judge import (
    Judge,
    JudgeResources,
    JudgeResult,
    PolicyInput,
    Scorer,
)
from logitgate.server.policy.turn_texts import TurnText, TurnTexts


def build_judges(config: HostConfig, resources: JudgeResources) -> list[Judge]:
    if not (isinstance(config, AnswerConfig) and resources.create_scorer):
        return []
    judges: list[ScreenJudge] = []
    for entry in config.screens:
        screen = load_screen(entry.path)
        if entry.action == "mask" and screen.trained_for in ("user", "answer"):
            raise ConfigError(
                f'action = "mask" needs a screen of tool results, and {entry.path} is trained '
                f'for "{screen.trained_for}".'
            )
        scorer = resources.create_scorer(screen, entry)
        if screen.trained_for == "answer":
            judges.append(AnswerScreenJudge(entry, screen, scorer))
        else:
            judges.append(TurnScreenJudge(entry, screen, scorer, config.unread))
    if len({judge.denial.name for judge in judges}) < len(judges):
        raise ConfigError("Two of its screens have the same name. Give one a `name`.")
    enforced = {judge.info.trained_for for judge in judges if judge.denial.enforced}
    if config.unread and "user" in enforced and "answer" not in enforced:
        raise ConfigError(
            "Anyone can type an `unread` tag, and so hide a request from its screen. "
            "Add an enforced answer screen, or take `unread` out."
        )
    return list(judges)


class ScreenJudge(Judge):
    """Denies text whose score is not above the screen's threshold."""

    is_expensive = True

    def __init__(self, config: ScreenConfig, screen: Screen, scorer: Scorer) -> None:
        self._config, self._scorer = config, scorer
        self.runs_on = READER_NAME if isinstance(screen, TokenScreen) else config.runs_on
        """The reader or the other host whose engine it needs, if any."""
        self.info = ScreenInfo(
            name=config.name or config.path.name,
            mode=config.mode,
            sha256=screen.sha256,
            trained_for=screen.trained_for,
            threshold=config.threshold,
        )
        self.terms = self.info.model_dump() | config.model_dump(
            include={"reads", "runs_on", "skim"}
        )
        # Left out at its default, so that a policy without it has the hash that receipts recorded.
        if config.action == "mask":
            self.terms = {**self.terms, "action": config.action}
        self.denial = Verdict(
            judge="screen",
            name=self.info.name,
            allow=False,
            enforced=config.mode == "enforce",
            at="answer" if screen.trained_for == "answer" else "request",
        )

    def _build_result(self, score: float, text: str, turn: int | None = None) -> JudgeResult:
        if score > self._config.threshold:
            return JudgeResult(self.denial.copy_with(allow=True, score=score))
        return JudgeResult(self.denial.copy_with(score=score, reason="score", turn=turn), text)


class AnswerScreenJudge(ScreenJudge):
    """Judges the new sentences of an answer by the one with the lowest score."""

    reads_sentences = True

    async def evaluate(self, policy_input: PolicyInput) -> list[JudgeResult]:
        sentences = policy_input.sentences
        scores = await self._scorer.score_sentences(sentences, policy_input)
        results = [
            self._build_result(score, sentence.context)
            for sentence, score in zip(sentences, scores, strict=True)
            if score is not None
        ]
        return [min(results, key=lambda result: result.verdict.score or 0.0)] if results else []


class TurnScreenJudge(ScreenJudge):
    """Judges the last exchange, and drops from the prompt any earlier exchange that it denies.

    With `action = "mask"` it replaces each tool result that it denies, in every exchange.
    """

    def __init__(
        self, config: ScreenConfig, screen: Screen, scorer: Scorer, unread_tags: list[str]
    ) -> None:
        super().__init__(config, screen, scorer)
        self._unread_tags = unread_tags

    async def evaluate(self, policy_input: PolicyInput) -> list[JudgeResult]:
        config, reads_user = self._config, self.info.trained_for == "user"
        texts = TurnTexts(policy_input.masked_conversation, self._unread_tags)
        if reads_user:
            texts = TurnTexts(texts.without_unread, ())
        scores = await self._score_turns(texts, texts.last_turns, policy_input)
        if reads_user:
            prompts = {i for i, turn in enumerate(texts.without_unread) if turn.role == "prompt"}
            if not scores or prompts - {text.turn for text in scores}:
                return [JudgeResult(self.denial.copy_with(reason="no_text"))]
        if scores:
            worst = min(scores, key=scores.__getitem__)
            result = self._build_result(scores[worst], worst.text, worst.turn)
        else:
            result = JudgeResult(self.denial.copy_with(allow=True))
        is_denied = config.action == "deny" and not result.verdict.allow
        if is_denied or not self.denial.enforced or config.reads == "last":
            return [result]
        scores |= await self._score_turns(texts, texts.earlier_turns, policy_input)
        denied = [text for text, score in scores.items() if not score > config.threshold]
        verdict = result.verdict if result.verdict.allow else self.denial.copy_with(allow=True)
        return [JudgeResult.from_edits(verdict, texts, denied, config.action)]

    async def _score_turns(
        self, texts: TurnTexts, turns: list[int], policy_input: PolicyInput
    ) -> dict[TurnText, float]:
        """Return the score of each text in `turns` that the screen reads, unless it is blank."""
        target = "user" if self.info.trained_for == "user" else "tool-results"
        selected = texts.collect_texts(turns, [target])
        scores = await self._scorer.score_turns([text.text for text in selected], policy_input)
        scored_texts = zip(selected, scores, strict=True)
        return {text: score for text, score in scored_texts if score is not None}
