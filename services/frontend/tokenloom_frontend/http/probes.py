"""What load balancers ask, with no token: health, and the gauges that an inference gateway routes by."""

import asyncio
import time

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest
from starlette.requests import Request

from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.catalog import Catalog
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.http.replies import HttpReply

# However many ask, the executors are asked no more often than this.
_FRESH_SECONDS = 0.05


class BalancerProbes:
    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        self._catalog = catalog
        self._gate = gate
        self._lock = asyncio.Lock()
        self._measured_at = 0.0
        self._registry = CollectorRegistry()
        # Under vLLM's names, which the Gateway API's inference extension reads with no configuration.
        self._waiting = self._gauge("num_requests_waiting", "Sequences that wait for their turn.")
        self._running = self._gauge("num_requests_running", "Sequences that hold pages.")
        self._kv_use = [
            self._gauge(name, "The share of KV pages in use, from 0 to 1.")
            for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc")
        ]

    async def health(self, _: Request, reply: HttpReply) -> None:
        if self._gate.draining:
            raise RequestError("DRAINING", "this frontend is stopping")
        if not any(model.pool.ready for model in self._catalog):
            raise RequestError("NOT_READY", "no executor is ready")
        await reply.whole(b'{"status":"ok"}')

    async def gauges(self, _: Request, reply: HttpReply) -> None:
        async with self._lock:
            if time.monotonic() - self._measured_at > _FRESH_SECONDS:
                await self._measure()
                self._measured_at = time.monotonic()
        await reply.whole(generate_latest(self._registry), content_type=CONTENT_TYPE_LATEST)

    async def _measure(self) -> None:
        ready = [answer.stats for answer in await self._catalog.stats() if answer.stats.ready]
        self._waiting.set(sum(stats.waiting for stats in ready))
        self._running.set(sum(stats.running for stats in ready))
        total = sum(stats.total_pages for stats in ready)
        for gauge in self._kv_use:
            # With no executor there is no room, which must not read as idle. An encoder has no pages to fill.
            gauge.set(sum(stats.held_pages for stats in ready) / max(total, 1) if ready else 1)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"vllm:{name}", meaning, registry=self._registry)
