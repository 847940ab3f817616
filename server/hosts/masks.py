"""Which parts of a reply need masks, and how masks appear in its receipt and in `/info`."""

from collections import Counter
from collections.abc import Mapping, Sequence

from logitgate.gate.chat import ChatTokenizer
from logitgate.gate.protocol.hashing import hash_canonical
from logitgate.gate.protocol.receipts import AnswerReceipt, MaskRecord
from logitgate.gate.protocol.wire import ContentCheckInfo
from logitgate.server.config.guards import GuardConfig
from logitgate.server.config.patterns import PatternConfig
from logitgate.server.hosts.rendered import RenderedRequest
from logitgate.server.metrics import Metrics
from logitgate.server.output.masking import MaskOptions
from logitgate.server.policy.judges.judge import JudgeResult

_TOKEN_FIELDS = ("return_token_ids", "logprobs", "logprob_token_ids", "include")
_PROMPT_FIELDS = ("return_token_ids", "prompt_logprobs", "echo")


def build_mask_options(
    tokenizer: ChatTokenizer, body: Mapping[str, object], request: RenderedRequest
) -> MaskOptions:
    if request.reports_logits:
        return MaskOptions(tokenizer, reveals_prompt=False)

    def has_any_field(names: Sequence[str]) -> bool:
        # 0 is a count of log-probabilities, and does not turn them off.
        return any(body.get(name) is not None and body[name] is not False for name in names)

    return MaskOptions(tokenizer, has_any_field(_TOKEN_FIELDS), has_any_field(_PROMPT_FIELDS))


def add_mask_records(
    receipt: AnswerReceipt, results: Sequence[JudgeResult], metrics: Metrics
) -> AnswerReceipt:
    """Count the masks of `results`, and return `receipt` with them and without a matched token."""
    counts = Counter({(mask.judge, mask.name, mask.target): mask.count for mask in receipt.masks})
    is_answer_denied = False
    for result in results:
        verdict = result.verdict
        is_answer_denied |= verdict.denies and (verdict.judge, verdict.at) == ("pattern", "answer")
        for target, count in result.mask_counts.items():
            counts[verdict.judge, verdict.name, target] += count
            metrics.masks.labels(receipt.host, verdict.judge, verdict.name, target).inc(count)
    if counts:
        masks = [
            MaskRecord(judge=judge, name=name, target=target, count=count)
            for (judge, name, target), count in counts.items()
        ]
        receipt = receipt.copy_with(masks=masks)
    return (
        receipt.clear_token_fields() if receipt.has_masked_answer or is_answer_denied else receipt
    )


def describe_checks(entries: Sequence[PatternConfig | GuardConfig]) -> list[ContentCheckInfo]:
    return [
        ContentCheckInfo(
            name=entry.label,
            mode=entry.mode,
            action=entry.action,
            targets=list(entry.targets),
            sha256=hash_canonical(entry.to_terms()),
        )
        for entry in entries
    ]
