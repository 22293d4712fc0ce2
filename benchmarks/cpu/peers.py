"""The systems that are compared. Each `run` returns when the first token came and when the last did."""

import contextlib
import http.client
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.cpu.rounds import load
from tests.support.processes import free_port, stack, wait_until
from tests.support.tiny_models import load_reference
from tokenloom_kernels.cpu.threads import usable_cores


@contextlib.contextmanager
def tokenloom(model):
    def run(prompts, tokens, cached):
        report = load(service, prompts, tokens, cached=cached)
        (first, *_) = report.traces
        return first.arrivals[0] - first.start, report.seconds

    with stack(model, "--device", "cpu", "--log-level", "warning") as service:
        yield run


@contextlib.contextmanager
def llama_server(folder, model, slots, context):
    port = free_port()
    command = [
        folder / "llama-server",
        "-m",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-t",
        usable_cores(),
    ]
    command += ["-fa", "on", "-np", slots, "-c", slots * context, "--cache-ram", 0]

    def is_ready():
        assert process.poll() is None, "llama-server didn't start"
        with contextlib.suppress(OSError), _connect(port) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200

    def stream(prompt, tokens, cached):
        body = {"prompt": prompt, "n_predict": tokens, "cache_prompt": cached}
        body |= {"stream": True, "temperature": 0, "top_k": 1, "ignore_eos": True}
        with _connect(port) as connection:
            connection.request("POST", "/completion", json.dumps(body))
            events = [
                (time.perf_counter(), line) for line in connection.getresponse() if line.startswith(b"data:")
            ]
        assert json.loads(events[-1][1][5:])["tokens_predicted"] == tokens, events[-1][1]
        return events[0][0]

    def run(prompts, tokens, cached):
        with ThreadPoolExecutor(len(prompts)) as pool:
            start = time.perf_counter()
            firsts = list(pool.map(lambda prompt: stream(prompt, tokens, cached), prompts))
            return firsts[0] - start, time.perf_counter() - start

    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(is_ready, 120)
            yield run
        finally:
            process.terminate()


def _connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port))


@contextlib.contextmanager
def transformers(model):
    """`generate` in fp32, in this process. It doesn't stream, so it has no time for the first token."""
    reference = load_reference(model)

    def run(prompts, tokens, cached):
        ids, start = torch.tensor(prompts), time.perf_counter()
        reference.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            do_sample=False,
        )
        return None, time.perf_counter() - start

    yield run
