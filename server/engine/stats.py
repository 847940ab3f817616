"""vLLM's own metrics, in one registry for each engine."""

import bisect
import copy
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from prometheus_client import REGISTRY, CollectorRegistry, Gauge, Histogram, Metric
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats, MultiModalCacheStats, SchedulerStats

from logitgate.server.metrics import ENGINE_REPORTED_METRIC

STEP_BATCH_SIZE = 64
GLOBAL_STATE_LOCK = threading.Lock()
"""Held while a starting engine changes vLLM's process-wide state."""


class _StepStats(NamedTuple):
    timestamp: float
    scheduler: SchedulerStats | None
    iteration: IterationStats | None
    mm_cache: MultiModalCacheStats | None


class EngineStatLogger(PrometheusStatLogger):
    """Records the same values as vLLM's logger, in batches and in a registry of its own.

    In the global registry, each new engine would unregister the metrics of the others.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._pending_steps: dict[int, list[_StepStats]] = defaultdict(list)
        self.registry = CollectorRegistry()
        # As the first collector, `collect` records the pending steps before each scrape.
        self.registry.register(self)
        with GLOBAL_STATE_LOCK:
            super().__init__(*args, **kwargs)
            self._move_collectors()
        report_time = Gauge(
            ENGINE_REPORTED_METRIC,
            "When this process last received the engine's load, in Unix time.",
            ["model_name", "engine"],
            registry=self.registry,
        )
        labels = self.per_engine_labelvalues.items()
        self._report_times = {rank: report_time.labels(*values) for rank, values in labels}

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        mm_cache_stats: MultiModalCacheStats | None = None,
        engine_idx: int = 0,
    ) -> None:
        steps = self._pending_steps[engine_idx]
        steps.append(_StepStats(time.time(), scheduler_stats, iteration_stats, mm_cache_stats))
        if len(steps) >= STEP_BATCH_SIZE:
            self.collect()

    def collect(self) -> Iterable[Metric]:
        steps_by_rank, self._pending_steps = self._pending_steps, defaultdict(list)
        for rank, steps in steps_by_rank.items():
            self._record_scheduler_stats(rank, [step for step in steps if step.scheduler])
            self._record_iterations(rank, [step.iteration for step in steps if step.iteration])
            for step in steps:
                if step.mm_cache:
                    super().record(None, None, step.mm_cache, rank)
        return ()

    def log_engine_initialized(self) -> None:
        with GLOBAL_STATE_LOCK:
            super().log_engine_initialized()
            self._move_collectors()

    def _record_scheduler_stats(self, rank: int, steps: list[_StepStats]) -> None:
        """Skip each step that only sets gauges, unless it is the last."""
        for step in steps:
            if step is steps[-1] or _has_counter_updates(step.scheduler):
                super().record(step.scheduler, None, None, rank)
        if steps:
            self._report_times[rank].set(steps[-1].timestamp)

    def _record_iterations(self, rank: int, iterations: list[IterationStats]) -> None:
        """Record decode-only steps and all inter-token latencies in bulk."""
        latencies: list[float] = []
        decode_token_counts: list[int] = []
        for stats in iterations:
            latencies += stats.inter_token_latencies_iter
            if _is_decode_only(stats):
                decode_token_counts.append(stats.num_generation_tokens)
            else:
                # Other loggers may hold the same object.
                remainder = copy.copy(stats)
                remainder.inter_token_latencies_iter = []
                super().record(None, remainder, None, rank)
        self.counter_generation_tokens[rank].inc(sum(decode_token_counts))
        _observe_values(self.histogram_iteration_tokens[rank], decode_token_counts)
        _observe_values(self.histogram_inter_token_latency[rank], latencies)

    def _move_collectors(self) -> None:
        for collector in list(REGISTRY._collector_to_names):
            if getattr(collector, "_name", "").startswith("vllm:"):
                REGISTRY.unregister(collector)
                self.registry.register(collector)


def _has_counter_updates(stats: SchedulerStats) -> bool:
    return bool(
        stats.prefix_cache_stats.queries
        or stats.prefix_cache_stats.hits
        or stats.connector_prefix_cache_stats
        or stats.spec_decoding_stats
        or stats.kv_connector_stats
        or stats.ec_connector_stats
        or stats.perf_stats
        or stats.kv_cache_eviction_events
    )


def _is_decode_only(stats: IterationStats) -> bool:
    """Whether no request started, finished or was preempted in the step."""
    return not (
        stats.time_to_first_tokens_iter or stats.finished_requests or stats.num_preempted_reqs
    )


def _observe_values(histogram: Histogram, values: Iterable[float]) -> None:
    """Equivalent to `histogram.observe` for each value, with one update for each bucket."""
    bucket_counts: Counter[int] = Counter()
    total = 0.0
    for value, count in Counter(values).items():
        bucket_counts[bisect.bisect_left(histogram._upper_bounds, value)] += count
        total += value * count
    histogram._sum.inc(total)
    for index, count in bucket_counts.items():
        histogram._buckets[index].inc(count)
