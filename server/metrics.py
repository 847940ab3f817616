"""Prometheus metrics. Every label has a small fixed set of values, and none comes from a caller."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)

from logitgate.gate.protocol.receipts import Verdict

ENGINE_REPORTED_METRIC = "logitgate_engine_reported_seconds"
LOAD_METRICS = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
)
"""The gauges that load balancers read."""

type RetryResult = Literal[
    "retried", "exhausted", "several_choices", "no_tokens", "no_time", "overloaded", "render_failed"
]

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_APPROVAL_BUCKETS = (5, 15, 30, 60, 120, 300, 900, 3600, 14_400, 86_400)
_SCORE_BUCKETS = (-40, -20, -10, -5, -2, 0, 2, 3, 4, 5, 10)
_MARGIN_BUCKETS = (-16, -8, -4, -2, -1, 0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)


class Metrics:
    """The metrics of one HTTP process, including those of its engines."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.engines: list[CollectorRegistry] = []
        ProcessCollector(registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, labels, namespace="logitgate", registry=registry)

        def gauge(name: str, description: str, *labels: str) -> Gauge:
            return Gauge(name, description, labels, namespace="logitgate", registry=registry)

        def histogram(name: str, description: str, buckets: Iterable[float]) -> Histogram:
            return Histogram(
                name,
                description,
                ["host"],
                namespace="logitgate",
                registry=registry,
                buckets=list(buckets),
            )

        self.requests = counter(
            "requests", "Requests to a model route.", "host", "decision", "outcome"
        )
        self.violations = counter("violations", "Requests stopped by the backstop.", "host")
        self.edit_failures = counter(
            "edit_failures", "Edits that could not be applied.", "host", "code"
        )
        self.grant_refusals = counter("grant_refusals", "Grants refused.", "reason")
        self.dropped_fields = counter("dropped_fields", "Unknown fields of requests.", "route")
        self._verdicts = counter(
            "verdicts",
            "Verdicts of each judge.",
            "host",
            "judge",
            "name",
            "verdict",
            "mode",
            "reason",
        )
        self.masks = counter(
            "masks", "Values and tool results that were masked.", "host", "judge", "name", "target"
        )
        self.tool_retries = counter(
            "tool_retries", "Denied tool calls on a host with retries.", "host", "result"
        )
        self.limits_exceeded = counter(
            "limits_exceeded", "Tool calls past a limit.", "host", "tool", "result"
        )
        self.approvals = counter("approvals", "Steps of approvals.", "host", "event")
        self.webhooks = counter("approval_webhooks", "Webhook deliveries.", "host", "result")
        self.approval_delay = histogram(
            "approval_seconds",
            "Time from an approval's creation to its decision.",
            _APPROVAL_BUCKETS,
        )
        self.waiting_replies = gauge("waiting_replies", "Replies that wait for a person.", "host")
        self.latency = histogram(
            "request_seconds", "Time to the end of a served request.", _LATENCY_BUCKETS
        )
        self.first_token = histogram(
            "first_token_seconds", "Time to the checked first token.", _LATENCY_BUCKETS
        )
        self.score = histogram("gate_score", "The applied score.", _SCORE_BUCKETS)
        self.margin = histogram(
            "margin", "Margins of allowed answers and of revise actions.", _MARGIN_BUCKETS
        )
        self.in_flight = gauge("in_flight", "Accepted requests that have not ended.", "host")
        self.queued = gauge("queued", "Accepted requests without a first token.", "host")
        self.capacity = gauge("capacity", "The host's max_requests.", "host")
        self.engine_up = gauge("engine_up", "1 while the host's engine answers.", "host")
        self.log_up = gauge("log_up", "1 while the audit log can be written.")
        self.reloads = counter("reloads", "Reloads of the config, by how they ended.", "result")
        self.config_up = gauge("config_up", "1 while the config on disk is the policy in force.")
        self.config_up.set(1)
        self.restart_needed = gauge("restart_needed", "1 while a change waits for a restart.")
        self.policy_info = gauge("policy_info", "The policy in force.", "host", "policy_sha256")
        self.ready = gauge("ready", "1 while /ready is true.")
        self.host_info = gauge(
            "host_info",
            "The model and gate of a host.",
            "host",
            "kind",
            "model",
            "revision",
            "gate_sha256",
        )
        build_info = gauge("build_info", "The version of logitgate.", "version")
        build_info.labels(version("logitgate")).set(1)

    def initialize_call_series(self, host: str, limited_tools: Iterable[str]) -> None:
        """Create the series at 0, because `increase()` misses a counter that starts at 1."""
        for result in get_args(RetryResult.__value__):
            self.tool_retries.labels(host, result)
        for event in ("requested", "approved", "rejected", "consumed", "timeout", "max_pending"):
            self.approvals.labels(host, event)
        for result in ("delivered", "failed"):
            self.webhooks.labels(host, result)
        for tool, result in itertools.product(limited_tools, ("denied", "approved")):
            self.limits_exceeded.labels(host, tool, result)
        self.approval_delay.labels(host)
        self.waiting_replies.labels(host)

    def count_verdict(self, host: str, verdict: Verdict) -> None:
        decision = "allow" if verdict.allow else "deny"
        mode = "enforce" if verdict.enforced else "shadow"
        self._verdicts.labels(
            host, verdict.judge, verdict.name, decision, mode, verdict.reason or ""
        ).inc()

    def collect(self) -> Iterator[Metric]:
        registries = (self._registry, *self.engines)
        return merge_families(family for registry in registries for family in registry.collect())


def merge_families(families: Iterable[Metric]) -> Iterator[Metric]:
    """Merge the samples of families that have the same name."""
    families_by_name: dict[str, Metric] = {}
    for family in families:
        if families_by_name.setdefault(family.name, family) is not family:
            families_by_name[family.name].samples += family.samples
    return iter(families_by_name.values())


def render_exposition(families: Iterable[Metric]) -> bytes:
    return generate_latest(_StaticCollector(families))


@dataclass(frozen=True)
class _StaticCollector:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families
