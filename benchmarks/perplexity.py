"""Perplexity and executor memory for each weight format, beside llama.cpp on the same file and windows.

python benchmarks/perplexity.py TEXT MODEL-F16.gguf --llama-bin DIR [--checkpoint NAME]
"""

import argparse
import contextlib
import math
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

import tokenloom

WINDOW = 512
KV_PAGES = 64


@contextlib.contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[tokenloom.Client, psutil.Process]]:
    """A client of a fresh service, and its executor's process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tokenloom_cli", "up", "--model", model, "--port", str(port)]
    command += ["--kv-pages", str(KV_PAGES), "--log-level", "error", *flags]
    with subprocess.Popen(command, stdout=sys.stderr) as up, tokenloom.Client(f"127.0.0.1:{port}") as client:
        try:
            while not is_ready(client):
                if up.poll() is not None:
                    sys.exit(f"{model} didn't start")
            yield (
                client,
                next(child for child in psutil.Process(up.pid).children() if "executor" in child.cmdline()),
            )
        finally:
            up.terminate()


def is_ready(client: tokenloom.Client) -> bool:
    with contextlib.suppress(tokenloom.TokenloomError):
        client.wait_until_ready(timeout=1)
        return True
    return False


def measure(text: str, windows: int, model: str, *flags: str) -> tuple[float, float]:
    """Perplexity, and the executor's peak resident megabytes."""
    with serving(model, *flags) as (client, executor):
        # Like llama-perplexity: every window starts with BOS, if the tokenizer adds one, and only the
        # tokens after its middle are scored.
        tokens, bos = client.tokenize(text), client.tokenize("")
        logprobs = []
        for start in range(0, min(windows, len(tokens) // WINDOW) * WINDOW, WINDOW):
            window = [*bos, *tokens[start + len(bos) : start + WINDOW]]
            (score,) = client.score(window[: WINDOW // 2 + 1], [window[WINDOW // 2 + 1 :]]).results
            logprobs += [token.logprob for token in score.tokens]
        (peak_kb,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{executor.pid}/status").read_text())
    return math.exp(-sum(logprobs) / len(logprobs)), int(peak_kb) * 1024 / 1e6


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help=f"UTF-8, of at least {2 * WINDOW} tokens")
    parser.add_argument("gguf", type=Path, help="an F16 file, from which the others are made")
    parser.add_argument(
        "--llama-bin", type=Path, required=True, help="holds llama-perplexity and llama-quantize"
    )
    parser.add_argument("--checkpoint", help="the same model in safetensors, to try --quantize on")
    parser.add_argument("--types", nargs="+", default=["F16", "Q8_0", "Q5_0", "Q4_K_M", "Q4_0"])
    parser.add_argument("--windows", type=int, default=8, help=f"the most windows of {WINDOW} tokens")
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8-sig").rstrip("\n")

    print("| Weights | File, MB | Perplexity | llama.cpp | Executor's peak, MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        (clean := Path(scratch) / "text.txt").write_text(text, encoding="utf-8")
        for kind in options.types:
            path = options.gguf if kind == "F16" else Path(scratch) / "quantized.gguf"
            if kind != "F16":
                run(options.llama_bin / "llama-quantize", options.gguf, path, kind)
            flags = ["-m", path, "-f", clean, "-c", WINDOW, "--chunks", options.windows, "--no-escape"]
            (theirs,) = re.findall(
                r"Final estimate: PPL = (\S+)", run(options.llama_bin / "llama-perplexity", *flags)
            )
            ours, peak = measure(text, options.windows, str(path))
            size = path.stat().st_size / 1e6
            print(f"| GGUF {kind} | {size:.0f} | {ours:.3f} | {float(theirs):.3f} | {peak:.0f} |", flush=True)
    for format in ["none", "q8_0", "q4_0"] if options.checkpoint else []:
        ours, peak = measure(text, options.windows, options.checkpoint, "--quantize", format)
        print(f"| safetensors, `--quantize {format}` | | {ours:.3f} | | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
