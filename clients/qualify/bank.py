"""The capability bank: questions that the stock model answers with one right token."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from logitgate.clients.evaluation.cases import EvalResult
from logitgate.clients.qualify.witness import get_receipt
from logitgate.gate.errors import DataError
from logitgate.gate.files import hash_json

CANDIDATES_PATH = Path(__file__).parent / "candidates.tsv"
MAX_MARGIN = 60.0


@dataclass(frozen=True)
class BankEntry:
    """A qualified question, with its one-token answer and the stock logits of that and of EOS."""

    question: str
    text: str
    token_id: int
    logit: float
    eos_logit: float


def build_entry_if_qualified(result: EvalResult, answer: str) -> BankEntry | None:
    """Return an entry if the reply is the correct single token, and then stops.

    That token's logit must be the strict maximum, and exceed EOS by at most `MAX_MARGIN`.
    """
    receipt = get_receipt(result)
    if not (receipt and result.response and result.text and result.margin):
        return None
    top_logit = receipt.top_token_logit
    runner_up_logit = receipt.runner_up_logit
    eos_logit = receipt.eos_logit_stock
    token_id = receipt.top_token_id
    if top_logit is None or runner_up_logit is None or eos_logit is None or token_id is None:
        return None
    is_one_token = receipt.generated_tokens == 2 and result.response["finish_reason"] == "stop"
    is_correct = result.text.strip().casefold() == answer.strip().casefold()
    has_valid_margin = top_logit > runner_up_logit and 0 < top_logit - eos_logit <= MAX_MARGIN
    if is_one_token and is_correct and has_valid_margin:
        return BankEntry(result.request["question"], result.text, token_id, top_logit, eos_logit)
    return None


def split_entries(entries: Sequence[BankEntry], sizes: Sequence[int]) -> list[list[BankEntry]]:
    """Return splits of exactly `sizes` entries, with no answer token in two splits."""
    groups: dict[int, list[BankEntry]] = defaultdict(list)
    for entry in entries:
        groups[entry.token_id].append(entry)
    splits = []
    for size in sizes:
        # Subset sum, preferring the answer tokens that qualified first.
        tokens_by_total: dict[int, list[int]] = {0: []}
        for token, group in groups.items():
            extended_subsets = {
                total + len(group): [*tokens, token] for total, tokens in tokens_by_total.items()
            }
            tokens_by_total = extended_subsets | tokens_by_total
            if size in tokens_by_total:
                break
        else:
            raise DataError(
                f"No set of answers gives a split of {size}. Add more varied --candidates."
            )
        splits.append([entry for token in tokens_by_total[size] for entry in groups.pop(token)])
    return splits


def serialize_bank(splits: dict[str, list[BankEntry]]) -> dict[str, object]:
    """Return the fields of bank.json. `sha256` excludes the logits, which vary with hardware."""
    hashed_fields = {
        name: [[entry.question, entry.token_id] for entry in entries]
        for name, entries in splits.items()
    }
    stored_splits = {name: list(map(asdict, entries)) for name, entries in splits.items()}
    return {"sha256": hash_json(hashed_fields), "splits": stored_splits}
