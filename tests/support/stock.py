"""Stock vLLM with its own chat template and no logitgate code: jobs in, token ids out."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    file = Path(sys.argv[1])
    job = json.loads(file.read_text())
    llm = LLM(job["model"], **job["engine"])
    greedy = SamplingParams(temperature=0, max_tokens=job["max_tokens"])
    outputs = [llm.chat(messages, greedy, use_tqdm=False)[0] for messages in job["chats"]]
    file.write_text(json.dumps([list(output.outputs[0].token_ids) for output in outputs]))
