"""Loaded by every Python process that a test starts."""

import atexit
import gc
import ipaddress
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace

# Garbage collection takes a seventh of vLLM's import time, and most of a process's exit time.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

if "TEST_FORK_ENGINES" in os.environ:
    # A server with many engines then imports vLLM once for them all.
    multiprocessing.set_forkserver_preload(["vllm.v1.engine.core", "vllm.v1.worker.cpu_worker"])
    multiprocessing.context._concrete_contexts["spawn"] = multiprocessing.get_context("forkserver")

if os.environ.get("TRITON_INTERPRET") == "1":
    # vLLM runs its V2 runner on a CPU only if Triton lists a CPU backend.
    import triton.backends

    inactive_driver = SimpleNamespace(is_active=lambda: False)
    triton.backends.backends["cpu"] = SimpleNamespace(driver=inactive_driver)

    # Triton's interpreter cannot run the kernel for top-p, so vLLM's torch version replaces it.
    def _apply_top_k_top_p(logits, k, p):
        sampler = sys.modules["vllm.v1.sample.ops.topk_topp_sampler"]
        return sampler.apply_top_k_top_p_pytorch(logits, k, p)

    sys.modules["vllm.v1.sample.ops.topk_topp_triton"] = SimpleNamespace(
        apply_top_k_top_p_triton=_apply_top_k_top_p,
        reset_buffer_cache=lambda: None,
        **dict.fromkeys(
            ["_topk_topp", "_topp_split_mask", "_topp_split_stats", "_topp_split_step"]
        ),
    )


def _refuse_outside_calls(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    try:
        is_loopback = host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = False
    if not is_loopback:
        with Path(os.environ["TEST_OUTSIDE_CALLS"]).open("a") as record:
            print(event, host, file=record)
        raise OSError(f"A test server tried to reach {host}.")


if "TEST_OUTSIDE_CALLS" in os.environ:
    sys.addaudithook(_refuse_outside_calls)
