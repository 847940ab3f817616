"""A stored screen's scores, from a running server's states, and the shares that they deny."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.clients.reports.report import ReportCheck
from logitgate.clients.training.states import StateCache
from logitgate.gate.screen.loading import load_screen
from logitgate.gate.screen.token_screen import TokenScreen, compute_head_logits
from logitgate.gate.training.screen.examples import ScreenExample

Groups = Mapping[str, Sequence[Sequence[str]]]
"""By name, rows of one text or of a conversation's. A row is denied if any of its texts is."""


def make_single_text_rows(texts: Iterable[str]) -> list[list[str]]:
    return [[text] for text in texts]


async def print_denial_rates(
    runner: CaseRunner, screen_directory: Path, groups: Groups, output_directory: Path
) -> None:
    screen = load_screen(screen_directory)
    if not isinstance(screen, TokenScreen):
        raise SystemExit(f"{screen_directory} holds a screen from before format version 4.")
    examples = {
        text: ScreenExample(text, True, is_answer=screen.trained_for == "answer")
        for rows in groups.values()
        for row in rows
        for text in row
    }
    states = await StateCache.open(runner, output_directory / "token-states")
    if screen.provenance["binding"]["reader_sha256"] != states.binding["reader_sha256"]:
        raise SystemExit(f"The screen in {screen_directory} needs another reader.")
    passes = (parts for example in examples.values() for parts in example.passes)
    await states.fetch_missing(runner, passes, progress=True)

    def is_denied(text: str) -> bool:
        features = examples[text].build_features(states).values
        return screen.compute_score(compute_head_logits(screen.weights, features)) <= 0

    print(f"{screen_directory.name} denies:")
    for group, rows in groups.items():
        denied_count = sum(any(map(is_denied, row)) for row in rows)
        check = ReportCheck.from_counts(group, denied_count, len(rows))
        print(f"  {group}: {check.result}, {check.range}", flush=True)
