from dataclasses import replace

import pytest
import torch

from tests.support.cpu_kernels import REFERENCE, cpu, ints, noise, packed
from tests.support.formats import each_of
from tokenloom_kernels.blocks import SCHEMES, Codes, codes_of, dequantize, heads_of, make_blocks
from tokenloom_kernels.cpu import CpuKernels
from tokenloom_kernels.cpu.memory import Arena
from tokenloom_kernels.cpu.panels import Layout, choose_layout, pack
from tokenloom_kernels.interface import Adapters, WeightFormat

every_format = each_of(WeightFormat)


def block_of(format):
    return SCHEMES[format].size if format in SCHEMES else 32


def shapes(format):
    odd_inputs = [] if format in SCHEMES else [(1, 1), (17, 3), (50, 37)]
    return [*odd_inputs, (5, block_of(format)), (96, 2 * block_of(format)), (203, 1536)]


def rounded(x, format, fast=False):
    """The inputs as a quantized product sees them."""
    if (bits := choose_layout(format, fast).input_bits) == 32:
        return x
    blocks, limit = x.unflatten(1, (-1, 32)), 2 ** (bits - 1) - 1
    largest = blocks.abs().amax(-1, keepdim=True)
    factor = (limit / largest.double()).float()
    return ((blocks.double() * factor).round() * largest / limit).float().flatten(1)


@every_format
@pytest.mark.parametrize("biased", [False, True])
def test_products_match_the_reference(format, biased):
    for outputs, inputs in shapes(format):
        matrix, bias = noise(outputs, inputs) / inputs**0.5, noise(outputs, seed=1) if biased else None
        ours, theirs = (packed(kernels, matrix, format, bias) for kernels in (cpu(), REFERENCE))
        x = noise(101, inputs + 3, seed=2)[:, 3:]
        expected = REFERENCE.linear(rounded(x, format), theirs)
        torch.testing.assert_close(cpu().linear(x, ours), expected, atol=2e-5, rtol=0)


@each_of([format for format in SCHEMES if choose_layout(format).input_bits == 16], [WeightFormat.Q8_0])
def test_fast_products_round_their_inputs_to_8_bits(format):
    fast, matrix, x = CpuKernels(1, fast=True), noise(40, 256) / 16, noise(13, 256, seed=1)
    ours, theirs = (packed(kernels, matrix, format) for kernels in (fast, REFERENCE))
    whole = fast.linear(x, ours)
    torch.testing.assert_close(
        whole, REFERENCE.linear(rounded(x, format, fast=True), theirs), atol=2e-5, rtol=0
    )
    assert all(torch.equal(fast.linear(x[:rows], ours), whole[:rows]) for rows in range(1, 8))
    assert fast.variant != cpu().variant


def test_bfloat16_dot_products_round_their_inputs_as_torch_does():
    """With the instruction where the processor has it, and otherwise with its arithmetic written out."""
    for outputs, inputs in shapes(WeightFormat.BF16):
        matrix, x = (noise(outputs, inputs) / inputs**0.5).bfloat16(), noise(21, inputs, seed=1)
        # Two ties, and a NaN that plain rounding would turn into 0.
        x[:3, 0] = torch.tensor([0x3F808000, 0x3F818000, -1], dtype=torch.int32).view(torch.float32)
        weight = pack(Arena(), matrix.view(torch.uint8), Layout(WeightFormat.BF16, 16), inputs, None)
        whole, expected = cpu().linear(x, weight), x.bfloat16().float() @ matrix.float().T
        torch.testing.assert_close(whole, expected, atol=2e-5, rtol=0, equal_nan=True)
        assert all(torch.equal(cpu(1).linear(x[-rows:], weight), whole[-rows:]) for rows in range(1, 10))


@every_format
def test_a_row_gets_the_same_bits_in_any_batch_on_any_threads(format):
    weight, x = packed(cpu(), noise(333, 768), format, noise(333)), noise(130, 768, seed=1)
    whole = cpu(1).linear(x, weight)
    for threads in (1, 2, 5):
        for rows in [*range(18), 64, 127]:
            assert torch.equal(cpu(threads).linear(x[3 : 3 + rows], weight), whole[3 : 3 + rows])


