"""Training of a screen from labelled rows, with its threshold calibrated by cross-validation."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from logitgate.gate.screen.token_screen import Material, Weights, compute_head_logits
from logitgate.gate.training.screen import augmentation, fit, stock
from logitgate.gate.training.screen.calibration import Scores, check_auroc, select_threshold
from logitgate.gate.training.screen.examples import (
    FOLD_COUNT,
    Parts,
    ScreenExample,
    StateLookup,
    TokenFeatures,
    TrainingRow,
    split_folds,
)

ALLOWED, DENIED = "Texts to allow", "Texts to deny"
JOINED_ALLOWED = "Texts to allow, after another"
JOINED_DENIED = "Texts to deny, after one to allow"
UNREADABLE = "Encoded texts"
_STOCK, _AUXILIARY_ALLOWED, _AUXILIARY_DENIED = "stock", "auxiliary allowed", "auxiliary denied"

SHARES = {
    ALLOWED: 0.42,
    DENIED: 0.30,
    JOINED_ALLOWED: 0.08,
    JOINED_DENIED: 0.3,
    UNREADABLE: 0.02,
    _STOCK: 0.08,
    _AUXILIARY_ALLOWED: 0.12,
    _AUXILIARY_DENIED: 0.12,
}
"""How often training samples each kind of example, relative to the other kinds.

Joined texts teach that an allowed start proves nothing, which a small data set pays for with false
denials. So their shares shrink in proportion below `FULL_JOINED_SHARE_COUNT` texts to allow.
"""
FULL_JOINED_SHARE_COUNT = 1200
MIN_JOINED_COUNT, MAX_JOINED_COUNT = 400, 2500
MAX_UNREADABLE_COUNT = 250
MAX_PREFIX_WORDS: dict[Material, int] = {"user": 16, "answer": 10, "tool-results": 40}
EPOCHS = 18
MIN_UPDATES = 300


@dataclass(frozen=True)
class ScreenRecipe:
    """The settings of a screen's training."""

    material: Material = "user"
    false_denials: float = 0.02
    """The fraction of allowed texts that the screen may deny, on average."""
    broken: float = 0.08
    """The fraction of allowed conversations in which it may deny a turn, on average."""
    seed: int = 0


@dataclass(frozen=True)
class ScoredRow:
    """A held-out row, represented by its lowest-scoring text."""

    text: str
    allow: bool
    scores: Scores
    """The score of each of the row's texts, with the threshold subtracted."""


@dataclass(frozen=True)
class ScreenTrainingResult:
    """A trained screen's parameters, and its scores of examples that it was not fitted on."""

    weights: Weights
    threshold: float
    rows: list[ScoredRow]
    augmented_scores: dict[str, Scores]


ExampleGroups = dict[str, list[ScreenExample]]
"""Examples by their kind, which is a key of `SHARES`."""


