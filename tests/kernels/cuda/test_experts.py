from functools import partial
from itertools import accumulate

import pytest
import torch

from tests.support.formats import each_of
from tokenloom_kernels.blocks import SCHEMES
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels, few_rows
from tokenloom_kernels.cuda.launcher import Launcher
from tokenloom_kernels.cuda.products import Matmul, tiles
from tokenloom_kernels.experts import MAX_CHOICES, MAX_EXPERTS, Groups, RoutingRule
from tokenloom_kernels.interface import WeightFormat
from tokenloom_kernels.self_check_experts import compare_products, compare_routing
from tokenloom_kernels.self_check_products import random_weights


@pytest.mark.parametrize("gathered", [False, True])
def test_groups_that_end_inside_a_tile_match_the_reference_in_every_method(gpu, gathered):
    check, launch = Comparison(CudaKernels(torch.bfloat16, False, gpu)), Launcher(gpu, torch.bfloat16)
    # More groups than a warp has lanes. The last two are empty, and three rows belong to none.
    sizes = [1, 131, 16, 9, *[1, 2] * 16, 0, 0]
    starts, matrices = [0, *accumulate(sizes)], [*range(2, 38), 0, 0]
    ints, rows = partial(torch.tensor, dtype=torch.int32, device=gpu.device), starts[-1] + 3
    groups = Groups(
        ints(starts), ints(matrices), 40, ints([7 * n % 50 for n in range(rows)]) if gathered else None
    )
    (ours, theirs), x = random_weights(check, 40 * 16, 40, None), check.random(50 if gathered else rows, 40)
    expected = check.reference.grouped_linear(x.float(), theirs, groups)
    for multiply in (few_rows.multiply, *(tile.multiply for tile in tiles(ours.format))):
        check.expect("grouped_linear", multiply(launch, Matmul(x, ours, x.dtype, groups))[:-3], expected[:-3])


@each_of(SCHEMES, [WeightFormat.Q4_K])
def test_experts_in_each_format_match_the_reference(check, format):
    for rows in (1, 5):
        compare_products(check, RoutingRule(4, 2), rows, 16, 256, format)


@pytest.mark.parametrize(
    "rule", [RoutingRule(1, 1), RoutingRule(MAX_EXPERTS, MAX_CHOICES, True, True, MAX_CHOICES, 5)], ids=str
)
def test_the_smallest_and_largest_routers_match_the_reference(check, rule):
    compare_routing(check, rule, 3, range(rule.experts))