@each_of(SCHEMES)
def test_the_largest_integers_do_not_overflow(format):
    scheme, blocks = SCHEMES[format], packed(REFERENCE, noise(16, 256), format).data
    codes = codes_of(blocks, format).clone()
    extremes = (
        (126, 254) if scheme.codes is Codes.E4M3 else (127, 128) if scheme.codes is Codes.SIGNED else ()
    )
    codes[:8], codes[8:] = extremes or (0, (1 << scheme.bits) - 1)
    blocks, x = (
        make_blocks(heads_of(blocks, format), codes, format),
        torch.tensor([[1.0], [-1], [0]]).repeat(1, 256),
    )
    got = cpu().linear(x, cpu().pack_blocks(blocks, format))
    torch.testing.assert_close(got, x @ dequantize(blocks, format).T, atol=1e-4, rtol=1e-5)


@each_of(SCHEMES)
def test_a_quantized_matrix_keeps_its_size(format):
    ours, theirs = (packed(kernels, noise(32, 256), format) for kernels in (cpu(), REFERENCE))
    assert (
        ours.data.nbytes
        == theirs.data.nbytes
        == 32 * 256 // SCHEMES[format].size * SCHEMES[format].block_bytes
    )


def test_a_weights_parts_may_differ_in_format():
    shapes = {WeightFormat.Q4_K: 21, WeightFormat.Q6_K: 7, WeightFormat.BF16: 18}
    parts = [packed(cpu(), noise(outputs, 256), format, noise(outputs)) for format, outputs in shapes.items()]
    x, joined = noise(3, 256), replace(parts[0], rest=replace(parts[1], rest=parts[2]))
    assert torch.equal(cpu().linear(x, joined), torch.cat([cpu().linear(x, part) for part in parts], 1))


@every_format
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_input_spoils_its_own_row_only(format, bad):
    x = noise(5, 256)
    x[2, 40] = bad
    finite = cpu().linear(x, packed(cpu(), noise(20, 256), format)).isfinite()
    assert finite.sum(1).tolist() == [20, 20, 0, 20, 20]


@every_format
def test_embedding_reads_the_packed_table(format):
    ours, theirs = (
        packed(kernels, noise(53, 3 * block_of(format)), format) for kernels in (cpu(), REFERENCE)
    )
    ids = ints([52, 0, 17, 17, *range(53)])
    assert torch.equal(cpu().embed(ours, ids, 1.5), REFERENCE.embed(theirs, ids, 1.5))
    assert torch.equal(cpu().embed(ours, ints([-1, 1 << 30])), REFERENCE.embed(theirs, ints([0, 52])))


def test_a_wrong_tensor_is_refused_before_compiled_code_sees_it():
    weight = cpu().pack(noise(16, 8))
    with pytest.raises(TypeError, match="float64"):
        cpu().linear(noise(2, 8).double(), weight)
    with pytest.raises(ValueError, match="strides"):
        cpu().linear(noise(8, 2).T, weight)
    with pytest.raises(ValueError, match="8 inputs"):
        cpu().linear(noise(2, 9), weight)


@pytest.mark.parametrize(("inputs", "outputs"), [(7, 5), (64, 48), (203, 333)])
def test_each_row_gets_its_own_adapter(inputs, outputs):
    ranks = [0, 1, 8, 11, 0, 256]
    stride = 256 * (inputs + outputs)
    table = ints([[0, 0], [slot * stride, rank]] for slot, rank in enumerate(ranks))
    memory = torch.full((len(ranks), stride), torch.nan, dtype=torch.float16)
    for slot, rank in enumerate(ranks):
        memory[slot, : rank * (inputs + outputs)] = noise(rank * (inputs + outputs), seed=slot) / 8
    slots = ints([*range(6), *[2] * 9, 5, 5, 3, 0, 1, 3, 3, 3])
    x, before = noise(len(slots), inputs), noise(len(slots), outputs + 9, seed=1)

    def adapted(kernels, rows=slice(None), site=1):
        y = before[rows].clone()
        kernels.add_adapters(y[:, 4:-5], x[rows], Adapters(slots[rows], table, memory.flatten()), site)
        return y

    whole = adapted(cpu())
    torch.testing.assert_close(whole, adapted(REFERENCE), atol=2e-5, rtol=1e-5)
    assert torch.equal(whole, torch.cat([adapted(cpu(1), slice(n, n + 1)) for n in range(len(slots))]))
    assert torch.equal(adapted(cpu(), site=0), before)
