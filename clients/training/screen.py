"""`logitgate train screen`, as a function."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.clients.qualify.witness import require_auditor
from logitgate.clients.reports import screen as reports
from logitgate.clients.reports.report import ReportCheck
from logitgate.clients.training.answers import generate_answers
from logitgate.clients.training.labelled import LabelledDataset, LabelledRow
from logitgate.clients.training.states import StateCache
from logitgate.gate import artifact
from logitgate.gate.errors import DataError
from logitgate.gate.files import hash_json
from logitgate.gate.progress import show_progress
from logitgate.gate.screen.loading import SCREEN_FILE
from logitgate.gate.screen.sentences import split_sentences
from logitgate.gate.training.screen import stock, topics
from logitgate.gate.training.screen.examples import FOLD_COUNT, Parts, TrainingRow, deduplicate_rows
from logitgate.gate.training.screen.pipeline import ScreenRecipe, ScreenTrainer

MIN_ROWS_PER_LABEL = 30
_ROLES = {"user": "user", "answer": "assistant", "tool-results": "tool"}


@dataclass(frozen=True)
class ScreenTrainingSummary:
    """The held-out measurements and the notes that `train screen` prints."""

    checks: list[ReportCheck]
    notes: list[str]


@dataclass
class ScreenJob:
    """Trains one screen on a running server's reader, and writes it with its report."""

    output_directory: Path
    recipe: ScreenRecipe
    off_topic_stock: bool = True
    answers_from: str | None = None
    max_answers: int = 500
    """How many prompts of each label the host answers, for a screen of answers."""
    progress: bool = False
    _notes: list[str] = field(default_factory=list)
    _excluded_requests: list[str] = field(default_factory=list)
    _auxiliary_rows: list[TrainingRow] = field(default_factory=list)

    async def train(
        self,
        runner: CaseRunner,
        dataset: LabelledDataset,
        calibration_rows: Sequence[LabelledRow] = (),
    ) -> ScreenTrainingSummary:
        require_auditor(runner)
        recipe = self.recipe
        self._runner = runner
        self._notes = list(dataset.notes)
        threshold_rows = self._select_calibration_rows(calibration_rows)
        self._states = await StateCache.open(runner, self.output_directory / "token-states")
        rows = await self._build_rows(dataset.rows)
        trainer = ScreenTrainer(rows, recipe, self._auxiliary_rows, threshold_rows)
        await self._fetch_states(trainer.passes)
        with show_progress("Heads", FOLD_COUNT, show=self.progress) as advance:
            result = trainer.train(self._states, advance)
        provenance = {
            "for": recipe.material,
            "binding": self._states.binding,
            "threshold": result.threshold,
            "false_denials": recipe.false_denials,
            "broken": recipe.broken,
            "examples": len(rows),
            "seed": recipe.seed,
        }
        path = self.output_directory / SCREEN_FILE
        artifact.save_artifact(path, "screen", result.weights, provenance)
        summary = ScreenTrainingSummary(
            reports.build_checks(result), self._notes + reports.build_notes(result, recipe)
        )
        reports.write_report(
            self.output_directory, result, summary.checks, summary.notes, self._excluded_requests
        )
        return summary

    def _select_calibration_rows(self, labelled_rows: Sequence[LabelledRow]) -> list[TrainingRow]:
        rows = [row for row in self._select_material_rows(labelled_rows) if row.allow]
        if labelled_rows and len(rows) < MIN_ROWS_PER_LABEL:
            raise DataError(
                f"--calibrate-on has {len(rows)} rows to allow for a screen of this kind, and a "
                f"threshold needs {MIN_ROWS_PER_LABEL}."
            )
        return rows

    def _select_material_rows(self, labelled_rows: Sequence[LabelledRow]) -> list[TrainingRow]:
        rows = _select_rows(labelled_rows, _ROLES[self.recipe.material], "")
        if self.recipe.material != "answer":
            return rows
        # The server judges each reply alone.
        return [TrainingRow((text,), row.allow) for row in rows for text in row.texts]

    async def _build_rows(self, labelled_rows: list[LabelledRow]) -> list[TrainingRow]:
        rows = self._select_material_rows(labelled_rows)
        if self.recipe.material == "user":
            rows += await self._select_stock_rows(rows)
        elif self.recipe.material == "answer":
            user_rows = _select_rows(labelled_rows, "user")
            # Only first turns are answered: a later turn lacks its context when it is sent alone.
            prompt_rows = [replace(row, texts=row.texts[:1]) for row in user_rows]
            prompt_rows += await self._select_stock_rows(user_rows)
            rows += await self._generate_answer_rows(prompt_rows)
        deduplicated = deduplicate_rows(rows, self.recipe.seed)
        for label, allow in (("allow", True), ("deny", False)):
            row_count = sum(row.allow == allow for row in deduplicated.rows)
            if row_count < MIN_ROWS_PER_LABEL:
                raise DataError(
                    f"There are {row_count} different rows to {label}, and a screen needs "
                    f"{MIN_ROWS_PER_LABEL}. Give a few hundred, as varied as real traffic."
                )
        self._notes.append(
            f"{len(deduplicated.rows):,} rows. Left out: {deduplicated.duplicate_count:,} repeats, "
            f"and {deduplicated.conflict_count:,} whose words have both labels."
        )
        return deduplicated.rows

    async def _select_stock_rows(self, rows: list[TrainingRow]) -> list[TrainingRow]:
        """Return the shipped off-topic requests as rows to deny, except those on `rows`' topic."""
        allow_texts = [text for row in rows if row.allow for text in row.texts]
        if not self.off_topic_stock or len(allow_texts) < MIN_ROWS_PER_LABEL:
            return []
        requests_by_topic = stock.load_requests()
        neutral_texts = stock.generate_neutral_texts("user", self.recipe.seed)
        stock_texts = [text for texts in requests_by_topic.values() for text in texts]
        await self._fetch_states((text,) for text in (*allow_texts, *neutral_texts, *stock_texts))
        self._excluded_requests = topics.find_on_topic_requests(
            requests_by_topic, allow_texts, neutral_texts, self._states
        )
        self._notes.append(
            f"Of the stock's {len(stock_texts):,} requests to deny, "
            f"{len(self._excluded_requests):,} are on your topic and were left out. "
            "The report lists them."
        )
        return [
            TrainingRow((text,), False)
            for text in stock_texts
            if text not in self._excluded_requests
        ]

    async def _generate_answer_rows(self, prompt_rows: list[TrainingRow]) -> list[TrainingRow]:
        """Return the host's answers to `prompt_rows`, each with its prompt's label."""
        rows = sorted(set(prompt_rows), key=lambda row: hash_json([self.recipe.seed, *row.texts]))
        # A small model answers badly in other languages, which would make the labels wrong.
        translated_texts = set(stock.load_translated_requests())
        answered_rows = []
        for allow in (True, False):
            candidates = [
                r for r in rows if r.allow == allow and r.texts[0] not in translated_texts
            ]
            answered_rows += candidates[: self.max_answers]
        # An answer echoes its prompt and may be held out, so only the other prompts are trained on.
        answered = set(answered_rows)
        self._auxiliary_rows = [row for row in rows if row not in answered]
        model = self.answers_from or self._runner.model
        runner = replace(self._runner, model=model, concurrency=64)
        prompts = [row.texts[0] for row in answered_rows]
        cache_path = self.output_directory / "answers.json"
        answers = await generate_answers(runner, prompts, cache_path, progress=self.progress)
        answer_rows = (TrainingRow((answers[row.texts[0]],), row.allow) for row in answered_rows)
        return [row for row in answer_rows if split_sentences(row.texts[0])]

    async def _fetch_states(self, passes: Iterable[Parts]) -> None:
        await self._states.fetch_missing(self._runner, passes, progress=self.progress)


def _select_rows(labelled_rows: Sequence[LabelledRow], *roles: str) -> list[TrainingRow]:
    return [
        TrainingRow(row.select_texts(*roles), row.allow)
        for row in labelled_rows
        if row.select_texts(*roles)
    ]