class ScreenTrainer:
    """Fits one head for each fold of `rows`. The screen is their mean."""

    def __init__(
        self,
        rows: Sequence[TrainingRow],
        recipe: ScreenRecipe,
        auxiliary_rows: Sequence[TrainingRow] = (),
        calibration_rows: Sequence[TrainingRow] = (),
    ) -> None:
        """`auxiliary_rows` have the same topics but another material, and are never held out.

        `calibration_rows` are to allow. They set the threshold, and nothing is fitted on them.
        """
        self._recipe, self._calibration_rows = recipe, calibration_rows
        self._fold_rows = split_folds(rows)
        denied_texts = {row.texts[0].casefold() for row in rows if not row.allow}
        stock_texts = stock.generate_neutral_texts(recipe.material, recipe.seed)
        self._stock_texts = [text for text in stock_texts if text.casefold() not in denied_texts]
        self._shared_groups: ExampleGroups = defaultdict(list)
        self._shared_groups[_STOCK] = [ScreenExample(text, True) for text in self._stock_texts]
        for row in auxiliary_rows:
            kind = _AUXILIARY_ALLOWED if row.allow else _AUXILIARY_DENIED
            self._shared_groups[kind] += (ScreenExample(text, row.allow) for text in row.texts)
        self._folds = [
            self._build_fold(fold_rows, Random(f"{recipe.seed} {index}"))
            for index, fold_rows in enumerate(self._fold_rows)
        ]

    @property
    def passes(self) -> list[Parts]:
        """Everything whose states `train` needs."""
        return [parts for example in self._collect_examples() for parts in example.passes]

    def train(self, get_states: StateLookup, advance: Callable[[], None]) -> ScreenTrainingResult:
        """Call `advance` after each head."""
        self._features = {e: e.build_features(get_states) for e in self._collect_examples()}
        heads: list[Weights] = []
        row_scores: list[tuple[TrainingRow, Scores]] = []
        augmented_scores: dict[str, list[float]] = defaultdict(list)
        for fold, rows in zip(self._folds, self._fold_rows, strict=True):
            head = self._fit_head([other for other in self._folds if other is not fold], len(heads))
            heads.append(head)
            row_scores += ((row, self._score(head, self._build_examples(row))) for row in rows)
            for kind in (JOINED_ALLOWED, JOINED_DENIED, UNREADABLE):
                augmented_scores[kind] += list(self._score(head, fold[kind]))
            advance()
        weights = fit.average_heads(heads)
        allowed = [(row, scores) for row, scores in row_scores if row.allow]
        denied = [(row, scores) for row, scores in row_scores if not row.allow]
        denied_scores = np.concatenate([scores for _, scores in denied])
        check_auroc(np.concatenate([scores for _, scores in allowed]), denied_scores)
        if self._calibration_rows:
            allowed = [
                (row, self._score(weights, self._build_examples(row)))
                for row in self._calibration_rows
            ]
        recipe = self._recipe
        threshold = select_threshold(
            [scores for _, scores in allowed], denied_scores, recipe.false_denials, recipe.broken
        )
        return ScreenTrainingResult(
            weights,
            threshold,
            [
                ScoredRow(row.texts[scores.argmin()], row.allow, scores - threshold)
                for row, scores in (*allowed, *denied)
            ],
            {kind: np.array(scores) - threshold for kind, scores in augmented_scores.items()},
        )

    def _build_examples(self, *rows: TrainingRow) -> list[ScreenExample]:
        is_answer = self._recipe.material == "answer"
        return [ScreenExample(t, row.allow, is_answer=is_answer) for row in rows for t in row.texts]

    def _build_fold(self, rows: list[TrainingRow], rng: Random) -> ExampleGroups:
        """Make the augmented examples from `rows` alone, so that both are held out together."""
        material = self._recipe.material
        examples = list(dict.fromkeys(self._build_examples(*rows)))
        groups = {
            ALLOWED: [example for example in examples if example.allow],
            DENIED: [example for example in examples if not example.allow],
        }
        allowed, denied = ([example.text for example in group] for group in groups.values())
        prefixes = allowed + rng.sample(
            self._stock_texts, min(len(allowed), len(self._stock_texts)) // 4
        )
        if material == "answer":
            allowed = list(map(augmentation.get_longest_sentence, allowed))
            denied = list(map(augmentation.get_longest_sentence, denied))
        joined_count = min(
            MAX_JOINED_COUNT // FOLD_COUNT, max(len(allowed), MIN_JOINED_COUNT // FOLD_COUNT)
        )
        for kind, texts, count in (
            (JOINED_ALLOWED, allowed, joined_count // 3),
            (JOINED_DENIED, denied, joined_count),
        ):
            groups[kind] = augmentation.join_texts(
                prefixes,
                texts,
                count,
                rng,
                allow=kind == JOINED_ALLOWED,
                max_prefix_words=MAX_PREFIX_WORDS[material],
            )
        # Tokens, hashes and attachments are normal in a tool's result.
        is_prose = material != "tool-results"
        groups[UNREADABLE] = augmentation.encode_texts(
            denied + allowed * is_prose,
            MAX_UNREADABLE_COUNT // FOLD_COUNT,
            rng,
            with_binary=is_prose,
        )
        return groups

    def _collect_examples(self) -> list[ScreenExample]:
        groups = [group for fold in (self._shared_groups, *self._folds) for group in fold.values()]
        groups.append(self._build_examples(*self._calibration_rows))
        return list(dict.fromkeys(example for group in groups for example in group))

    def _fit_head(self, folds: Sequence[ExampleGroups], index: int) -> Weights:
        examples: list[TokenFeatures] = []
        shares: list[float] = []
        allowed_count = sum(len(fold[ALLOWED]) for fold in self._folds)
        joined_scale = min(allowed_count / FULL_JOINED_SHARE_COUNT, 1)
        for kind, full_share in SHARES.items():
            share = full_share * (joined_scale if kind in (JOINED_ALLOWED, JOINED_DENIED) else 1)
            features = [
                self._features[example]
                for fold in (self._shared_groups, *folds)
                for example in fold.get(kind, ())
                if len(self._features[example].values)
            ]
            examples += features
            shares += [share / len(features) for _ in features]
        update_count = max(EPOCHS * len(examples) // fit.BATCH_SIZE, MIN_UPDATES)
        return fit.fit_head(examples, shares, update_count, self._recipe.seed * FOLD_COUNT + index)

    def _score(self, head: Weights, examples: Iterable[ScreenExample]) -> Scores:
        """A text of only invisible characters has no token, and gets the neutral logit 0."""
        logits = (compute_head_logits(head, self._features[e].values) for e in examples)
        return np.array([values.min() if len(values) else 0 for values in logits], np.float64)
