"""The operations of recurrent layers in plain torch."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from .interface import Batch
from .recurrence import LENGTH_EPSILON, Convolution, DeltaRule


def convolve(x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
    inputs, gate = x.float(), None
    if convolution.gated:
        first, gate, second = inputs.chunk(3, 1)
        inputs = first * second
    result = torch.zeros_like(inputs)
    for row, source, target in _rows(batch):
        window = torch.cat([states[source].view(-1, convolution.channels), inputs[row, None]])
        result[row], states[target] = (window * convolution.weight).sum(0), window[1:].flatten()
    if convolution.bias is not None:
        result += convolution.bias
    return (functional.silu(result) if gate is None else result * gate).to(x.dtype)


def delta_rule(qkv: Tensor, z: Tensor, ba: Tensor, rule: DeltaRule, states: Tensor, batch: Batch) -> Tensor:
    heads, size = rule.heads, rule.heads.values * rule.heads.key_size * rule.heads.value_size

    def unit_heads(x: Tensor) -> Tensor:
        x = x.reshape(len(x), heads.keys, -1, 1).repeat_interleave(heads.values // heads.keys, 1)
        return x * torch.rsqrt(x.square().sum(2, keepdim=True) + LENGTH_EPSILON)

    *both, values = torch.split(qkv.float(), heads.widths, 1)
    (queries, keys), values = map(unit_heads, both), values.reshape(len(qkv), heads.values, 1, -1)
    b, a = ba.float().chunk(2, 1)
    strengths = b.sigmoid()[..., None, None]
    decays = torch.exp(-rule.rate * functional.softplus(a + rule.rate_bias))[..., None, None]
    result = torch.zeros_like(values)
    for row, source, target in _rows(batch):
        state = states[source, :size].view(heads.values, heads.key_size, -1) * decays[row]
        state += keys[row] * strengths[row] * (values[row] - keys[row].mT @ state)
        result[row], states[target, :size] = queries[row].mT @ state * heads.key_size**-0.5, state.flatten()
    result *= torch.rsqrt(result.square().mean(-1, keepdim=True) + rule.norm_epsilon) * rule.norm_scale
    return (result.flatten(1) * functional.silu(z.float())).to(qkv.dtype)


def _rows(batch: Batch) -> Iterator[tuple[int, int, int]]:
    """Each real row, with the state that it reads and the one that it writes."""
    assert batch.state_sources is not None and batch.state_targets is not None
    sources, targets = batch.state_sources.tolist(), batch.state_targets.tolist()
    for first, end in pairwise(batch.pass_starts.tolist()):
        for row in range(first, end):
            yield row, sources[row] if row == first else targets[row - 1], targets[row]
