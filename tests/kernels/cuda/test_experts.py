import pytest
import torch

from tests.support.formats import each_of
from tokenloom_kernels.blocks import SCHEMES
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.products import tiles
from tokenloom_kernels.experts import MAX_CHOICES, MAX_EXPERTS, RoutingRule
from tokenloom_kernels.self_check_experts import compare_products, compare_routing


def test_groups_that_end_inside_a_tile_match_the_reference_in_every_tile(gpu):
    gpu.processors = 2
    check = Comparison(CudaKernels(torch.bfloat16, True, gpu))
    for rows in (1, 70, 131):
        compare_products(check, RoutingRule(4, 2), rows, 48, 40, None)
    if gpu.device.type == "cpu":
        assert {tile.program for tile in tiles(16)} <= set(gpu.launched)


@each_of(SCHEMES)
def test_experts_in_each_format_match_the_reference(gpu, format):
    compare_products(
        Comparison(CudaKernels(torch.bfloat16, True, gpu)), RoutingRule(4, 2), 3, 16, 256, format
    )


@pytest.mark.parametrize(
    "rule", [RoutingRule(1, 1), RoutingRule(MAX_EXPERTS, MAX_CHOICES, True, True, MAX_CHOICES, 5)], ids=str
)
def test_the_smallest_and_largest_routers_match_the_reference(check, rule):
    compare_routing(check, rule, 3, range(rule.experts))
