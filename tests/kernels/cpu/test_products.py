import pytest
import torch

from tests.support.cpu_kernels import REFERENCE, cpu, ints, noise, packed
from tokenloom_kernels.blocks import BLOCK_BYTES
from tokenloom_kernels.interface import Adapters, WeightFormat

every_format = pytest.mark.parametrize("format", WeightFormat)
INPUT_LIMITS = {WeightFormat.Q8_0: 32767, WeightFormat.Q4_0: 127}


def shapes(format):
    odd_inputs = [] if format in BLOCK_BYTES else [(1, 1), (17, 3), (50, 37)]
    return [*odd_inputs, (5, 32), (96, 64), (1003, 1536)]


def rounded(x, format):
    """The inputs as a quantized product sees them."""
    if format not in INPUT_LIMITS:
        return x
    blocks = x.unflatten(1, (-1, 32))
    largest = blocks.abs().amax(-1, keepdim=True)
    factor = (INPUT_LIMITS[format] / largest.double()).float()
    return ((blocks.double() * factor).round() * largest / INPUT_LIMITS[format]).float().flatten(1)


@every_format
@pytest.mark.parametrize("biased", [False, True])
def test_products_match_the_reference(format, biased):
    for outputs, inputs in shapes(format):
        matrix, bias = noise(outputs, inputs) / inputs**0.5, noise(outputs, seed=1) if biased else None
        ours, theirs = (packed(kernels, matrix, format, bias) for kernels in (cpu(), REFERENCE))
        x = noise(101, inputs + 3, seed=2)[:, 3:]
        expected = REFERENCE.linear(rounded(x, format), theirs)
        torch.testing.assert_close(cpu().linear(x, ours), expected, atol=2e-5, rtol=0)


@every_format
def test_a_row_gets_the_same_bits_in_any_batch_on_any_threads(format):
    weight, x = packed(cpu(), noise(333, 1536), format, noise(333)), noise(130, 1536, seed=1)
    whole = cpu(1).linear(x, weight)
    for threads in (1, 2, 5):
        for rows in [*range(18), 64, 127]:
            assert torch.equal(cpu(threads).linear(x[3 : 3 + rows], weight), whole[3 : 3 + rows])


@pytest.mark.parametrize("format", INPUT_LIMITS)
def test_the_largest_integers_do_not_overflow(format):
    byte, value = (128, -128) if format is WeightFormat.Q8_0 else (255, 7)
    scale = torch.ones(16, 1, dtype=torch.float16).view(torch.uint8)
    blocks = torch.cat([scale, torch.full((16, BLOCK_BYTES[format] - 2), byte, dtype=torch.uint8)], 1)
    x = torch.tensor([[1.0], [-1.0], [0.0]]).repeat(1, 32)
    torch.testing.assert_close(cpu().linear(x, cpu().pack_blocks(blocks, format)), x[:, :16] * 32 * value)


@every_format
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_input_spoils_its_own_row_only(format, bad):
    x = noise(5, 64)
    x[2, 40] = bad
    finite = cpu().linear(x, packed(cpu(), noise(20, 64), format)).isfinite()
    assert finite.sum(1).tolist() == [20, 20, 0, 20, 20]


@every_format
def test_embedding_reads_the_packed_table(format):
    ours, theirs = (packed(kernels, noise(53, 96), format) for kernels in (cpu(), REFERENCE))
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
