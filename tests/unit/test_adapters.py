"""The runner adapters, on batches that a real engine produces only by chance or on a GPU."""

from types import SimpleNamespace as Fake

import msgspec
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from logitgate.server.engine import runner_v1, runner_v2
from logitgate.server.engine.logits_hook import LogitsHook
from logitgate.server.engine.messages import EosShiftParams, WorkerSetup


class OperationCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def make_sampling_params(*, logits=False):
    return Fake(extra_args={"logitgate": msgspec.to_builtins(EosShiftParams(5.0, logits=logits))})


def make_hook():
    return LogitsHook(WorkerSetup(eos=0), torch.device("cpu"), None)


def run_step(hook, apply, row_count=2):
    """Return the EOS column after one step, and the number of tensor operations in the step."""
    logits = torch.zeros(row_count, 4)
    with OperationCounter() as counter:
        hook.compute_logits(lambda _: logits, None)
        apply(logits)
    return logits[:, 0].tolist(), counter.count


def run_v2_step(
    sequence_lengths,
    prefill_len=(10, 10),
    row_offsets=(0, 1, 2),
    chunks=(slice(0, 2),),
    scheduled_offsets=None,
    logprobs=None,
):
    """Run two requests with 10-token prompts, in slots 1 and 0.

    `scheduled_offsets` is the layout before adaptive verification dropped drafts. With `logprobs`,
    the second request asks for its logits, which are written there.
    """
    scheduled_offsets = scheduled_offsets or row_offsets
    states = Fake(
        max_num_reqs=2,
        prompt_len=Fake(np=np.array([10, 10])),
        prefill_len=Fake(np=np.array(prefill_len)),
    )
    gate = runner_v2.GateProcessorV2(None, states)
    params = [make_sampling_params(logits=logprobs is not None), make_sampling_params()]
    needs_processing = np.array([gate.add_request(slot, params[slot]) for slot in (0, 1)])
    slots, hook = np.array([1, 0]), make_hook()

    def sample(logits, batch, grammar):
        """Like vLLM's sampler, copy the logits only if a processor has to run."""
        for chunk in chunks:
            if needs_processing[slots[chunk]].any():
                rows = logits[row_offsets[chunk.start] : row_offsets[chunk.stop]]
                rows.copy_(gate.apply(rows.clone(), Fake(idx_mapping_np=slots[chunk])))
        return [Fake(logprobs_tensors=logprobs)]

    sampler = Fake(logits_processors=[gate], needs_logits_processing=needs_processing)
    runner = Fake(sample=sample, sampler=sampler)
    runner_v2.attach_hook(runner, hook)
    batch = Fake(
        idx_mapping_np=slots,
        num_draft_tokens=row_offsets[-1] - len(slots),
        num_draft_tokens_per_req=np.diff(scheduled_offsets) - 1,
        cu_num_logits_np=np.array(scheduled_offsets),
        # Reading the device's offsets makes a GPU wait, so it fails here unless it is necessary.
        cu_num_logits=torch.tensor(row_offsets) if scheduled_offsets != row_offsets else None,
        seq_lens_cpu_upper_bound=Fake(numpy=lambda: np.array(sequence_lengths)),
    )
    result = run_step(hook, lambda logits: runner.sample(logits, batch, None), row_offsets[-1])
    assert not needs_processing.any()
    return result


def test_v2_does_not_gate_the_prefill_chunk_of_a_preempted_request():
    assert run_v2_step([10, 10], prefill_len=[10, 13])[0] == [0, 5]


def test_v2_does_no_tensor_work_and_causes_no_copy_before_or_after_the_first_token():
    assert run_v2_step([4, 11]) == ([0, 0], 0)


def test_v2_finds_a_first_token_behind_another_requests_drafts_in_one_chunk_or_two():
    for chunks in ([slice(0, 2)], [slice(0, 1), slice(1, 2)]):
        assert run_v2_step([15, 10], row_offsets=(0, 3, 4), chunks=chunks)[0] == [0, 0, 0, 5]


def test_v2_finds_a_first_token_that_is_padded_with_drafts():
    assert run_v2_step([13, 11], row_offsets=(0, 4, 5))[0] == [5, 0, 0, 0, 0]


def test_v2_finds_a_first_token_after_adaptive_verification_drops_drafts():
    eos_logits, _ = run_v2_step([15, 10], row_offsets=(0, 2, 3), scheduled_offsets=(0, 4, 5))
    assert eos_logits == [0, 0, 5]


def test_v2_reports_logits_in_the_right_rows_after_adaptive_verification_drops_drafts():
    scores = Fake(logprob_token_ids=torch.ones(4, 1), logprobs=torch.full((4, 1), -1.0))
    run_v2_step([15, 15], row_offsets=(0, 1, 4), scheduled_offsets=(0, 3, 6), logprobs=scores)
    assert scores.logprobs[:, 0].tolist() == [-1, 0, 0, 0]


def test_v1_does_no_tensor_work_after_the_first_token():
    config = Fake(model_config=Fake(head_dtype=torch.float32))
    gate = runner_v1.GateProcessorV1(config, None, False)
    runner = Fake(
        device=torch.device("meta"),
        discard_request_mask=Fake(np=[False, False]),
        input_batch=Fake(generators={}, logitsprocs=Fake(non_argmax_invariant=[gate])),
        sampler=torch.nn.Module(),
    )
    hook, output = make_hook(), []
    runner_v1.attach_hook(runner, hook)
    gate.update_state(Fake(added=[(1, make_sampling_params(), [7], output)], removed=[], moved=[]))
    eos_logits, operation_count = run_step(hook, gate.apply)
    assert (eos_logits, operation_count > 0) == ([0, 5], True)
    output.append(3)
    gate.update_state(None)
    assert run_step(hook, gate.apply) == ([0, 0], 0)
