"""The load generator. It shares cores with what it measures, so it does little for each message."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc
import uvloop

import tokenloom
from tokenloom._errors import from_rpc_error
from tokenloom._prompts import prompt_message
from tokenloom.v1 import inference_pb2, inference_pb2_grpc
from tokenloom.v1.inference_pb2 import GenerateRequest
from tokenloom_cli.bench.report import Report, Trace, summarize


def run_load(
    address: str,
    prompts: Sequence[tokenloom.Prompt],
    output_tokens: int,
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    overrides: GenerateRequest | Sequence[GenerateRequest] | None = None,
    ignore_eos: bool = True,
    seed: int = 0,
    on_done: Callable[[Trace], None] = lambda _: None,
    **client_arguments: Any,
) -> Report:
    """Streams one greedy request for each prompt: `concurrency` at once, or `rate` a second on average.

    `overrides` is merged into every request, or has one entry for each. `seed` fixes the Poisson
    arrivals. Other keywords, such as `token`, `tls` and `timeout`, go to the client.
    """
    if (concurrency is None) == (rate is None) or not (concurrency or rate or 0) > 0:
        raise ValueError("give either a concurrency or a rate, above 0")
    if overrides is None or isinstance(overrides, GenerateRequest):
        overrides = [overrides or GenerateRequest()] * len(prompts)
    requests = []
    for prompt, override in zip(prompts, overrides, strict=True):
        stopping = inference_pb2.Stopping(max_tokens=output_tokens, ignore_eos=ignore_eos)
        request = GenerateRequest(prompt=prompt_message(prompt), stopping=stopping)
        request.sampling.temperature = 0
        request.MergeFrom(override)
        requests.append(request)

    async def measure() -> Report:
        async with tokenloom.AsyncClient(address, **client_arguments) as client:
            # Connecting is no part of the first request's latency.
            await client.check_health()
            load = _Load(client, requests, on_done)
            start, cpu_start = time.perf_counter(), time.process_time()
            await (load.at_rate(rate, seed) if rate else load.at_concurrency(concurrency or 1))
            return summarize(load.traces, time.perf_counter() - start, time.process_time() - cpu_start)

    return uvloop.run(measure())


def poisson_gaps(rate: float, seed: int) -> Iterator[float]:
    generator = random.Random(seed)
    while True:
        yield generator.expovariate(rate)


class _Load:
    def __init__(
        self, client: tokenloom.AsyncClient, requests: list[GenerateRequest], on_done: Callable[[Trace], None]
    ) -> None:
        self.traces: list[Trace] = []
        self._stream = inference_pb2_grpc.InferenceServiceStub(client.channel).GenerateStream
        self._arguments = client.call_arguments()
        self._requests = iter(requests)
        self._on_done = on_done

    async def at_concurrency(self, streams: int) -> None:
        async def work() -> None:
            for request in self._requests:
                await self._send(request, time.perf_counter())

        await asyncio.gather(*(work() for _ in range(streams)))

    async def at_rate(self, rate: float, seed: int) -> None:
        due = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for request, gap in zip(self._requests, poisson_gaps(rate, seed), strict=False):
                await asyncio.sleep(due - time.perf_counter())
                # A timer may also fire a little early.
                tasks.create_task(self._send(request, min(due, time.perf_counter())))
                due += gap

    async def _send(self, request: GenerateRequest, start: float) -> None:
        trace = Trace(start)
        self.traces.append(trace)
        message = inference_pb2.GenerateStreamResponse()
        try:
            async for message in self._stream(request, **self._arguments):
                before = len(trace.token_ids)
                for choice in message.choices:
                    trace.token_ids += choice.token_ids
                if len(trace.token_ids) > before:
                    trace.arrivals.append(time.perf_counter())
        except grpc.RpcError as rpc_error:
            error = from_rpc_error(rpc_error)
            trace.reason, trace.message = error.reason or error.code.name, error.message
        trace.prompt_tokens, trace.cached_tokens = message.usage.prompt_tokens, message.usage.cached_tokens
        self._on_done(trace)
