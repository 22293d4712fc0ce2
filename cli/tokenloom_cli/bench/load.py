"""The load generator. It shares cores with what it measures, so it does little for each message."""

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any

import grpc
import uvloop

import tokenloom
from tokenloom._errors import from_rpc_error
from tokenloom._prompts import prompt_message
from tokenloom.v1 import inference_pb2, inference_pb2_grpc
from tokenloom.v1.inference_pb2 import GenerateRequest
from tokenloom_cli.bench.http_streams import HttpStreams
from tokenloom_cli.bench.report import Report, Trace, summarize

# Sends one request, and fills in its trace.
Sender = Callable[[Trace], Awaitable[None]]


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
    arrivals. Other keywords, such as `token`, `tls` and `timeout`, go to the client. An address that is
    a URL stands for any server of OpenAI's API, and takes only `token` and `tls`.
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

    async def measure(senders: list[Sender]) -> Report:
        load = _Load(senders, on_done)
        start, cpu_start = time.perf_counter(), time.process_time()
        await (load.at_rate(rate, seed) if rate else load.at_concurrency(concurrency or 1))
        return summarize(load.traces, time.perf_counter() - start, time.process_time() - cpu_start)

    # Both connect first, which is no part of a request's latency.
    async def over_grpc() -> Report:
        async with tokenloom.AsyncClient(address, **client_arguments) as client:
            await client.check_health()
            stub = inference_pb2_grpc.InferenceServiceStub(client.channel)
            stream = partial(stub.GenerateStream, **client.call_arguments())
            return await measure([partial(_send, stream, request) for request in requests])

    async def over_http() -> Report:
        with contextlib.closing(HttpStreams(address, **client_arguments)) as streams:
            await streams.open(concurrency or 1)
            return await measure([partial(streams.send, streams.encode(request)) for request in requests])

    return uvloop.run(over_http() if is_url(address) else over_grpc())


def is_url(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def poisson_gaps(rate: float, seed: int) -> Iterator[float]:
    generator = random.Random(seed)
    while True:
        yield generator.expovariate(rate)


class _Load:
    def __init__(self, senders: list[Sender], on_done: Callable[[Trace], None]) -> None:
        self.traces: list[Trace] = []
        self._senders = iter(senders)
        self._on_done = on_done

    async def at_concurrency(self, streams: int) -> None:
        async def work() -> None:
            for send in self._senders:
                await self._trace(send, time.perf_counter())

        await asyncio.gather(*(work() for _ in range(streams)))

    async def at_rate(self, rate: float, seed: int) -> None:
        due = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for send, gap in zip(self._senders, poisson_gaps(rate, seed), strict=False):
                await asyncio.sleep(due - time.perf_counter())
                # A timer may also fire a little early.
                tasks.create_task(self._trace(send, min(due, time.perf_counter())))
                due += gap

    async def _trace(self, send: Sender, start: float) -> None:
        trace = Trace(start)
        self.traces.append(trace)
        await send(trace)
        self._on_done(trace)


async def _send(stream: Callable[[GenerateRequest], Any], request: GenerateRequest, trace: Trace) -> None:
    message = inference_pb2.GenerateStreamResponse()
    try:
        async for message in stream(request):
            before = len(trace.token_ids)
            for choice in message.choices:
                trace.token_ids += choice.token_ids
            if len(trace.token_ids) > before:
                trace.arrivals.append(time.perf_counter())
    except grpc.RpcError as rpc_error:
        error = from_rpc_error(rpc_error)
        trace.reason, trace.message = error.reason or error.code.name, error.message
    trace.prompt_tokens, trace.cached_tokens = message.usage.prompt_tokens, message.usage.cached_tokens
