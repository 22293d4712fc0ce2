"""Launches what latent attention does before and after it attends."""

from torch import Tensor

from ..interface import Adapters, Weight
from .launcher import Launcher, spanned
from .program import Program

_TILE_ROWS, _TILE_COLUMNS = 32, 128
MULTIPLY = Program("multiply_heads", macros=(("TILE_ROWS", _TILE_ROWS), ("TILE_COLUMNS", _TILE_COLUMNS)))
ADAPT = Program("adapt_heads")
JOIN = Program("join_latents")


class CudaLatent:
    _launch: Launcher

    def multiply_heads(self, x: Tensor, weight: Weight) -> Tensor:
        rows, heads, inputs = x.shape
        if inputs % 8:
            raise ValueError(f"multiply_heads: a head's inputs must be a multiple of 8, not {inputs}")
        out = self._launch.empty(rows, heads * weight.outputs)
        grid = -(-rows // _TILE_ROWS), heads * -(-weight.outputs // _TILE_COLUMNS)
        self._launch(MULTIPLY, grid, out, *spanned(x, 8), weight.data, rows, weight.outputs, inputs // 8)
        return out

    def add_head_adapters(
        self, y: Tensor, x: Tensor, adapters: Adapters, site: int, width: int, transposed: bool
    ) -> None:
        rows, heads, inputs = x.shape
        lookup = adapters.row_slots, adapters.table[:, site], adapters.memory
        self._launch(
            ADAPT, (rows, heads), y, *spanned(x), *lookup, inputs, y.shape[1] // heads, width, transposed
        )

    def join_latents(
        self, turning: Tensor, absorbed: Tensor, key: Tensor, latent: Tensor, interleaved: bool
    ) -> Tensor:
        (rows, heads, width), rank = turning.shape, latent.shape[1]
        out = self._launch.empty(rows, (heads + 1) * (width + rank))
        self._launch(
            JOIN, (rows, heads + 1), out, *spanned(turning), absorbed, key, latent, width, rank, interleaved
        )
        return out
