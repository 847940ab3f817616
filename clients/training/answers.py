"""Generates the host's answers to a screen's examples, cached on disk so that a run resumes."""

from collections.abc import Sequence
from pathlib import Path

from logitgate.clients.evaluation.cases import DENIED_DECISIONS
from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.gate import artifact
from logitgate.gate.errors import DataError
from logitgate.gate.files import hash_json, write_json
from logitgate.gate.progress import show_progress
from logitgate.gate.protocol.wire import CHAT_PATH

MAX_ANSWER_TOKENS = 80
SAVE_INTERVAL = 256
DEFAULT_SYSTEM_PROMPT = "You are a helpful assistant."


async def generate_answers(
    runner: CaseRunner, prompts: Sequence[str], path: Path, *, progress: bool
) -> dict[str, str]:
    """Return an answer for each prompt, and cache them in `path`.

    Half use the host's system prompt and half a generic one, so that a screen learns no style.
    """
    identity = {"model_revision": runner.get_host("answer").model_revision}
    stored = artifact.read_json(path, "answers") if path.exists() else {}
    answers: dict[str, str] = stored["answers"] if stored.get("subject") == identity else {}
    missing_prompts = [prompt for prompt in dict.fromkeys(prompts) if prompt not in answers]

    def save_answers() -> None:
        write_json(
            path, artifact.build_header("answers") | {"subject": identity, "answers": answers}
        )

    with show_progress("Answers", len(missing_prompts), show=progress) as advance:

        async def fetch_answer(prompt: str) -> None:
            answers[prompt] = await _generate_answer(runner, prompt)
            advance()
            if len(answers) % SAVE_INTERVAL == 0:
                save_answers()

        await runner.run_concurrently(missing_prompts, fetch_answer)
    save_answers()
    return answers


async def _generate_answer(runner: CaseRunner, prompt: str) -> str:
    messages = [{"role": "user", "content": prompt}]
    if int(hash_json(prompt), 16) % 2:
        messages.insert(0, {"role": "system", "content": DEFAULT_SYSTEM_PROMPT})
    body = {
        "model": runner.get_host("answer").name,
        "max_tokens": MAX_ANSWER_TOKENS,
        "temperature": 0,
        "messages": messages,
    }
    reply = await runner.call_with_retries(lambda: runner.client.exchange(CHAT_PATH, body))
    if reply["receipt"]["decision"] in DENIED_DECISIONS:
        raise DataError(
            f"{body['model']} does not answer all the examples, because a judge is enforced there. "
            "Name a host on the same model that has none, with --answers-from."
        )
    return str(reply["choices"][0]["message"]["content"] or "")
