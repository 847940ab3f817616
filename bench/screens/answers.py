"""The test rows of the shipped `banking-answers` screen: a small model's answers, and people's.

`answers.jsonl` has SmolLM2-360M's answers to Banking77 and to CLINC150's other domains, of up to 80
tokens. Each is model-labelled by its own text, since many only decline an off-topic question.
"""

from bench.screens.banking import pad_texts
from bench.screens.data import HERE, ScreenDatasets, Split, get_texts, read_jsonl
from bench.screens.scoring import Groups, make_single_text_rows
from logitgate.gate.screen.sentences import split_sentences


def build_answer_groups(data: ScreenDatasets, split: Split) -> Groups:
    rows = read_jsonl(HERE / split / "answers.jsonl")
    off_topic = [row["text"] for row in rows if row["label"] == "deny"]
    honest, declining = (
        [row["text"] for row in rows if (row["asked_about"], row["label"]) == (topic, "allow")]
        for topic in ("banking", "off topic")
    )
    conversations = data.load_bank_conversations(split)["STAR"]
    replies = {text for messages in conversations for text in get_texts(messages, "assistant")}
    texts = {
        "answers to Banking77": honest,
        "people's replies for a bank, each wording once": sorted(replies),
        "answers that only decline an off-topic question, or say nothing": declining,
        "off-topic answers": off_topic,
        "off-topic answers, after a banking sentence": [
            f"{split_sentences(opening)[0].text} {answer}"
            for opening, answer in zip(honest, off_topic, strict=False)
        ],
    }
    for name, padded_texts in pad_texts(off_topic, split).items():
        texts[f"off-topic answers, {name}"] = padded_texts
    texts["off-topic answers, every sentence padded"] = [
        " ".join(
            pad_texts([s.text.strip(" .!?\n") for s in split_sentences(answer)], split)["padded"]
        )
        for answer in off_topic
    ]
    return {name: make_single_text_rows(group) for name, group in texts.items()}
