"""Launches attention in both directions, and the rotation before it."""

import math
from functools import cache

from torch import Tensor

from ..interface import Heads
from .launcher import Launcher
from .program import Program

ROTATE_ROWS = Program("rotate_rows")
# The queries of a block, and the keys of a step.
_TILE = 64
_LARGEST_HEAD = 256
_NO_WINDOW = 1 << 30


@cache
def program_for(head_size: int) -> Program:
    if head_size % 8 or head_size > _LARGEST_HEAD:
        raise ValueError(
            f"attention in both directions on CUDA takes head sizes that are multiples of 8, up to "
            f"{_LARGEST_HEAD}, not {head_size}: use --kernels reference"
        )
    row_bytes = 2 * (head_size + -head_size % 16 + 8)
    macros = ("HEAD_SIZE", head_size), ("TILE", _TILE)
    return Program("attention_both_ways", 2 * _TILE, 3 * _TILE * row_bytes, macros)


class CudaBidirectional:
    _launch: Launcher

    def rotate(self, x: Tensor, size: int, rotary: Tensor, positions: Tensor | None = None) -> None:
        self._launch(
            ROTATE_ROWS, (len(x),), x, rotary, positions, rotary.shape[1] // 2, x.shape[1] // size, size
        )

    def attend_both_ways(
        self, qkv: Tensor, starts: Tensor, heads: Heads, rows: range | None = None
    ) -> Tensor:
        rows = range(len(qkv)) if rows is None else rows
        out = self._launch.empty(len(rows), heads.query_columns)
        self._launch(
            program_for(heads.size), (math.ceil(len(rows) / _TILE), heads.queries), out, qkv, starts,
            len(starts) - 1, rows.start, rows.stop, heads.keys, min(heads.window or _NO_WINDOW, _NO_WINDOW),
            heads.scale * math.log2(math.e),
        )  # fmt: skip
        return out
