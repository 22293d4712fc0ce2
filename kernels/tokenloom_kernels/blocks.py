"""GGUF's Q8_0 and Q4_0 blocks: a float16 scale, then the integers of 32 consecutive inputs."""

import torch
from torch import Tensor

from .interface import WeightFormat

BLOCK_SIZE = 32
BLOCK_BYTES = {WeightFormat.Q8_0: 2 + BLOCK_SIZE, WeightFormat.Q4_0: 2 + BLOCK_SIZE // 2}


def split_blocks(blocks: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    """float16 scales [outputs, blocks], and int8 values [outputs, blocks, BLOCK_SIZE]."""
    by_block = blocks.unflatten(1, (-1, BLOCK_BYTES[format]))
    scales = by_block[..., :2].contiguous().view(torch.float16)[..., 0]
    packed = by_block[..., 2:]
    if format is WeightFormat.Q8_0:
        return scales, packed.view(torch.int8)
    # The low nibbles are the first sixteen inputs, and each is stored plus 8.
    return scales, torch.cat([packed & 15, packed >> 4], -1).view(torch.int8) - 8


def dequantize(blocks: Tensor, format: WeightFormat) -> Tensor:
    scales, values = split_blocks(blocks, format)
    return (scales.float()[..., None] * values).flatten(1)
