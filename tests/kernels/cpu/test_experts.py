import pytest
import torch

from tests.support.cpu_kernels import cpu, noise, packed
from tests.support.formats import each_of
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.experts import Router, RoutingRule
from tokenloom_kernels.interface import WeightFormat
from tokenloom_kernels.self_check_experts import batch_of, check_experts, compare_products


def test_every_operation_matches_the_reference():
    check_experts(Comparison(cpu()))


@pytest.mark.parametrize("format", [None, WeightFormat.Q8_0])
@pytest.mark.parametrize(("experts", "rows"), [(9, 1), (9, 13), (3, 300)])
def test_groups_of_any_size_match_the_reference(experts, rows, format):
    compare_products(Comparison(cpu()), RoutingRule(experts, 2), rows, 208, 1056, format)


@each_of(list(WeightFormat))
def test_an_experts_rows_have_the_bits_of_a_dense_product(format):
    stack, x = packed(cpu(), noise(5 * 48, 256), format, noise(5 * 48, seed=1)), noise(37, 256, seed=2)
    router = Router(RoutingRule(5, 2), torch.zeros(5), torch.ones(5), range(5))
    groups = cpu().route(noise(37, 5, seed=3), router, batch_of(37, "cpu")).groups
    y, dense = cpu().grouped_linear(x, stack, groups), cpu(1).linear(x, stack).view(37, 5, 48)
    assert groups.matrices.tolist() == [0, 1, 2, 3, 4]
    for n in range(5):
        own = slice(*groups.starts[n : n + 2].tolist())
        assert torch.equal(y[own], dense[groups.sources[own], n])
