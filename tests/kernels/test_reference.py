"""The reference against torch, transformers and gguf, where it doesn't simply call them."""

import pytest
import torch
from gguf import GGMLQuantizationType, quants
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.support.cpu_kernels import REFERENCE, Pass, batch_of, noise
from tokenloom_kernels.blocks import dequantize
from tokenloom_kernels.interface import Heads, Norm, WeightFormat


@pytest.mark.parametrize("format", [WeightFormat[name] for name in ("Q8_0", "Q4_0", "Q5_0", "MXFP4")])
def test_blocks_read_as_gguf_reads_them(format):
    kind = GGMLQuantizationType[format.name]
    blocks = quants.quantize(noise(5, 96).numpy(), kind)
    assert dequantize(torch.from_numpy(blocks), format).tolist() == quants.dequantize(blocks, kind).tolist()


def test_norms_match_torch():
    x, add, scale, bias = noise(4, 9), noise(4, 9, seed=1), noise(9, seed=2), noise(9, seed=3)
    layer_norm = REFERENCE.norm(x.clone(), Norm(scale, bias, 0.1, centered=True), add)
    torch.testing.assert_close(layer_norm, functional.layer_norm(x + add, [9], scale, bias, 0.1))
    rms_norm = REFERENCE.norm(x, Norm(scale, None, 0.1, centered=False))
    torch.testing.assert_close(rms_norm, functional.rms_norm(x, [9], scale, 0.1))


@pytest.mark.parametrize("window", [None, 30])
def test_paged_rotary_attention_matches_the_dense_form(window):
    heads, qkv, angles = Heads(4, 2, 8, 0.3, window), noise(40, 64), noise(40, 4, seed=1)
    queries, keys, values = qkv.view(1, 40, 8, 8).transpose(1, 2).split([4, 2, 2], 1)
    queries, keys = apply_rotary_pos_emb(
        queries, keys, angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2)
    )
    visible = torch.ones(40, 40, dtype=torch.bool).tril().triu(1 - (window or 40))
    visible[35, 10:30] = False
    dense = functional.scaled_dot_product_attention(
        queries, keys, values, visible, scale=0.3, enable_gqa=True
    )

    cache, results = REFERENCE.new_cache(1, 4, heads)[0].fill_(torch.nan), []
    for slots in (range(21), range(21, 40)):
        batch, rows = batch_of([Pass([3, 0, 2], slots, {35: [10, 20, 6]})]), qkv[slots].clone()
        REFERENCE.rotate_and_store(rows, torch.cat([angles.cos(), angles.sin()], 1), cache, batch, heads)
        results.append(REFERENCE.attend(rows[:, :32], cache, batch, heads))
    torch.testing.assert_close(torch.cat(results), dense[0].transpose(0, 1).flatten(1))
