"""Attention is at the limit of the registers, where each release of NVRTC may spill differently."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cases import mostly_large
from tests.support.host_cuda.nvrtc import OLDEST, compile_for, folder_of
from tokenloom_kernels.cuda.attention import HEAD_SIZES, LATENT_SIZES, tilings

SHAPES = [*((size, 0) for size in HEAD_SIZES), *((width + rank, rank) for width, rank in LATENT_SIZES)]


def spills(program, architecture, bf16=True, release=None):
    log, _ = compile_for(architecture, program.text(bf16), release)
    assert "warning" not in log
    return sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", log)))


@pytest.mark.parametrize("fp8", mostly_large([False, True], True))
def test_the_fullest_block_has_no_spills_under_the_oldest_nvrtc(fp8):
    assert spills(tilings(128, 0, fp8)[1].program, "sm_90", release=OLDEST) == 0


@pytest.mark.large
@pytest.mark.parametrize("bf16", [True, False])
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_no_block_spills_with_an_fp8_cache(architecture, bf16):
    programs = [each.program for shape in SHAPES for each in tilings(*shape, True)]
    assert [program for program in programs if spills(program, architecture, bf16)] == []


@pytest.mark.large
@pytest.mark.timeout(3600)
def test_all_that_compiles_under_the_installed_nvrtc_does_under_the_oldest():
    path = os.pathsep.join(filter(None, [str(folder_of(OLDEST)), os.environ.get("PYTHONPATH")]))
    files = Path(__file__).parent.glob("test_compile*.py")
    command = [sys.executable, "-m", "pytest", "-k", "not oldest", *files]
    assert subprocess.run(command, env={**os.environ, "PYTHONPATH": path}).returncode == 0
