"""The reference's routing, grouped products and weighted sums."""

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from .experts import Groups, Router, Routing
from .interface import Batch, Weight
from .reference_products import multiply


def _best(scores: Tensor, count: int) -> Tensor:
    """`topk` leaves the order of ties open."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


def choose(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights."""
    rule = router.rule
    scores = (logits.sigmoid() if rule.sigmoid else logits) + router.correction
    if rule.top_groups < rule.groups:
        by_group = torch.unflatten(scores, 1, (rule.groups, -1))
        best = _best(by_group.topk(2).values.sum(-1), rule.top_groups)
        eligible = functional.one_hot(best, rule.groups).any(1)
        scores = by_group.masked_fill(~eligible[..., None], -math.inf).flatten(1)
    experts = _best(scores, rule.top_k)
    weights = (logits.sigmoid() if rule.sigmoid else logits.softmax(-1)).gather(1, experts)
    if rule.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return experts, weights * router.scales[experts]


class ReferenceExperts:
    def route(self, logits: Tensor, router: Router, batch: Batch) -> Routing:
        experts, weights = choose(logits, router)
        count = len(router.held)
        matrices = experts - router.held.start
        matrices[(matrices < 0) | (matrices >= count)] = count
        matrices[int(batch.pass_starts[-1]) :] = count
        order = matrices.flatten().argsort(stable=True)
        used, sizes = matrices[matrices < count].unique(return_counts=True)
        starts = functional.pad(sizes.cumsum(0), (1, 0))
        groups = Groups(starts.int(), used.int(), count, (order // router.rule.top_k).int())
        return Routing(groups, order.argsort().view_as(experts).int(), weights)

    def grouped_linear(self, x: Tensor, stack: Weight, groups: Groups) -> Tensor:
        x, outputs = x if groups.sources is None else x[groups.sources], stack.outputs // groups.count
        result = x.new_zeros(len(x), outputs)
        for (first, end), n in zip(pairwise(groups.starts.tolist()), groups.matrices.tolist(), strict=True):
            result[first:end] = multiply(x[first:end], stack, range(n * outputs, (n + 1) * outputs))
        return result

    def clamped_swiglu(self, x: Tensor, alpha: float, limit: float) -> Tensor:
        gate, up = x.float().chunk(2, -1)
        gate = gate.clamp(max=limit)
        return (gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)).to(x.dtype)

    def combine(self, y: Tensor, routing: Routing, shared: Tensor | None, gate: Tensor | None) -> Tensor:
        computed = routing.places < routing.groups.starts[-1]
        total = (y[routing.places].float() * routing.weights[..., None]).where(computed[..., None], 0).sum(1)
        if shared is not None:
            total += shared if gate is None else shared * gate.sigmoid()
        return total.to(y.dtype)
