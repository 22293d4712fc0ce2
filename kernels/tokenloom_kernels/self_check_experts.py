"""The start-up check of the operations that a mixture of experts uses."""

from dataclasses import replace

import torch
from torch import Tensor

from .comparison import Comparison
from .experts import Router, Routing, RoutingRule
from .interface import Batch, WeightFormat
from .synthetic import make_batch, random_blocks, scattered_passes


def check_experts(check: Comparison) -> None:
    compare_routing(check, RoutingRule(40, 4, normalize=False), 150, range(40))
    compare_routing(check, RoutingRule(48, 3, True, True, 4, 2), 9, range(24, 48))
    x = check.random(3, 2 * 72) * 3
    expected = check.reference.clamped_swiglu(x.float(), 1.7, 2.0)
    check.expect("clamped_swiglu", check.kernels.clamped_swiglu(x, 1.7, 2.0), expected)


def matrices_of(routing: Routing) -> Tensor:
    """[rows, top_k]: the matrix that multiplies each pair, or -1 for none."""
    starts, matrices = routing.groups.starts, routing.groups.matrices
    group = torch.searchsorted(starts, routing.places, right=True) - 1
    return torch.nn.functional.pad(matrices, (0, 1), value=-1)[group]


def batch_of(rows: int, device: torch.device, padding: int = 0) -> Batch:
    return make_batch(scattered_passes([(0, rows - padding)])[0], device, padding)


def compare_routing(check: Comparison, rule: RoutingRule, rows: int, held: range) -> None:
    """Also adds up made-up results by the routing. The last row is padding."""
    # On a coarse grid, many scores tie and none nearly does.
    logits = (check.random(rows, rule.experts + 1, dtype=torch.float32) * 4).round() / 4
    correction, scales = check.random(2, rule.experts, dtype=torch.float32)
    router = Router(rule, correction if rule.sigmoid else 0 * correction, 2 + scales / 4, held)
    batch = batch_of(rows, check.kernels.device, padding=1)
    ours, theirs = (each.route(logits[:, 1:], router, batch) for each in (check.kernels, check.reference))
    check.expect("route", matrices_of(ours), matrices_of(theirs), exactly=True)
    check.expect("route", ours.weights, theirs.weights)
    assert ours.groups.sources is not None and theirs.groups.sources is not None
    check.expect(
        "route", ours.groups.sources[ours.places], theirs.groups.sources[theirs.places], exactly=True
    )
    y, shared = check.random(rows * rule.top_k, 72), check.random(rows, 72)
    y[int(ours.groups.starts[-1]) :] = torch.nan
    for extra in ((None, None), (shared, None), (shared, logits[:, :1])):
        expected = check.reference.combine(y.float(), ours, *extra)
        check.expect("combine", check.kernels.combine(y, ours, *extra), expected)


def compare_products(
    check: Comparison, rule: RoutingRule, rows: int, outputs: int, inputs: int, format: WeightFormat | None
) -> None:
    sets, total = (check.kernels, check.reference), rule.experts * outputs
    bias = check.random(total).cpu()
    if format is None:
        matrix = check.random(total, inputs).cpu() / inputs**0.5
        ours, theirs = (each.pack(matrix, bias) for each in sets)
    else:
        blocks = random_blocks(total, inputs, format, check.generator)
        ours, theirs = (each.pack_blocks(blocks, format, bias) for each in sets)
    logits = check.random(rows, rule.experts, dtype=torch.float32)
    # The first expert gets no row, and the last gets all.
    correction = torch.zeros_like(logits[0])
    correction[0], correction[-1] = -100, 100
    router = Router(rule, correction, torch.ones_like(correction), range(rule.experts))
    groups = check.kernels.route(logits, router, batch_of(rows, check.kernels.device)).groups
    for count, each in ((rows, groups), (rows * rule.top_k, replace(groups, sources=None))):
        x = check.random(count, inputs + 8)[:, 8:]
        expected = check.reference.grouped_linear(x.float(), theirs, each)
        check.expect(
            f"grouped_linear ({ours.format.name})", check.kernels.grouped_linear(x, ours, each), expected
        )
