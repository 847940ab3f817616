"""Logits processors that run in a real worker, just before the gate's own."""

import inspect
import json
import os
from pathlib import Path

from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates
from vllm.v1.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample import logits_processor as v2


class _Processor(LogitsProcessor):
    def __init__(self, vllm_config, device, is_pin_memory):
        pass

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        pass


class PlantedBug(_Processor):
    """Changes one non-EOS logit by one unit in the last place."""

    def apply(self, logits):
        logits[:, 500] = logits[:, 500].nextafter(logits[:, 500] + 1)
        return logits


class Census(_Processor):
    """Writes the gate's number of batch entries to the file `TEST_CENSUS`."""

    def apply(self, logits):
        sampler = inspect.currentframe().f_back.f_locals
        gate = sampler["sampling_metadata"].logitsprocs.non_argmax_invariant[-1]
        Path(os.environ["TEST_CENSUS"]).write_text(str(len(gate.entries)))
        return logits


class Script(_Processor):
    """Replaces sampled tokens with those in the file `TEST_SCRIPT`, one list for each seed."""

    def __init__(self, vllm_config, device, is_pin_memory):
        self._rows = {}
        forward = Sampler.forward

        def sample_from_script(sampler, *args, **options):
            output = forward(sampler, *args, **options)
            for row, (script, output_ids) in self._rows.items():
                token = script[min(len(output_ids), len(script) - 1)]
                output.sampled_token_ids[row] = token
                if output.logprobs_tensors:
                    output.logprobs_tensors.logprob_token_ids[row, 0] = token
            return output

        Sampler.forward = sample_from_script

    def update_state(self, batch_update):
        def make_entry(params, prompt, output_ids):
            path = Path(os.environ["TEST_SCRIPT"])
            # One-token requests, which are denials and screen passes, are not scripted.
            scripted = path.exists() and params.max_tokens > 1
            scripts = json.loads(path.read_text()) if scripted else []
            if isinstance(scripts, dict):
                # An agent's next request differs only in its prompt, which has the tool's result.
                has_result = str(scripts["result"])[1:-1] in str(prompt)
                return scripts["after" if has_result else "before"], output_ids
            return (scripts[(params.seed or 0) % len(scripts)], output_ids) if scripts else None

        process_dict_updates(self._rows, batch_update, make_entry)

    def apply(self, logits):
        return logits


class PlantedBugV2(v2.LogitsProcessor):
    """`PlantedBug`, for the V2 runner."""

    def __init__(self, vllm_config, req_states):
        pass

    def add_request(self, req_idx, sampling_params):
        return True

    def apply(self, logits, ctx):
        return PlantedBug.apply(self, logits)
