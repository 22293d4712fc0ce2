"""The same expectations hold for hardware.cuh on a GPU and for its host version."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tokenloom_kernels.cuda.launcher import Launcher
from tokenloom_kernels.cuda.program import Program

# Ties of both types, overflow of float16, and what the softmax relies on.
EDGES = [0, -math.inf, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, -70000, -1e-6, -200]


@pytest.fixture
def ran(gpu, dtype):
    read, own = gpu.read, Path(__file__).with_name("primitives.cu")
    gpu.read = lambda file: own.read_text() if file == own.name else read(file)
    launch = Launcher(gpu, dtype)
    generator = torch.Generator().manual_seed(0)
    # Their products and sums are exact in float32, and not in 16 bits.
    a, b = (torch.randint(-99, 100, (2, 16, 16), generator=generator) / 16).to(gpu.device, dtype)
    x = torch.cat([torch.tensor(EDGES), 4 * torch.randn(64 - len(EDGES), generator=generator)])
    tensors = {
        "a": a,
        "b": b,
        "x": x.to(gpu.device),
        "copied": launch.empty(16, 16),
        "fragments": launch.empty(8, 32, dtype=torch.int32),
        "products": launch.empty(16, 16, dtype=torch.float32),
        "rounded": launch.empty(64),
        "widened": launch.empty(32, dtype=torch.float32),
        "powers": launch.empty(32, dtype=torch.float32),
        "shuffled": launch.empty(32, dtype=torch.int32),
        "fused": launch.empty(2, 64),
        "bits": launch.empty(2, 32, dtype=torch.int32),
    }
    launch(Program("primitives", 32, 3 * 512), (1,), *tensors.values())
    return SimpleNamespace(**{name: tensor.cpu() for name, tensor in tensors.items()})


def test_an_async_copy_delivers_its_source_or_zeros(ran):
    assert torch.equal(ran.copied[::2], ran.a[::2])
    assert not ran.copied[1::2].any()


def test_matrix_loads_deal_each_matrix_out_row_by_row(ran, dtype):
    loaded = ran.fragments.view(dtype).view(2, 4, 8, 8)
    for matrix, (row, column) in enumerate([(0, 0), (8, 0), (0, 8), (8, 8)]):
        assert torch.equal(loaded[0, matrix], ran.a[row : row + 8, column : column + 8])
        assert torch.equal(loaded[1, matrix], ran.b[row : row + 8, column : column + 8].T)


def test_the_tensor_core_adds_a_product_in_float32(ran):
    assert torch.equal(ran.products, ran.a.float() @ ran.b.float() + 1)


def test_conversions_round_to_nearest_even(ran, dtype):
    assert torch.equal(ran.rounded, ran.x.to(dtype))
    assert torch.equal(ran.widened, ran.x[:32].to(dtype).float())


def test_powers_of_two_are_close_and_exact_at_the_ends(ran):
    torch.testing.assert_close(ran.powers, ran.x[:32].exp2(), atol=0, rtol=1e-6)
    assert ran.powers[:2].tolist() == [1, 0]


def test_a_shuffle_reads_the_named_lane(ran):
    assert ran.shuffled.tolist() == [10 * ((lane + 5) % 32) for lane in range(32)]


def test_packed_arithmetic_rounds_once_and_keeps_subnormals(ran, dtype):
    a, b = ran.a.flatten().float(), ran.b.flatten().float()
    assert torch.equal(ran.fused[0], (a[:64] * b[:64] + a[64:128]).to(dtype))
    subnormals = torch.arange(32, dtype=torch.int16).view(dtype).double()
    assert torch.equal(ran.fused[1].view(32, 2).double(), subnormals[:, None] * torch.tensor([1024, -1024]))


def test_bits_are_masked_and_bytes_picked(ran):
    assert ran.bits[0].tolist() == [(0x4300 + lane % 16) * 0x10001 for lane in range(32)]
    assert ran.bits[1].tolist() == [0x10171010 + lane % 8 for lane in range(32)]
