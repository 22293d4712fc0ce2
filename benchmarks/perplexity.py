"""Perplexity and executor memory for each weight format, beside llama.cpp on the same file and windows.

Needs llama-perplexity and llama-quantize on the PATH.

python -m benchmarks.perplexity TEXT
"""

import argparse
import math
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import tokenloom
from benchmarks.cpu.files import converted
from benchmarks.cpu.rounds import LARGE, SMALL
from tests.support.processes import stack

WINDOW = 512
KV_PAGES = 64


def measure(text: str, windows: int, model: str, *flags: str) -> tuple[float, float]:
    """Perplexity, and the executor's peak resident megabytes."""
    with stack(model, "--kv-pages", KV_PAGES, *flags) as service, tokenloom.Client(service.address) as client:
        # Like llama-perplexity: every window starts with BOS, if the tokenizer adds one, and only the
        # tokens after its middle are scored.
        tokens, bos = client.tokenize(text), client.tokenize("")
        logprobs = []
        for start in range(0, min(windows, len(tokens) // WINDOW) * WINDOW, WINDOW):
            window = [*bos, *tokens[start + len(bos) : start + WINDOW]]
            (score,) = client.score(window[: WINDOW // 2 + 1], [window[WINDOW // 2 + 1 :]]).results
            logprobs += [token.logprob for token in score.tokens]
        return math.exp(-sum(logprobs) / len(logprobs)), service.peak_memory()["executor"] / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help=f"UTF-8, of at least {2 * WINDOW} tokens")
    parser.add_argument("--model", choices=[SMALL, LARGE], default=SMALL)
    parser.add_argument("--quantize", nargs="*", default=["none", "q8_0", "q4_0"], help="from safetensors")
    parser.add_argument("--types", nargs="*", default=["BF16", "Q8_0", "Q5_0", "Q4_K_M", "Q4_0"])
    parser.add_argument("--files", nargs="+", type=Path, default=[], help="GGUF files of any model, besides")
    parser.add_argument("--windows", type=int, default=8, help=f"the most windows of {WINDOW} tokens")
    parser.add_argument(
        "--flags", type=shlex.split, default=[], help="for Tokenloom: --flags=--fast-products"
    )
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8-sig").rstrip("\n")

    print("| Weights | File, MB | Perplexity | llama.cpp | Executor's peak, MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        (clean := Path(scratch) / "text.txt").write_text(text, encoding="utf-8")
        for path in [
            *(converted(options.model, kind, Path(scratch)) for kind in options.types),
            *options.files,
        ]:
            flags = ["-m", path, "-f", clean, "-c", WINDOW, "--chunks", options.windows, "--no-escape"]
            log = subprocess.run(
                list(map(str, ["llama-perplexity", *flags])),
                capture_output=True,
                text=True,
                errors="replace",
            )
            found = re.search(r"Final estimate: PPL = (\S+)", log.stdout + log.stderr)
            if found is None:
                sys.exit(f"llama-perplexity failed:\n{log.stderr[-2000:]}")
            ours, peak = measure(text, options.windows, str(path), *options.flags)
            size = path.stat().st_size / 1e6
            print(
                f"| {path.stem} | {size:.0f} | {ours:.3f} | {float(found[1]):.3f} | {peak:.0f} |", flush=True
            )
    for format in options.quantize:
        ours, peak = measure(text, options.windows, options.model, "--quantize", format, *options.flags)
        print(f"| safetensors, `--quantize {format}` | | {ours:.3f} | | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
