"""The launches of recurrent layers. Kernels find the passes on the device, so a graph serves any contents."""

import torch
from torch import Tensor

from ..interface import Batch
from ..recurrence import LENGTH_EPSILON, Convolution, DeltaRule
from .launcher import Launcher
from .program import Program

DELTA_INPUTS = Program("delta_inputs")
DELTA_OUTPUT = Program("delta_output")
# A step with more rows than this has few passes of many rows, and blocks that found no pass would be waste.
_PASS_SHARES = 256
# These two are as in the kernels.
_SCAN_COLUMNS = 32
_WARPS = DELTA_INPUTS.threads // 32


def convolution_program(taps: int) -> Program:
    return Program("convolve", macros=(("TAPS", taps),))


def scan_program(key_size: int) -> Program:
    return Program("delta_scan", macros=(("KEY_SIZE", key_size),))


def convolve(launch: Launcher, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
    rows, channels, program = len(x), convolution.channels, convolution_program(convolution.taps)
    out, grid = launch.empty(rows, channels), (min(rows, _PASS_SHARES), -(-channels // program.threads))
    arguments = convolution.weight, convolution.bias, states, *_lists(batch)
    launch(program, grid, out, x, *arguments, rows, channels, convolution.gated)
    return out


def delta_rule(
    launch: Launcher, qkv: Tensor, z: Tensor, ba: Tensor, rule: DeltaRule, states: Tensor, batch: Batch
) -> Tensor:
    heads, (rows, width) = rule.heads, z.shape
    if heads.key_size % 4 or heads.key_size > 256 or heads.value_size % 2:
        raise ValueError(
            "the CUDA kernels need linear attention keys of up to 256 in fours, and values in twos, "
            f"not {heads.key_size} and {heads.value_size}"
        )
    scaled, factors, sums = (
        launch.empty(rows, each, dtype=torch.float32)
        for each in (2 * heads.widths[0], 4 * heads.values, width)
    )
    launch(
        DELTA_INPUTS, (rows, -(-heads.keys // _WARPS)), scaled, factors, qkv, ba, rule.rate, rule.rate_bias,
        heads.keys, heads.key_size, heads.values, heads.key_size**-0.5, LENGTH_EPSILON,
    )  # fmt: skip
    grid = (min(rows, _PASS_SHARES), heads.values * -(-heads.value_size // _SCAN_COLUMNS))
    launch(
        scan_program(heads.key_size), grid, sums, scaled, factors, qkv[:, -width:], states, *_lists(batch),
        rows, heads.keys, heads.values, heads.value_size,
    )  # fmt: skip
    out = launch.empty(rows, width)
    launch(
        DELTA_OUTPUT, (rows, -(-heads.values // _WARPS)), out, sums, z, rule.norm_scale, batch.pass_starts,
        heads.values, heads.value_size, rule.norm_epsilon,
    )  # fmt: skip
    return out


def _lists(batch: Batch) -> tuple[Tensor | None, ...]:
    return batch.pass_starts, batch.state_sources, batch.state_targets
