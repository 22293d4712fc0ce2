"""Launches the kernels of a mixture of experts. The host never learns which experts a step chose."""

import torch
from torch import Tensor

from ..experts import MAX_EXPERTS, Groups, Router, Routing
from ..interface import Batch
from .launcher import Launcher
from .program import Program

CHOOSE = Program("experts_choose")
SORT = Program("experts_sort", threads=512, macros=(("MAX_EXPERTS", MAX_EXPERTS),))
COMBINE = Program("experts_combine")
CLAMPED_SWIGLU = Program("clamped_swiglu")


class CudaExperts:
    _launch: Launcher

    def route(self, logits: Tensor, router: Router, batch: Batch) -> Routing:
        launch, rule, rows, count = self._launch, router.rule, len(logits), len(router.held)
        pairs = rows * rule.top_k
        groups = min(count, pairs)
        sizes = [pairs, pairs, pairs, groups + 1, groups]
        chosen, sources, places, starts, matrices = (launch.empty(n, dtype=torch.int32) for n in sizes)
        weights = launch.empty(rows, rule.top_k, dtype=torch.float32)
        launch(
            CHOOSE, (-(-rows * 32 // CHOOSE.threads),), chosen, weights, logits, router.correction,
            router.scales, rows, rule.experts, rule.top_k, rule.sigmoid, rule.normalize, rule.groups,
            rule.top_groups,
        )  # fmt: skip
        tables = starts, matrices, sources, places, chosen, batch.pass_starts
        launch(SORT, (1,), *tables, router.held.start, count, groups, rule.top_k, rows)
        return Routing(Groups(starts, matrices, count, sources), places.view(rows, rule.top_k), weights)

    def clamped_swiglu(self, x: Tensor, alpha: float, limit: float) -> Tensor:
        rows, width = len(x), x.shape[1] // 2
        out, grid = self._launch.empty(rows, width), (rows, -(-width // (8 * CLAMPED_SWIGLU.threads)))
        self._launch(CLAMPED_SWIGLU, grid, out, x, width // 8, alpha, limit)
        return out

    def combine(self, y: Tensor, routing: Routing, shared: Tensor | None, gate: Tensor | None) -> Tensor:
        (rows, top_k), width = routing.places.shape, y.shape[1]
        out, grid = self._launch.empty(rows, width), (rows, -(-width // (8 * COMBINE.threads)))
        tables = routing.places, routing.weights, routing.groups.starts[-1:]
        self._launch(COMBINE, grid, out, y, shared, gate, *tables, top_k, width // 8)
        return out
