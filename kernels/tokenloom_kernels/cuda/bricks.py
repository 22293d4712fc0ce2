"""Lays quantized weights out for the tensor cores, as `quantized.cuh` describes."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .. import blocks
from ..blocks import SCHEMES, Codes, Plane, codes_of, heads_of, inputs_of
from ..interface import Weight, WeightFormat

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
# The header's kind of code for MXFP4's table, which it needn't look up.
_TWICE_E2M1 = len(Codes)
# Weights laid out at a time. Each takes a few bytes meanwhile.
_CHUNK_ELEMENTS = 1 << 24


@dataclass(frozen=True, kw_only=True)
class BandedWeight(Weight):
    """`data` has the codes and `heads` the heads. Both are uint8, with a row for each band."""

    heads: Tensor
    # float32 [outputs], if FP8 products may use the weight.
    output_scales: Tensor | None = None


def is_fp8(format: WeightFormat) -> bool:
    return format in SCHEMES and SCHEMES[format].codes is Codes.E4M3


def macros_of(format: WeightFormat) -> dict[str, int]:
    if (scheme := SCHEMES.get(format)) is None:
        return {"BITS": 16}
    table = bytes(entry & 255 for entry in scheme.table)
    low, high = (int.from_bytes(half, "little", signed=True) for half in (table[:8], table[8:]))
    return {
        "BITS": scheme.bits,
        "BLOCK": scheme.size,
        "GROUP": scheme.group,
        "HEAD_BYTES": len(scheme.head),
        "SCALES": _SCALES.index(scheme.scales),
        "CODES": _TWICE_E2M1 if format is WeightFormat.MXFP4 else int(scheme.codes),
        "ZERO": scheme.zero,
        "TABLE_LOW": low,
        "TABLE_HIGH": high,
    }


def band_bytes(format: WeightFormat, depth: int) -> int:
    """The shared memory for `depth` inputs of one band: a `StagedBand` of `linear_stage.cuh`."""
    if (scheme := SCHEMES.get(format)) is None:
        return 16 * (depth + 8)
    return depth * scheme.bits + 8 * max(1, depth // scheme.size) * len(scheme.head)


def arrays_of(weight: Weight) -> tuple[Tensor, Tensor | None]:
    """A kernel's `codes` and `heads`."""
    return weight.data.view(torch.uint8), weight.heads if isinstance(weight, BandedWeight) else None


def to_bands(rows: Tensor, format: WeightFormat, bias: Tensor | None, device: torch.device) -> BandedWeight:
    count, inputs = -(-len(rows) // 8), inputs_of(rows, format)
    width = 8 * heads_of(rows, format)[0].numel()
    codes = torch.empty(count, inputs * SCHEMES[format].bits, dtype=torch.uint8, device=device)
    heads = torch.zeros(count, width + -width % 16, dtype=torch.uint8, device=device)
    step = max(1, _CHUNK_ELEMENTS // (8 * inputs))
    for first in range(0, count, step):
        bands, some = slice(first, first + step), rows[8 * first : 8 * (first + step)].to(device)
        some = functional.pad(some, (0, 0, 0, -len(some) % 8))
        codes[bands] = _bricks(some, format)
        heads[bands, :width] = torch.unflatten(heads_of(some, format), 0, (-1, 8)).transpose(1, 2).flatten(1)
    return BandedWeight(codes, bias, format, len(rows), inputs, heads=heads)


def output_scales(rows: Tensor, format: WeightFormat) -> Tensor | None:
    """Each output's scale, unless some output has several."""
    ((scales, _),) = blocks.scales_of(rows, format)
    return scales[:, 0].contiguous() if (scales == scales[:, :1]).all() else None


def _bricks(rows: Tensor, format: WeightFormat) -> Tensor:
    bits, count = SCHEMES[format].bits, len(rows) // 8
    # From [band, output, brick, pair, lane, side] to [band, brick, output, lane, side, pair].
    codes = codes_of(rows, format).reshape(count, 8, -1, 4, 4, 2).permute(0, 2, 1, 4, 5, 3)
    if bits == 8:
        # A word has room for only two pairs.
        words = torch.unflatten(codes, -1, (2, 2)).transpose(-3, -2)
        return (words.transpose(1, 2) if is_fp8(format) else words).flatten(1)
    codes = codes.flatten(2)
    planes = [Plane(0, 4, 1).pack(codes & 15)]
    if bits > 4:
        planes.append(Plane(0, bits - 4, 1).pack(codes >> 4))
    return torch.cat(planes, 2).flatten(1)
