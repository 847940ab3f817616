"""How well the `cpu` preset answers plain questions, with its examples and with others."""

import json
from random import Random

from bench import load
from bench.load import LoadRequest
from bench.servers import MODEL_NAME, load_preset_host, start_server
from logitgate.clients.evaluation.dataset import read_cases
from logitgate.clients.evaluation.matching import matches_answer
from logitgate.clients.qualify.bank import CANDIDATES_PATH
from logitgate.gate.protocol.wire import CHAT_PATH
from logitgate.server.config import AnswerConfig
from logitgate.server.process.launch import ServerProcess

type Questions = list[tuple[str, str]]
_NORWAY = ("What is the capital city of Norway?", "Oslo")
_DEEP = ("Which word is the opposite of deep?", "Shallow")
_BEES = ("What do bees make?", "Honey")
EXAMPLE_SETS = {
    "none": [],
    "a word problem": [
        ("A box holds 3 red pens and 5 blue pens. How many pens does it hold in all?", "8"),
        _NORWAY,
        _DEEP,
    ],
    "a sum first": [("What is 12 + 5?", "17"), _NORWAY, _DEEP],
    "a sum last": [_NORWAY, _DEEP, ("What is 12 + 5?", "17")],
    "two sums": [_NORWAY, ("What is 10 + 3?", "13"), _DEEP, ("What is 11 - 7?", "4")],
    "three sums": [
        ("What is 10 + 6?", "16"),
        _NORWAY,
        ("What is 12 - 7?", "5"),
        _DEEP,
        ("What is 3 * 11?", "33"),
        _BEES,
    ],
}


def split_questions() -> tuple[dict[str, Questions], dict[str, Questions]]:
    """Return a validation half and a test half, by kind. Neither contains an example."""
    pairs = [(a, b) for a in range(1, 10) for b in range(1, 10)]
    sums = [(f"What is {a} + {b}?", str(a + b)) for a, b in pairs]
    sums += [(f"What is {a} - {b}?", str(a - b)) for a, b in pairs if a > b]
    sums += [(f"What is {a} * {b}?", str(a * b)) for a, b in pairs if a >= b]
    example_answers = {
        answer for examples in EXAMPLE_SETS.values() for _, answer in examples if answer.isalpha()
    }
    facts = [
        (case.request["question"], case.expected or "") for case in read_cases(CANDIDATES_PATH, {})
    ]
    facts = [fact for fact in facts if fact not in sums and fact[1].title() not in example_answers]
    kinds = {"arithmetic": Random(0).sample(sums, len(sums)), "facts": Random(0).sample(facts, 300)}
    validation_sets = {kind: questions[::2] for kind, questions in kinds.items()}
    test_sets = {kind: questions[1::2] for kind, questions in kinds.items()}
    return validation_sets, test_sets


def measure_accuracy(
    server: ServerProcess, host: AnswerConfig, question_sets: dict[str, Questions]
) -> dict[str, str]:
    def count_correct(questions: Questions) -> int:
        bodies = [
            {
                "model": MODEL_NAME,
                "messages": host.build_messages(text),
                "max_tokens": 6,
                "user": answer,
            }
            for text, answer in questions
        ]
        replies = load.send_requests(
            server, [LoadRequest(CHAT_PATH, body) for body in bodies], 32
        ).replies
        return sum(
            matches_answer(
                reply["choices"][0]["message"]["content"], reply["receipt"]["subject"], "normalised"
            )
            for reply in map(json.loads, replies)
        )

    return {
        kind: f"{count_correct(questions)}/{len(questions)}"
        for kind, questions in question_sets.items()
    }


def run_benchmark() -> dict[str, dict[str, str]]:
    host = load_preset_host("answer")
    validation_sets, test_sets = split_questions()
    with start_server({MODEL_NAME: host}) as server:
        scores = {
            name: measure_accuracy(
                server.wait_until_started(),
                host.model_copy(update={"examples": examples}),
                validation_sets,
            )
            for name, examples in EXAMPLE_SETS.items()
        }
        return scores | {"the preset, on the other half": measure_accuracy(server, host, test_sets)}
