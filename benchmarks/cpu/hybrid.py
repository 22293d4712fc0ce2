"""Writes a random hybrid model of 0.55B in Q8_0: Qwen3.5-0.8B's layers, with SmolLM2's vocabulary.

python -m benchmarks.cpu.hybrid FOLDER
"""

import sys
from pathlib import Path

import gguf
import torch
from transformers import AutoConfig

from benchmarks.cpu.files import VOCABULARY, copy_of
from benchmarks.cpu.rounds import SMALL
from tests.support.gguf_hybrids import add_qwen3_5
from tests.support.gguf_weights import add_tokenizer, save
from tokenloom_kernels.interface import WeightFormat
from tokenloom_kernels.synthetic import random_blocks

CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}


def random_hybrid(folder):
    path, generator = folder / "hybrid-q8_0.gguf", torch.Generator().manual_seed(0)
    if path.exists():
        return path
    config = AutoConfig.for_model("qwen3_5_text", **CONFIG)
    out = gguf.GGUFWriter(path.with_suffix(".partial"), "qwen35")
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(hidden := config.hidden_size)
    out.add_block_count(config.num_hidden_layers)
    out.add_head_count(config.num_attention_heads)
    add_qwen3_5(out, config)
    add_tokenizer(out, copy_of(SMALL, folder))

    inner, head, count = config.intermediate_size, config.head_dim, config.linear_num_value_heads
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    values = count * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    matrices, floats = {"token_embd": (VOCABULARY, hidden)}, {"output_norm.weight": torch.ones(hidden)}
    for n, kind in enumerate(config.layer_types):
        rows, norms = {"ffn_gate": inner, "ffn_up": inner}, {"attn": hidden, "post_attention": hidden}
        if kind == "full_attention":
            rows |= {"attn_q": 2 * queries, "attn_k": keys, "attn_v": keys}
            norms |= {"attn_q": head, "attn_k": head}
            matrices[f"blk.{n}.attn_output"] = hidden, queries
        else:
            rows |= {"attn_qkv": channels, "attn_gate": values, "ssm_beta": count, "ssm_alpha": count}
            norms["ssm"] = config.linear_value_head_dim
            matrices[f"blk.{n}.ssm_out"] = hidden, values
            taps = torch.randn(channels, config.linear_conv_kernel_dim, generator=generator) / 2
            own = {"conv1d.weight": taps, "a": -torch.logspace(-3, 1, count), "dt.bias": torch.zeros(count)}
            floats |= {f"blk.{n}.ssm_{name}": each for name, each in own.items()}
        matrices |= {f"blk.{n}.{name}": (outputs, hidden) for name, outputs in rows.items()}
        matrices[f"blk.{n}.ffn_down"] = hidden, inner
        floats |= {f"blk.{n}.{name}_norm.weight": torch.ones(size) for name, size in norms.items()}
    for name, shape in matrices.items():
        blocks = random_blocks(*shape, WeightFormat.Q8_0, generator)
        out.add_tensor(f"{name}.weight", blocks.numpy(), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    for name, tensor in floats.items():
        out.add_tensor(name, tensor.numpy())
    save(out)
    return path.with_suffix(".partial").rename(path)


if __name__ == "__main__":
    print(random_hybrid(Path(sys.argv[1])))
