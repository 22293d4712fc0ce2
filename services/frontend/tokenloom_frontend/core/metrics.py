"""What a frontend counts, and its executors' GetStats, for Prometheus."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from tokenloom.v1 import inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.histogram import Histogram
from tokenloom_common.ports import check_port
from tokenloom_frontend.core.catalog import Catalog

_LABELS = ["executor", "model"]
_EXECUTOR_GAUGES = {
    "running": "Sequences that hold pages.",
    "waiting": "Sequences that wait for their turn.",
    "total_pages": "Pages in the KV pool.",
    "free_pages": "Pages that hold nothing.",
    "cached_pages": "Pages kept for their prefix, which can be evicted.",
    "held_pages": "Pages in use.",
}
_EXECUTOR_COUNTERS = {
    "steps": "Forward passes.",
    "computed_tokens": "Rows that the model ran.",
    "preemptions": "Sequences that lost their pages, to be computed again.",
    "restored_tokens": "Tokens whose KV came from host memory or the store.",
    "drafted_tokens": "Tokens that were drafted.",
    "accepted_tokens": "Drafted tokens that the model went on to draw.",
}
_TIER_COUNTERS = {
    "hits": "Blocks and recurrent states that a tier gave back.",
    "read_bytes": "Bytes that it gave back.",
    "written_bytes": "Bytes that it took.",
    "errors": "Its operations that failed or were late, and its damaged records.",
    "dropped_writes": "Blocks and recurrent states that it was too slow, or unable, to take.",
}
_EXECUTOR_HISTOGRAMS = {
    "queue_seconds": "From a sequence's arrival to its first step.",
    "batch_tokens": "Rows in a step.",
    "step_seconds": "A step's duration.",
}


class Metrics:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._loop = asyncio.get_running_loop()
        self._registry = registry = CollectorRegistry()
        self.first_token_seconds = Histogram()
        self.token_gap_seconds = Histogram()
        self.in_flight = Gauge("tokenloom_requests_in_flight", "Admitted calls.", registry=registry)
        self.bytes_in_flight = Gauge(
            "tokenloom_bytes_in_flight", "What calls hold of the byte budget.", registry=registry
        )
        counter = partial(Counter, namespace="tokenloom", registry=registry)
        self.resubmissions = counter("resubmissions", "Requests that lost an executor.")
        self._requests = counter("requests", "Calls that have ended.", ["method"])
        self._failures = counter("failures", "Calls that failed.", ["reason"])
        usage = inference_pb2.Usage.DESCRIPTOR.fields_by_name
        self._tokens = {name: counter(name, f"The sum of Usage.{name}.", ["tenant"]) for name in usage}

    def add_tenants(self, tenants: Iterable[str]) -> None:
        """A counter that first appears with a count loses it to Prometheus's `rate` and `increase`."""
        for tenant in tenants:
            self.count_tokens(tenant, dict.fromkeys(self._tokens, 0))

    def count_call(self, method: str, failure: str) -> None:
        self._requests.labels(method).inc()
        if failure:
            self._failures.labels(failure).inc()

    def count_tokens(self, tenant: str, usage: Mapping[str, int]) -> None:
        for name, count in usage.items():
            self._tokens[name].labels(tenant).inc(count)

    def serve(self, host: str, port: int) -> None:
        check_port(host, port)
        ProcessCollector(registry=self._registry)
        self._registry.register(self)
        start_http_server(port, host.strip("[]"), self._registry)

    def collect(self) -> Iterator[Metric]:
        """Runs on the HTTP server's thread."""
        for name, meaning, histogram in [
            ("first_token_seconds", "From a call's arrival to its first token.", self.first_token_seconds),
            ("token_gap_seconds", "Between a choice's tokens, as they arrive.", self.token_gap_seconds),
        ]:
            family = HistogramMetricFamily(f"tokenloom_{name}", meaning)
            _add_histogram(family, [], histogram.to_proto())
            yield family
        stats = asyncio.run_coroutine_threadsafe(self._catalog.stats(), self._loop)
        yield from _executor_metrics(stats.result())


def _executor_metrics(answers: list[executor_pb2.GetStatsResponse]) -> Iterator[Metric]:
    ready = GaugeMetricFamily("tokenloom_executor_ready", "1 if it takes new work.", labels=_LABELS)
    for answer in answers:
        ready.add_metric([answer.stats.address, answer.stats.model], answer.stats.ready)
    yield ready
    # Zeros for one that didn't answer would read as counters that were reset.
    labelled = [([a.stats.address, a.stats.model], a) for a in answers if a.stats.fingerprint]
    sessions = GaugeMetricFamily("tokenloom_executor_sessions", "Open sessions.", labels=_LABELS)
    for labels, answer in labelled:
        sessions.add_metric(labels, len(answer.stats.sessions))
    yield sessions
    for name, meaning in (_EXECUTOR_GAUGES | _EXECUTOR_COUNTERS).items():
        kind = GaugeMetricFamily if name in _EXECUTOR_GAUGES else CounterMetricFamily
        family = kind(f"tokenloom_executor_{name}", meaning, labels=_LABELS)
        for labels, answer in labelled:
            family.add_metric(labels, getattr(answer if hasattr(answer, name) else answer.stats, name))
        yield family
    for name, meaning in _TIER_COUNTERS.items():
        by_tier = CounterMetricFamily(f"tokenloom_executor_tier_{name}", meaning, labels=[*_LABELS, "tier"])
        for labels, answer in labelled:
            for tier in answer.tiers:
                by_tier.add_metric([*labels, tier.name], getattr(tier, name))
        yield by_tier
    for name, meaning in _EXECUTOR_HISTOGRAMS.items():
        histograms = HistogramMetricFamily(f"tokenloom_executor_{name}", meaning, labels=_LABELS)
        for labels, answer in labelled:
            if answer.HasField(name):
                _add_histogram(histograms, labels, getattr(answer, name))
        yield histograms


def _add_histogram(
    family: HistogramMetricFamily, labels: list[str], histogram: executor_pb2.Histogram
) -> None:
    bounds = [*map(str, histogram.upper_bounds), "+Inf"]
    buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
    family.add_metric(labels, buckets, histogram.sum)
