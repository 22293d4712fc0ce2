"""Every variant through NVIDIA's own compiler and assembler."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from tests.support.host_cuda.nvrtc import compile_for
from tokenloom_kernels.blocks import SCHEMES
from tokenloom_kernels.cuda import (
    attention,
    bidirectional,
    experts,
    few_rows,
    kernels,
    latent,
    library_products,
    long_prefill,
    products,
    recurrence,
    sampling,
)
from tokenloom_kernels.cuda.program import SOURCES, Program
from tokenloom_kernels.interface import WeightFormat


def programs_of(format):
    programs = [products.embedding(format), *(tile.program for tile in products.tiles(format))]
    return (
        programs
        + few_rows.programs(format)
        + ([library_products.widening(format)] if format in SCHEMES else [])
    )


each_target = pytest.mark.parametrize(
    ("architecture", "half"), list(product(("sm_80", "sm_90", "sm_100"), ("bf16", "f16")))
)


PROGRAMS = [
    *(
        value
        for module in (
            kernels,
            attention,
            experts,
            library_products,
            long_prefill,
            products,
            recurrence,
            sampling,
        )
        for value in vars(module).values()
        if isinstance(value, Program)
    ),
    *map(recurrence.convolution_program, (3, 4)),
    recurrence.scan_program(128),
    bidirectional.ROTATE_ROWS,
    *map(bidirectional.program_for, (72, 256)),
    *kernels.ROTATE.values(),
    *(latent.MULTIPLY, latent.ADAPT, latent.JOIN),
    *(
        each.program
        for width, rank in attention.LATENT_SIZES
        for each in attention.tilings(width + rank, rank)
    ),
    *(tiling.program for size in attention.HEAD_SIZES for tiling in attention.tilings(size)),
    *(program for name in ("BF16", "Q4_K") for program in programs_of(WeightFormat[name])),
]


def test_every_file_has_a_variant():
    assert {program.name for program in PROGRAMS} == {file.stem for file in SOURCES.glob("*.cu")}


def test_one_variant_of_each_file_compiles_to_registers_and_tensor_cores():
    fullest = [attention.tilings(128)[1].program, products.tiles(WeightFormat.Q4_K)[0].program]
    by_file = {program.name: program for program in (*reversed(PROGRAMS), *fullest)}
    assert_compiled(by_file.values(), "sm_90", "bf16")


@pytest.mark.large
@each_target
def test_every_variant_compiles_to_registers_and_tensor_cores(architecture, half):
    assert_compiled(PROGRAMS, architecture, half)


@pytest.mark.large
@each_target
@pytest.mark.parametrize("format", SCHEMES)
def test_each_format_compiles_to_registers_and_tensor_cores(format, architecture, half):
    assert_compiled(programs_of(format), architecture, half)


def assert_compiled(programs, architecture, half):
    with ThreadPoolExecutor(2) as pool:
        built = list(
            pool.map(lambda program: compile_for(architecture, program.text(half == "bf16")), programs)
        )
    for program, (log, ptx) in zip(programs, built, strict=True):
        assert re.findall(r"(\d+) bytes (?:stack frame|spill)", log) == ["0", "0", "0"], (program, log)
        assert "warning" not in log, (program, log)
        # The smallest limit among supported GPUs.
        assert program.shared_bytes <= 99 * 1024
        if program.name in ("attention", "attention_both_ways", "linear", "linear_few"):
            assert f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32" in ptx
            assert "ldmatrix.sync.aligned" in ptx
            assert "cp.async.cg.shared.global" in ptx
