"""Embeds passages of mixed lengths through our server, and in process with two peers.

python -m benchmarks.embedding
"""

import argparse
import math
import random
import shlex
import statistics
import time
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

import tokenloom
from benchmarks.cpu.rounds import header, row
from tests.support.processes import stack
from tokenloom_kernels.cpu.threads import usable_cores

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256


def passages(count):
    """Runs of 5 to 150 words of Python's language reference, as many for each doubling of the length."""
    rng, words = random.Random(0), [word for word in " ".join(topics.values()).split() if word.isalpha()]
    lengths = [round(math.exp(rng.uniform(math.log(5), math.log(150)))) for _ in range(count)]
    starts = [rng.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def onnx_runtime(batch_size):
    """Batches are sorted by their count of tokens, which leaves the least padding."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)

    def embed(texts):
        encoded = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = sorted(range(len(texts)), key=lambda n: -len(encoded[n])), [None] * len(texts)
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            ids, mask, types = np.zeros((3, len(batch), len(encoded[batch[0]])), np.int64)
            for line, n in enumerate(batch):
                ids[line, : len(encoded[n])], mask[line, : len(encoded[n])] = encoded[n], 1
            [states] = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
            for line, n in enumerate(batch):
                total = states[line, : len(encoded[n])].sum(0)
                vectors[n] = total / np.linalg.norm(total)
        return vectors

    return embed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--passages", type=int, default=2000, help="at most 2,048")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="for the peers")
    parser.add_argument("--flags", type=shlex.split, default=[], help="for Tokenloom")
    options = parser.parse_args()
    torch.set_num_threads(usable_cores())
    texts, library = passages(options.passages), SentenceTransformer(MODEL, device="cpu")
    with (
        stack(MODEL, "--device", "cpu", "--log-level", "warning", *options.flags) as service,
        tokenloom.Client(service.address) as client,
    ):
        systems = {
            "Tokenloom": lambda texts: client.embed(texts, truncate=True).vectors,
            "sentence-transformers": lambda texts: library.encode(texts, batch_size=options.batch_size),
            "ONNX Runtime, fp32": onnx_runtime(options.batch_size),
        }
        warm = [np.array(embed(texts[:64])) for embed in systems.values()]
        assert all((warm[0] * theirs).sum(1).min() > 0.9995 for theirs in warm[1:]), "the vectors differ"
        seconds = {name: [] for name in systems}
        for _ in range(options.rounds):
            for name, embed in systems.items():
                start = time.perf_counter()
                embed(texts)
                seconds[name].append(time.perf_counter() - start)
    tokens = sum(map(len, library.tokenizer(texts, truncation=True).input_ids))
    print(f"{MODEL}: {len(texts):,} passages, {tokens:,} tokens\n")
    header("System", "Passages a second", "Tokenloom's speed over it")
    for name, own in seconds.items():
        ratio = statistics.median(
            theirs / ours for theirs, ours in zip(own, seconds["Tokenloom"], strict=True)
        )
        row(name, f"{len(texts) / statistics.median(own):.0f}", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
