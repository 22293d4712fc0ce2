"""What Python's gRPC alone costs on token_path's route: three processes, and none of Tokenloom's code.

A source sends one message a step, a relay writes it to every stream, and a client reads those.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import queue
import statistics
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import uvloop

from tests.support.processes import free_port

STEP_SECONDS = 0.008
METHOD = "/floor/Stream"


def handlers(function):
    handler = grpc.unary_stream_rpc_method_handler(function)
    return [grpc.method_handlers_generic_handler("floor", {"Stream": handler})]


def source(port):
    """As in an executor, one thread ends the steps and another sends them. A message is its step's end."""
    outbox = queue.SimpleQueue()
    linked = threading.Event()
    server = grpc.server(ThreadPoolExecutor(1), handlers(lambda *_: linked.set() or iter(outbox.get, None)))
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    linked.wait()
    end = time.perf_counter()
    while True:
        end += STEP_SECONDS
        time.sleep(max(end - time.perf_counter(), 0))
        outbox.put(struct.pack("d", end))


async def relay(port, source_port):
    """A stream that falls behind gets only the newest step, as if the tokens between were joined."""
    writers, newest, expected = set(), b"", 0

    async def stream(request, context):
        """The request is how many streams there will be. None starts before all are open."""
        nonlocal expected
        expected = int(request)
        writers.add(ready := asyncio.Event())
        try:
            with contextlib.suppress(grpc.aio.BaseError):
                while await ready.wait():
                    ready.clear()
                    await context.write(newest)
        finally:
            writers.discard(ready)

    server = grpc.aio.server(handlers=handlers(stream))
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{source_port}") as channel:
        async for step in channel.unary_stream(METHOD)(b"", wait_for_ready=True):
            newest = step
            for ready in writers if len(writers) >= expected else ():
                ready.set()


def run_relay(*ports):
    uvloop.run(relay(*ports))


async def measure(port, relay_pid, streams, messages):
    delays, gaps = [], []

    async def read(call):
        last = None
        for _ in range(messages):
            (end,), now = struct.unpack("d", await call.read()), time.perf_counter()
            delays.append(now - end)
            gaps.extend([now - last] if last else [])
            last = now

    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        calls = [channel.unary_stream(METHOD)(b"%d" % streams, wait_for_ready=True) for _ in range(streams)]
        await asyncio.gather(*(call.read() for call in calls))
        before = sum(psutil.Process(relay_pid).cpu_times()[:2])
        await asyncio.gather(*map(read, calls))
        seconds = sum(psutil.Process(relay_pid).cpu_times()[:2]) - before
    # With many, a client that falls behind would measure its own backlog.
    lone = (
        {"step end to client, median ms": round(statistics.median(delays) * 1e3, 3)} if streams == 1 else {}
    )
    return {
        "streams": streams,
        **lone,
        "gap p99 ms": round(statistics.quantiles(gaps, n=100)[-1] * 1e3, 1),
        "relay CPU us a message": round(seconds / len(delays) * 1e6, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16, 64, 256])
    parser.add_argument("--messages", type=int, default=500, help="for each stream")
    options = parser.parse_args()
    spawn, port, source_port = multiprocessing.get_context("spawn"), free_port(), free_port()
    spawn.Process(target=source, args=[source_port], daemon=True).start()
    (middle := spawn.Process(target=run_relay, args=[port, source_port], daemon=True)).start()
    for streams in options.streams:
        print(json.dumps(uvloop.run(measure(port, middle.pid, streams, options.messages))), flush=True)


if __name__ == "__main__":
    main()
