"""The noise of evolution strategies: a fixed function of a seed, a tensor's name and an element's index."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tokenloom_executor.adapters.peft_folder import Lora
from tokenloom_kernels.layout import split_mix


def noise(seed: int, name: str, shape: Sequence[int]) -> Tensor:
    """Standard normal float32, by the Box-Muller transform of the two halves of one SplitMix64 output."""
    name_bits = np.frombuffer(hashlib.sha256(name.encode()).digest(), "<u8", 1)
    key = split_mix(np.array([seed], np.uint64), name_bits)
    bits = split_mix(key, np.arange(math.prod(shape), dtype=np.uint64))
    radius = np.sqrt(-2 * np.log(((bits >> np.uint64(32)) + 0.5) / 2**32))
    angle = bits.astype(np.uint32) * (math.tau / 2**32)
    return torch.from_numpy((radius * np.cos(angle)).astype(np.float32)).view(*shape)


def perturbed(lora: Lora, seeds: Sequence[int], weights: Sequence[float]) -> Lora:
    """lora + sum(weights[i] * noise(seeds[i]))"""
    tensors = {name: tensor.clone() for name, tensor in lora.tensors.items()}
    for seed, weight in zip(seeds, weights, strict=True):
        for name, tensor in tensors.items():
            tensor += weight * noise(seed, name, tensor.shape)
    return replace(lora, tensors=tensors)
