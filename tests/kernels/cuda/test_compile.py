"""Every variant through NVIDIA's own compiler and assembler."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.host_cuda.nvrtc import compile_for
from tokenloom_kernels.cuda import attention, experts, kernels, latent, products, recurrence
from tokenloom_kernels.cuda.program import SOURCES, Program

PROGRAMS = [
    *(
        value
        for module in (kernels, attention, experts, recurrence)
        for value in vars(module).values()
        if isinstance(value, Program)
    ),
    *map(recurrence.convolution_program, (3, 4)),
    recurrence.scan_program(128),
    *kernels.EMBED.values(),
    *kernels.ROTATE.values(),
    *(latent.MULTIPLY, latent.ADAPT, latent.JOIN),
    *(
        each.program
        for width, rank in attention.LATENT_SIZES
        for each in attention.tilings(width + rank, rank)
    ),
    *(tiling.program for size in attention.HEAD_SIZES for tiling in attention.tilings(size)),
    *(tile.program for bits in (16, 8, 4) for tile in products.tiles(bits)),
]


def test_every_file_has_a_variant():
    assert {program.name for program in PROGRAMS} == {file.stem for file in SOURCES.glob("*.cu")}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("half", ["bf16", "f16"])
def test_every_variant_compiles_to_registers_and_tensor_cores(architecture, half):
    with ThreadPoolExecutor(2) as pool:
        built = list(
            pool.map(lambda program: compile_for(architecture, program.text(half == "bf16")), PROGRAMS)
        )
    for program, (log, ptx) in zip(PROGRAMS, built, strict=True):
        assert re.findall(r"(\d+) bytes (?:stack frame|spill)", log) == ["0", "0", "0"], (program, log)
        assert "warning" not in log, (program, log)
        # The smallest limit among supported GPUs.
        assert program.shared_bytes <= 99 * 1024
        if program.name in ("attention", "linear"):
            assert f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32" in ptx
            assert "ldmatrix.sync.aligned" in ptx
            assert "cp.async.cg.shared.global" in ptx
