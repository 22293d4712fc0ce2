"""Makes the GGUF files that the engines are compared on. Those already in the folder are kept.

python -m benchmarks.cpu.files FOLDER
"""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from tokenizers import Tokenizer

from benchmarks.cpu.rounds import SMALL
from tests.support.gguf_weights import add_tokenizer, as_type, save, write_gguf
from tokenloom_common.model_files import ModelFiles
from tokenloom_kernels.interface import WeightFormat
from tokenloom_kernels.synthetic import random_blocks

# Llama 3.2 1B's shape, with SmolLM2's vocabulary.
HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, VOCABULARY = 2048, 8192, 16, 32, 8, 49152


def standard_files(folder):
    return [*(converted(SMALL, kind, folder) for kind in ("BF16", "Q8_0", "Q4_0")), random_1b(folder)]


def converted(model, kind, folder):
    """A SmolLM2 checkpoint in any of llama-quantize's types."""
    path = folder / f"{model.rpartition('/')[2].removesuffix('-Instruct')}-{kind}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if kind == "BF16":
            write_gguf(
                copy_of(model, folder), partial, as_type(GgmlType.BF16), {"tokenizer.ggml.pre": "smollm"}
            )
        else:
            command = ["llama-quantize", converted(model, "BF16", folder), partial, kind]
            subprocess.run(command, check=True, capture_output=True)
        partial.rename(path)
    return path


def random_1b(folder):
    """Random blocks, of the types that llama-quantize's Q4_K_M gives each matrix."""
    path, generator = folder / "Random-1B-Q4_K_M.gguf", torch.Generator().manual_seed(0)
    if path.exists():
        return path
    out = gguf.GGUFWriter(path.with_suffix(".partial"), "llama")
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    out.add_context_length(8192)
    out.add_embedding_length(HIDDEN)
    out.add_feed_forward_length(INNER)
    out.add_block_count(LAYERS)
    out.add_head_count(HEADS)
    out.add_head_count_kv(KV_HEADS)
    out.add_layer_norm_rms_eps(1e-5)
    add_tokenizer(out, copy_of(SMALL, folder))

    def add(name, outputs, inputs=HIDDEN, kind="Q4_K"):
        blocks = random_blocks(outputs, inputs, WeightFormat[kind], generator)
        out.add_tensor(f"{name}.weight", blocks.numpy(), raw_dtype=GgmlType[kind])

    add("token_embd", VOCABULARY, kind="Q6_K")
    norms = [f"blk.{n}.{part}_norm" for n in range(LAYERS) for part in ("attn", "ffn")]
    for name in ("output_norm", *norms):
        out.add_tensor(f"{name}.weight", np.ones(HIDDEN, np.float32))
    for n in range(LAYERS):
        finer = "Q6_K" if not LAYERS // 8 <= n < 7 * LAYERS // 8 or (n - LAYERS // 8) % 3 == 2 else "Q4_K"
        for name in ("attn_q", "attn_output"):
            add(f"blk.{n}.{name}", HIDDEN)
        for name, kind in (("attn_k", "Q4_K"), ("attn_v", finer)):
            add(f"blk.{n}.{name}", HIDDEN // HEADS * KV_HEADS, kind=kind)
        for name in ("ffn_gate", "ffn_up"):
            add(f"blk.{n}.{name}", INNER)
        add(f"blk.{n}.ffn_down", HIDDEN, INNER, finer)
    save(out)
    return path.with_suffix(".partial").rename(path)


def copy_of(model, folder):
    copy, files = folder / model.rpartition("/")[2], ModelFiles(model)
    if not (copy / "tokenizer.json").exists():
        copy.mkdir(parents=True)
        for name in ("config.json", "model.safetensors", "tokenizer_config.json"):
            (copy / name).symlink_to(files.require(name))
        # Saved again, for the newer form of its merges.
        Tokenizer.from_file(str(files.require("tokenizer.json"))).save(str(copy / "tokenizer.json"))
    return copy


if __name__ == "__main__":
    print(*standard_files(Path(sys.argv[1])), sep="\n")
