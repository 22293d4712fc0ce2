"""Launches paged attention: a plan for each step, then tasks and their merge for each layer."""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from ..interface import Batch, Heads
from .launcher import Launcher
from .program import Program

HEAD_SIZES = (16, 32, 64, 96, 128, 256, 512)
# The rotary width and the latent: of DeepSeek and its followers, and a small one for tests.
LATENT_SIZES = ((64, 512), (16, 32))
PLAN = Program("attention_plan", threads=256)
MERGE = Program("attention_merge", threads=256)

_UNLIMITED = 2**31 - 1
# A pass of more lines than this goes to the wide blocks.
_NARROW_LINES = 32
# Blocks loop over the tasks, so the grid needs only the likely count and not the greatest possible.
_LIKELY_PASSES = 512
_MAX_GRID_HEIGHT = 65535
_TASK_WORDS = 8
# The columns of a value whose sums fit a warp's registers.
_WIDEST_SHARE = 256


@dataclass(frozen=True)
class BlockShape:
    """A block's shape, and the passes that it takes. `attention_task.cuh` says what lines and steps are."""

    program: Program
    lines: int
    step_keys: int
    shares: int
    fewest_lines: int
    most_lines: int
    # How many blocks keep one processor busy.
    blocks_per_processor: int


@cache
def tilings(head_size: int, latent: int = 0, fp8: bool = False) -> tuple[BlockShape, BlockShape]:
    """One warp a block for decoding, which memory limits, and more for prefill, which arithmetic limits."""
    if latent and (head_size - latent, latent) not in LATENT_SIZES:
        sizes = ", ".join(f"{width} with {rank}" for width, rank in LATENT_SIZES)
        raise ValueError(
            f"the CUDA kernels take a rotary width with a latent of {sizes}, "
            f"not {head_size - latent} with {latent}: use --kernels reference"
        )
    if not latent and head_size not in HEAD_SIZES:
        raise ValueError(
            f"the CUDA kernels take head sizes {', '.join(map(str, HEAD_SIZES))}, not {head_size}: "
            "use --kernels reference"
        )
    # Large heads leave registers for only half as much, and the largest leave shared memory for two warps.
    step_keys, wide_tiles = (32, 1) if head_size > 128 else (64, 2)
    wide_warps, value_size = 2 if head_size > 320 else 4, latent or head_size
    shares = math.ceil(value_size / _WIDEST_SHARE)

    def tiling(warps: int, warp_tiles: int, fewest: int, most: int, blocks: int) -> BlockShape:
        lines = warps * warp_tiles * 16
        halves = (lines + step_keys) * (head_size + 8) + step_keys * (value_size // shares + 8)
        macros = {"HEAD_SIZE": head_size, "VALUE_SIZE": value_size, "LATENT": int(latent > 0)}
        macros |= {"SHARES": shares, "STEP_KEYS": step_keys, "WARP_TILES": warp_tiles, "FP8_CACHE": int(fp8)}
        shared_bytes = 2 * halves + lines * 28 + 4 * 32 * warps
        program = Program("attention", 32 * warps, shared_bytes, tuple(macros.items()))
        return BlockShape(program, lines, step_keys, shares, fewest, most, blocks)

    return tiling(1, 1, 1, _NARROW_LINES, 5), tiling(wide_warps, wide_tiles, _NARROW_LINES + 1, _UNLIMITED, 2)


@dataclass(frozen=True)
class AttentionPlan:
    tiling: BlockShape
    tasks: Tensor
    task_count: Tensor
    grid_height: int
    split_budget: int


def _shapes_for(batch: Batch, heads: Heads, fp8: bool) -> list[BlockShape]:
    """Only those that can find a pass, since a graph can't skip a launch. The first takes the padding."""
    narrow, wide = tilings(heads.size, heads.latent, fp8)
    most_lines = heads.queries // heads.keys * (1 if batch.decoding else len(batch.slots))
    if most_lines <= narrow.most_lines:
        return [narrow]
    if heads.queries // heads.keys > narrow.most_lines:
        return [replace(wide, fewest_lines=1)]
    return [narrow, wide]


def plan_attention(
    launch: Launcher,
    batch: Batch,
    heads: Heads,
    split: bool,
    fp8: bool = False,
    elsewhere: Tensor | None = None,
) -> list[AttentionPlan]:
    """`elsewhere` is uint8, and marks long runs of rows whose results will be overwritten."""
    rows, group = batch.slots.shape[0], heads.queries // heads.keys
    lines = rows * group
    plans = []
    for tiling in _shapes_for(batch, heads, fp8):
        budget = (
            launch.gpu.processors * tiling.blocks_per_processor // (heads.keys * tiling.shares)
            if split
            else 0
        )
        passes = min(rows, lines // tiling.fewest_lines)
        # Each pass, and the padding, may end in a part-filled tile.
        capacity = lines // tiling.lines + passes + 1 + budget
        tasks = launch.empty(capacity, _TASK_WORDS, dtype=torch.int32)
        count = launch.empty(1, dtype=torch.int32)
        launch(
            PLAN, (1,), tasks, count, batch.pass_starts, batch.slots, batch.page_starts, elsewhere, rows,
            group, _window(heads), tiling.fewest_lines, tiling.most_lines, tiling.lines, tiling.step_keys,
            budget,
        )  # fmt: skip
        likely = lines // tiling.lines + 1 if tiling.most_lines == _UNLIMITED else min(rows, _LIKELY_PASSES)
        if batch.decoding:
            likely = rows * -(-group // tiling.lines)
        plans.append(AttentionPlan(tiling, tasks, count, min(likely + budget, _MAX_GRID_HEIGHT), budget))
    return plans


def attend(
    launch: Launcher,
    plans: list[AttentionPlan],
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    heads: Heads,
    sinks: Tensor | None,
) -> Tensor:
    out = launch.empty(len(queries), heads.queries * heads.value_size)
    group = heads.queries // heads.keys
    for plan in plans:
        partials = (plan.split_budget, heads.keys, plan.tiling.lines)
        outputs = launch.empty(*partials, heads.value_size, dtype=torch.float32)
        softmaxes = launch.empty(*partials, 2, dtype=torch.float32)
        grid = heads.keys * plan.tiling.shares, plan.grid_height
        launch(
            plan.tiling.program, grid, out, outputs, softmaxes, queries,
            pages_of(cache), sinks, plan.tasks, plan.task_count, batch.slots,
            batch.mask_starts, batch.mask_counts, batch.lists, group, heads.query_stride // 8, _window(heads),
            heads.scale * math.log2(math.e),
        )  # fmt: skip
        launch(
            MERGE, (heads.keys, plan.split_budget), out, outputs, softmaxes, sinks, plan.tasks,
            plan.task_count, group, plan.tiling.lines, heads.value_size // 8,
        )  # fmt: skip
    return out


def pages_of(cache: Tensor) -> Tensor:
    """One layer's cache as rows of bytes, which is how the kernels take either of its types."""
    return cache.flatten(1).view(torch.uint8)


def _window(heads: Heads) -> int:
    return min(heads.window or _UNLIMITED, _UNLIMITED)
