"""Long prompts through cuDNN's attention, which has instructions that our kernel lacks on newer GPUs.

cuDNN compiles for each shape, takes no pages, and is causal only on a square. So it gets *tiles*: the rows of
a pass that fill slots from one multiple of the tile's size to the next. A tile attends to its own square, and
to the keys before it in runs of a few fixed lengths. Our kernel computes the rows at a pass's two ends.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..interface import Batch, Heads
from ..layout import PAGE_SIZE
from .launcher import Launcher
from .program import Program

CUDNN = "cudnn"
JOIN = Program("attention_join")
# The lengths of runs, in tiles.
RUNS = (4, 2, 1)


@dataclass(frozen=True)
class TiledPass:
    # The slots that the tiles cover, and the row of the first.
    slots: range
    first_row: int
    # Those that hold all slots up to the last of these.
    pages: Tensor

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.slots))


def suits(heads: Heads) -> bool:
    return not heads.latent and heads.window is None and heads.size <= 256


def tuning_key(heads: Heads, cache_dtype: torch.dtype) -> str:
    return f"prefill {heads.queries}/{heads.keys}x{heads.size} window={heads.window} {cache_dtype}"


def tiled_passes(batch: Batch, tile: int) -> list[TiledPass]:
    passes = []
    for one in batch.long_passes:
        if slots := range(-(-one.first_slot // tile) * tile, (one.first_slot + one.rows) // tile * tile):
            places = torch.arange(slots.stop // PAGE_SIZE, device=batch.lists.device)
            pages = batch.lists[places + batch.page_starts[one.first_row]]
            passes.append(TiledPass(slots, one.first_row + slots.start - one.first_slot, pages))
    return passes


def marked_rows(passes: list[TiledPass], batch: Batch) -> Tensor | None:
    if not passes:
        return None
    marks = torch.zeros_like(batch.slots, dtype=torch.uint8)
    for one in passes:
        marks[one.rows] = 1
    return marks


def attend(
    launch: Launcher,
    out: Tensor,
    one: TiledPass,
    queries: Tensor,
    cache: Tensor,
    heads: Heads,
    sinks: Tensor | None,
    tile: int,
) -> None:
    """Overwrites the tiles' rows of `out`."""
    # Slot by slot, so that no stride depends on the context's length. cuDNN would compile for each.
    by_slot = torch.unflatten(cache, -1, (PAGE_SIZE, -1)).permute(0, 3, 1, 2, 4)
    stored = by_slot.index_select(0, one.pages).flatten(0, 1).to(queries.dtype)
    by_head = torch.unflatten(queries[one.rows], 1, (heads.queries, -1))[..., : heads.size]
    for start, rows, target in zip(
        one.slots[::tile], by_head.split(tile), out[one.rows].split(tile), strict=True
    ):
        parts = [_attend_to(rows, stored[first:end], heads, False) for first, end in _runs(start, tile)]
        parts.append(_attend_to(rows, stored[start : start + tile], heads, True))
        outputs, log_totals = (torch.stack(each) for each in zip(*parts, strict=True))
        grid = tile, -(-out.shape[1] // (8 * JOIN.threads))
        launch(JOIN, grid, target, outputs, log_totals, sinks, len(parts), heads.queries, heads.size // 8)


def _runs(slots: int, tile: int) -> Iterator[tuple[int, int]]:
    first = 0
    for tiles in RUNS:
        while (end := first + tiles * tile) <= slots:
            yield first, end
            first = end


def _attend_to(queries: Tensor, stored: Tensor, heads: Heads, causal: bool) -> tuple[Tensor, Tensor]:
    """[rows, heads, size], and the logarithms of the softmaxes' totals. torch's public call omits those."""
    keys, values = stored[None].transpose(1, 3).unbind(2)
    output, log_totals, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        queries[None].transpose(1, 2), keys, values, None, True, is_causal=causal, scale=heads.scale
    )
    return output[0].transpose(0, 1), log_totals.reshape(heads.queries, len(queries))
