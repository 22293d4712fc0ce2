"""Lays quantized weights out for the tensor cores, as `quantized.cuh` describes."""

import torch
from torch import Tensor
from torch.nn import functional

from .. import blocks
from ..blocks import SCHEMES, Plane, codes_of, heads_of, inputs_of
from ..interface import WeightFormat

# In the order of the header's enum.
_SCALES: list[object] = [
    blocks.one_half,
    blocks.power_of_two,
    blocks.six_bit_pairs,
    blocks.signed_bytes,
    blocks.signed_six_bits,
    blocks.float_and_zero,
    blocks.one_float,
]
# Weights laid out at a time. Each takes a few bytes meanwhile.
_CHUNK_ELEMENTS = 1 << 24


def macros_of(format: WeightFormat) -> dict[str, int]:
    if (scheme := SCHEMES.get(format)) is None:
        return {"BITS": 16}
    table = bytes(entry & 255 for entry in scheme.table)
    low, high = (int.from_bytes(half, "little", signed=True) for half in (table[:8], table[8:]))
    macros = {
        "BITS": scheme.bits,
        "BLOCK": scheme.size,
        "GROUP": scheme.group,
        "HEAD_BYTES": len(scheme.head),
    }
    macros |= {"SCALES": _SCALES.index(scheme.scales), "CODES": int(scheme.codes), "ZERO": scheme.zero}
    return macros | {"TABLE_LOW": low, "TABLE_HIGH": high}


def to_bands(rows: Tensor, format: WeightFormat, device: torch.device) -> Tensor:
    """uint8 [outputs / 8, a band's bytes]."""
    width = 8 * rows.shape[1]
    bands = torch.zeros(-(-len(rows) // 8), width + -width % 16, dtype=torch.uint8, device=device)
    step = max(1, _CHUNK_ELEMENTS // (8 * inputs_of(rows, format)))
    for target, some in zip(torch.split(bands, step), torch.split(rows, 8 * step), strict=True):
        target[:, :width] = _bands(functional.pad(some.to(device), (0, 0, 0, -len(some) % 8)), format)
    return bands


def _bands(rows: Tensor, format: WeightFormat) -> Tensor:
    bits, count = SCHEMES[format].bits, len(rows) // 8
    # From [band, output, brick, vector, lane, pair] to [band, brick, output, lane, vector, pair].
    codes = codes_of(rows, format).reshape(count, 8, -1, 4, 4, 2).permute(0, 2, 1, 4, 3, 5).flatten(2)
    planes = [codes] if bits == 8 else [Plane(0, 4, 1).pack(codes & 15)]
    if bits in (5, 6):
        planes.append(Plane(0, bits - 4, 1).pack(codes >> 4))
    heads = torch.unflatten(heads_of(rows, format), 0, (count, 8)).transpose(1, 2)
    return torch.cat([torch.cat(planes, 2).flatten(1), heads.flatten(1)], 1)
