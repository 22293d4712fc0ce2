"""Runs a plan's pieces of the vision tower, keeps the features, and puts them into the step's rows."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom_executor.layers.base import LayerCache, StepContext, TwoWayRows
from tokenloom_executor.models.vision.tower import CropRun, VisionTower
from tokenloom_executor.running.buffers import indices, to_device
from tokenloom_executor.running.kv_cache import KvCache
from tokenloom_executor.scheduling.plan import ImageRows, TowerPieces, TowerShape
from tokenloom_kernels.interface import Adapters, Batch
from tokenloom_kernels.layout import PAGE_SIZE


class ImageRunner:
    """None of this is recorded: such a step has enough arithmetic to hide its Python."""

    def __init__(self, tower: VisionTower, shape: TowerShape, kv_cache: KvCache) -> None:
        self._shape = shape
        self._tower, self._kv_cache, self._device = tower, kv_cache, tower.kernels.device
        # By number: [the model's inputs, then any for its first layers, tokens, hidden size].
        self._features: dict[int, Tensor] = {}
        self._unfinished: dict[int, CropRun] = {}

    def run(self, work: TowerPieces, adapters: tuple[Tensor, Tensor] | None) -> None:
        if crop := work.crop:
            pixels = np.frombuffer(bytearray().join(crop.pixels), np.uint8).reshape(
                crop.height, crop.width, 3
            )
            run = CropRun(self._tower, self._shape, to_device(torch.from_numpy(pixels), self._device))
            self._unfinished[work.number] = run
            self._features[work.number] = run.features
        run = self._unfinished[work.number]
        for _ in range(work.count):
            run.advance(self._adapted(len(run.next_band), work.adapter, adapters))
        if run.finished:
            del self._unfinished[work.number]

    def drop(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            del self._features[number]
            self._unfinished.pop(number, None)

    def drop_all(self) -> None:
        self.drop(list(self._features))

    def insert(self, runs: Sequence[ImageRows], inputs: Tensor, step: StepContext) -> StepContext:
        """Overwrites those rows of `inputs`, and returns the context that the step needs with them."""
        deep = inputs.new_zeros(self._tower.outputs - 1, *inputs.shape)
        for run in runs:
            features = self._features[run.number][:, run.first_token : run.first_token + run.count]
            inputs[run.rows], deep[:, run.rows] = features[0], features[1:]
        step = step._replace(deep_features=deep.unbind())
        if self._tower.rotary_sections:
            step = self._on_three_axes(runs, step, self._tower.rotary_sections)
        return self._looking_ahead(runs, step) if self._tower.two_way else step

    def _adapted(self, rows: int, slot: int, adapters: tuple[Tensor, Tensor] | None) -> StepContext | None:
        """Of a step, the tower's layers read only the adapters."""
        if not (slot and adapters):
            return None
        slots = torch.full((rows,), slot, dtype=torch.int32, device=self._device)
        required: dict[str, Any] = {each.name: slots for each in fields(Batch) if each.type is Tensor}
        return StepContext(Batch(**required, adapters=Adapters(slots, *adapters)), {})

    def _on_three_axes(
        self, runs: Sequence[ImageRows], step: StepContext, sections: Sequence[int]
    ) -> StepContext:
        """Gives the step a rotary table of its own, with a line for each row.

        The pairs of a head take turns to follow time, height and width, as long as each axis's section lasts.
        For text, all three are its position, so its lines are those of the usual table.
        """
        rows = len(step.batch.tokens)
        offsets = torch.zeros(rows, 3, dtype=torch.int32)
        for run in runs:
            tokens = torch.arange(run.first_token, run.first_token + run.count)
            offsets[run.rows, 1], offsets[run.rows, 2] = tokens // run.columns, tokens % run.columns
        self._kv_cache.reach(max(run.slot + run.count for run in runs))
        positions = (to_device(offsets, self._device) + step.batch.positions[:, None]).long()
        row_numbers = torch.arange(rows, dtype=torch.int32, device=self._device)

        @cache
        def own_table(table: Tensor) -> Tensor:
            axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(table.shape[1] // 2)]
            return table.gather(0, positions[:, indices(2 * axes, self._device)])

        def turned(own: LayerCache) -> LayerCache:
            assert own.rotary_table is not None
            batch = replace(own.batch, positions=row_numbers)
            return own._replace(batch=batch, rotary_table=own_table(own.rotary_table))

        return step._replace(caches={layer: turned(own) for layer, own in step.caches.items()})

    def _looking_ahead(self, runs: Sequence[ImageRows], step: StepContext) -> StepContext:
        made: dict[tuple[int, int | None], list[TwoWayRows]] = {}
        two_way = {}
        for layer, own in step.caches.items():
            if (key := (id(own.batch), layer.heads.window)) not in made:
                made[key] = [self._two_way_rows(run, own.batch, layer.heads.window) for run in runs]
            two_way[layer] = made[key]
        return step._replace(two_way=two_way)

    def _two_way_rows(self, run: ImageRows, batch: Batch, window: int | None) -> TwoWayRows:
        """Each row attends as if it were the crop's last. Masks put its window's start back in its place."""
        count, end = run.count, run.slot + run.count
        pages = torch.arange(-(-end // PAGE_SIZE), device=self._device)
        hidden = [max(0, slot + 1 - (window or end)) for slot in range(run.slot, end)]
        masks = indices([length for each in hidden for length in (0, each, end - each)], self._device)
        zeros = torch.zeros(count, dtype=torch.int32, device=self._device)
        own = replace(
            batch,
            **{name: getattr(batch, name)[run.rows] for name in ("tokens", "positions", "cache_slots")},
            slots=zeros + (end - 1),
            decoding=False,
            long_passes=(),
            page_starts=zeros + len(masks),
            mask_starts=indices(list(range(0, len(masks), 3)), self._device),
            mask_counts=zeros + 3,
            pass_starts=indices([0, *[count] * count], self._device),
            lists=torch.cat([masks, batch.lists[batch.page_starts[run.row] + pages]]),
        )
        return TwoWayRows(run.rows, own, window and window + count - 1)
