"""Launches `linear_few.cu`: the product for few rows, alone or with a norm and an activation."""

from dataclasses import dataclass, replace
from functools import cache

from torch import Tensor

from ..blocks import SCHEMES
from ..interface import Activation, Normed, WeightFormat
from .bricks import band_bytes, macros_of
from .launcher import Argument, Launcher
from .products import Matmul
from .program import Program

MAX_ROWS = 8
_WARPS = 8
# Room for x: four rows of 4,096 inputs, or eight. The smaller leaves room for a deeper pipeline.
_X_VECTORS = (4 * 513, 8 * 513)
# Two blocks then share a processor of an A100, and one fits on the smallest supported GPUs.
_SHARED_BYTES = (80 * 1024, 99 * 1024)
# The warps' sums, and a few words.
_OTHER_BYTES = _WARPS * 32 * 16 + 80
_RESIDENT_BLOCKS = 2


@dataclass(frozen=True)
class Fusion:
    """What is done around a product. The product's `x` is the norm's residual."""

    normed: Normed | None = None
    # One int32, which is 0 between launches.
    arrivals: Tensor | None = None
    # Receives the norm's result, if anything else needs it.
    norm_out: Tensor | None = None
    activation: Activation | None = None
    gated: bool = False

    def arguments(self) -> list[Argument]:
        norm_fields: list[Argument] = [*[None] * 6, 0.0, False, 0.0]
        if self.normed:
            residual, norm, add = self.normed
            norm_fields = [None if add is None else residual, add, self.norm_out, self.arrivals]
            norm_fields += [norm.scale, norm.bias, norm.epsilon, norm.centered, norm.add_scale]
        kinds = [
            self.activation is kind for kind in (Activation.GELU_TANH, Activation.SIGMOID, Activation.GELU)
        ]
        return [*norm_fields, self.activation is not None, self.gated, *kinds]


@cache
def programs(format: WeightFormat) -> list[Program]:
    """One for each of _X_VECTORS."""
    depth = _WARPS * _run(format)
    stage_bytes = 2 * band_bytes(format, depth)

    def program(x_vectors: int, most_bytes: int) -> Program:
        fixed_bytes = 16 * x_vectors + _OTHER_BYTES
        stages = min(5, (most_bytes - fixed_bytes) // stage_bytes)
        macros = macros_of(format) | {"DEPTH": depth, "STAGES": stages, "X_VECTORS": x_vectors}
        macros |= {"RESIDENT_BLOCKS": _RESIDENT_BLOCKS}
        return Program("linear_few", 32 * _WARPS, fixed_bytes + stages * stage_bytes, tuple(macros.items()))

    return list(map(program, _X_VECTORS, _SHARED_BYTES))


def most_rows(format: WeightFormat, inputs: int) -> int:
    """That one block can hold."""
    return min(MAX_ROWS, _X_VECTORS[-1] // _pitch(format, inputs))


def multiply(launch: Launcher, product: Matmul, fusion: Fusion | None = None) -> Tensor:
    fusion, format, inputs = fusion or Fusion(), product.weight.format, product.weight.inputs
    tile_rows = min(product.rows, most_rows(format, inputs)) or 1
    program = programs(format)[tile_rows * _pitch(format, inputs) > _X_VECTORS[0]]
    if fusion.gated:
        product = replace(product, out=launch.empty(product.rows, product.outputs // 2))
    out, row_tiles = product.target(launch), product.row_tiles(tile_rows)
    # As many blocks as run at once, each with the same number of pairs of bands.
    pairs, slots = -(-product.outputs // 16), _RESIDENT_BLOCKS * launch.gpu.processors
    rounds = -(-pairs // max(1, slots // max(1, min(row_tiles, product.rows))))
    arguments = product.arguments(out, product.weight.bias)
    launch(program, (-(-pairs // rounds), row_tiles), *arguments, tile_rows, *fusion.arguments())
    return out


def _run(format: WeightFormat) -> int:
    """The inputs that a warp takes in one step: about 1 KB of two bands."""
    return (128 if SCHEMES[format].bits == 4 else 64) if format in SCHEMES else 32


def _pitch(format: WeightFormat, inputs: int) -> int:
    """The vectors that a row of x takes in shared memory."""
    return (inputs + -inputs % _run(format)) // 8 + 1
