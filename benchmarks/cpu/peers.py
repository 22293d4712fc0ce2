"""The systems that are compared. Each `run` returns the seconds that all its prompts took together."""

import contextlib
import http.client
import json
import shlex
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.cpu.rounds import load
from tests.support.processes import free_port, stack, wait_until
from tests.support.tiny_models import load_reference
from tokenloom_kernels.cpu.threads import usable_cores


@contextlib.contextmanager
def tokenloom(model, *flags):
    with stack(model, "--device", "cpu", "--log-level", "warning", *flags) as service:
        yield lambda prompts, tokens, cached: load(service, prompts, tokens, cached=cached).seconds


@contextlib.contextmanager
def llama_server(command, model, slots, context):
    """llama.cpp's, or a fork's. The command's own flags come last, so that they win."""
    program, *own = command
    program, model, port = str(Path(shutil.which(program)).absolute()), model.absolute(), free_port()
    flags = {"-m": model, "--host": "127.0.0.1", "--port": port, "-t": usable_cores(), "-fa": "on"}
    flags |= {"-np": slots, "-c": slots * context, "--cache-ram": 0}
    command = [program, *(str(word) for pair in flags.items() for word in pair), *own]

    def is_ready():
        assert process.poll() is None, f"this didn't start: {shlex.join(command)}"
        with contextlib.suppress(OSError), _connect(port) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200

    def complete(prompt, tokens, cached):
        # Not streamed, which spares the peer some work. ik_llama.cpp can hang when it streams.
        body = {"prompt": prompt, "n_predict": tokens, "cache_prompt": cached}
        body |= {"temperature": 0, "top_k": 1, "ignore_eos": True}
        with _connect(port) as connection:
            connection.request("POST", "/completion", json.dumps(body))
            answer = json.loads(connection.getresponse().read().decode(errors="replace"))
        # ik_llama.cpp does all the work, and then refuses to send text that isn't UTF-8.
        assert answer.get("tokens_predicted") == tokens or "UTF-8" in str(answer.get("error")), answer

    def run(prompts, tokens, cached):
        with ThreadPoolExecutor(len(prompts)) as pool:
            start = time.perf_counter()
            list(pool.map(lambda prompt: complete(prompt, tokens, cached), prompts))
            return time.perf_counter() - start

    # ik_llama.cpp leaves a log in its working directory.
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process,
    ):
        try:
            wait_until(is_ready, 120)
            yield run
        finally:
            process.kill()


def _connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port))


@contextlib.contextmanager
def transformers(model):
    """`generate` in fp32, in this process."""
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
        return time.perf_counter() - start

    yield run
