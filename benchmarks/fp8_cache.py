"""What --fp8-kv-cache does to log-probabilities, beside what 16-bit rounding of the cache does.

All else is float32 on the reference kernels, which round the cache as the CUDA kernels do. It needs no GPU.

python -m benchmarks.fp8_cache TEXT [MODEL ...]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.cpu.rounds import SMALL
from tests.support.direct_model import DirectModel
from tokenloom_kernels.interface import FP8


def rows_for(name, text, length):
    tokens = AutoTokenizer.from_pretrained(name)(text).input_ids[:length]
    direct, actual = DirectModel(name), torch.tensor(tokens[1:])[:, None]
    for dtype in (torch.float32, torch.bfloat16, FP8):
        direct.kernels.cache_dtype = dtype
        logprobs = direct.logprobs(tokens[:-1])
        if dtype == torch.float32:
            exact = logprobs
        chosen = logprobs.gather(1, actual)
        errors = (chosen - exact.gather(1, actual)).abs()
        divergence = (exact.exp() * (exact - logprobs)).sum(1).mean()
        same = (logprobs.argmax(1) == exact.argmax(1)).float().mean()
        yield (
            f"| {name} | {str(dtype).removeprefix('torch.')} | {(-chosen.mean()).exp():.2f} | "
            f"{errors.mean():.3f} | {errors.max():.2f} | {divergence:.5f} | {same:.1%} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="*", default=[SMALL])
    parser.add_argument("--tokens", type=int, default=1024)
    options = parser.parse_args()
    print("| Model | Cache | Perplexity | Mean change | Largest change | KL divergence | Same best token |")
    print("|---" * 7 + "|")
    for name in options.models:
        for row in rows_for(name, options.text.read_text(encoding="utf-8"), options.tokens):
            print(row, flush=True)


if __name__ == "__main__":
    main()
