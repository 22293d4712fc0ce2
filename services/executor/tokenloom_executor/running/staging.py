"""Lays plans and draws out as the kernels read them, each in one buffer and with one copy.

A buffer's lists start at a fixed place and its per-row fields end there, so the part in use is contiguous.
"""

import struct
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tokenloom_executor.running.buffers import Int32s, Mirror
from tokenloom_executor.scheduling.plan import Draws, Limits, Plan
from tokenloom_kernels.interface import Adapters, Batch, LongPass
from tokenloom_kernels.layout import LONG_PASS_ROWS, PADDING_SLOT, PAGE_SIZE, SAMPLE_SETTINGS, split_mix

_SETTINGS_INTS = SAMPLE_SETTINGS.itemsize // 4


def _stride(count: int) -> int:
    """Keeps every field aligned to 16 bytes."""
    return count // 4 * 4 + 4


def _packed(values: Collection[int], code: str = "i") -> npt.NDArray[Any]:
    """Several times quicker than numpy's own conversion of a list."""
    return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)


def _long_passes(counts: Int32s, first_slots: Int32s, masked_rows: Collection[int]) -> list[LongPass]:
    described = np.stack([counts.cumsum() - counts, first_slots, counts], 1)
    return [
        LongPass(first_row, first_slot, rows)
        for first_row, first_slot, rows in described[counts >= LONG_PASS_ROWS].tolist()
        if not any(first_row <= row < first_row + rows for row in masked_rows)
    ]


class _Fields(NamedTuple):
    """Views of a step's per-row fields, on the host or on the device. Most are those of `Batch`."""

    tokens: Any
    positions: Any
    slots: Any
    mask_starts: Any
    mask_counts: Any
    pass_starts: Any
    adapters: Any
    # The rows that await a token from the step before, and the draws that they await.
    awaiting_rows: Any
    awaited_draws: Any
    # These two have a row for each group of layers.
    page_starts: Any
    cache_slots: Any

    @classmethod
    def over(cls, buffer: Any, stride: int) -> "_Fields":
        rows = buffer.reshape(-1, stride)
        return cls(*rows[:_SHARED_FIELDS], *rows[_SHARED_FIELDS:].reshape(2, -1, stride))


_SHARED_FIELDS = len(_Fields._fields) - 2


class BatchStaging:
    def __init__(self, max_rows: int, limits: Limits, device: torch.device) -> None:
        groups, self._null_slot = limits.layout.groups, limits.blocks * PAGE_SIZE
        self._groups, self._field_count = groups, _SHARED_FIELDS + 2 * groups
        self._lists_start = self._field_count * _stride(max_rows)
        self._mirror = Mirror(self._lists_start + limits.list_space, device)
        self._row_numbers = np.arange(max_rows, dtype=np.int32)
        self._views = cache(self._make_views)

    def stage(
        self, plan: Plan, size: int, drawn: Tensor, adapters: tuple[Tensor, Tensor] | None
    ) -> tuple[list[Batch], int]:
        """Returns each group's batch, padded to `size` rows, and the highest position.

        `drawn` holds the tokens of the step before, on the device.
        """
        host, rows = self._mirror.next_host(), len(plan.tokens)
        start, end = self._fields_start(size), self._lists_start + len(plan.lists)
        lists = host[self._lists_start : end]
        lists[:], host[start : self._lists_start] = plan.lists, 0
        fields = _Fields.over(host[start : self._lists_start], _stride(size))

        passes = _packed(plan.passes).reshape(-1, 3 + self._groups).T
        counts = passes[0]
        fields.pass_starts[1 : len(counts) + 1] = counts.cumsum()
        fields.pass_starts[len(counts) + 1 :] = rows
        _, slots, row_adapters, *table_starts = passes.repeat(counts, 1) if len(counts) < rows else passes
        if len(counts) < rows:
            slots += self._row_numbers[:rows] - fields.pass_starts[: len(counts)].repeat(counts)
        fields.tokens[:rows], fields.adapters[:rows] = _packed(plan.tokens), row_adapters
        fields.positions[:rows] = fields.slots[:rows] = slots
        pages, offsets = np.divmod(slots, PAGE_SIZE)
        for group, starts in enumerate(table_starts):
            fields.page_starts[group, :rows] = starts
            fields.cache_slots[group, :rows] = lists[starts + pages] * PAGE_SIZE + offsets
        fields.cache_slots[:, rows:] = PADDING_SLOT
        if plan.replayed:
            fields.cache_slots[:, plan.replayed] = self._null_slot
        if plan.positions:
            fields.positions[list(plan.positions)] = list(plan.positions.values())
        if plan.masks:
            masked = list(plan.masks)
            fields.mask_starts[masked], fields.mask_counts[masked] = zip(*plan.masks.values(), strict=True)
        if waiting := len(plan.awaited):
            fields.awaiting_rows[:waiting] = _packed(plan.awaited)
            fields.awaited_draws[:waiting] = _packed(plan.awaited.values())
        self._mirror.upload(start, end)

        batches, on_device = self._views(size, len(counts) == rows)
        if waiting:
            # A failed draw leaves no token. Its job is about to fail, but its row must still be valid.
            tokens = drawn[on_device.awaited_draws[:waiting]].clamp_(min=0)
            on_device.tokens[on_device.awaiting_rows[:waiting]] = tokens
        if adapters is not None and row_adapters.any():
            in_use = Adapters(on_device.adapters[:size], *adapters)
            batches = [replace(batch, adapters=in_use) for batch in batches]
        if rows >= LONG_PASS_ROWS:
            long_passes = _long_passes(counts, passes[1], plan.masks)
            batches = [replace(batch, long_passes=long_passes) for batch in batches]
        return batches, int(fields.positions.max())

    def _fields_start(self, size: int) -> int:
        return self._lists_start - self._field_count * _stride(size)

    def _make_views(self, size: int, decoding: bool) -> tuple[list[Batch], _Fields]:
        buffer = self._mirror.device
        fields = _Fields.over(buffer[self._fields_start(size) : self._lists_start], _stride(size))
        names = ("tokens", "positions", "slots", "mask_starts", "mask_counts")
        shared = {name: getattr(fields, name)[:size] for name in names}
        shared |= {"pass_starts": fields.pass_starts[: size + 1], "lists": buffer[self._lists_start :]}
        groups = zip(fields.page_starts[:, :size], fields.cache_slots[:, :size], strict=True)
        shared["decoding"] = decoding
        return [Batch(**shared, page_starts=starts, cache_slots=slots) for starts, slots in groups], fields


class DrawStaging:
    def __init__(self, max_draws: int, list_space: int, device: torch.device) -> None:
        self._lists_start = (1 + _SETTINGS_INTS) * _stride(max_draws)
        self._mirror = Mirror(self._lists_start + list_space, device)
        self._views = cache(self._make_views)

    def stage(self, draws: Draws, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The states, the settings and the lists. Padding repeats the first draw."""
        host, count = self._mirror.next_host(), len(draws.states)
        start, middle = self._bounds(size)
        states = host[start : start + size]
        states[:count], states[count:] = _packed(draws.states), draws.states[0]
        records = host[middle : middle + size * _SETTINGS_INTS].reshape(size, -1)
        records[:count] = np.frombuffer(draws.settings, np.int32).reshape(count, -1)
        keys = records.view(SAMPLE_SETTINGS)["key"][:count, 0]
        keys[:] = split_mix(keys, _packed(draws.positions, "Q"))
        records[count:] = records[0]
        end = self._lists_start + len(draws.lists)
        host[self._lists_start : end] = draws.lists
        self._mirror.upload(start, end)
        return self._views(size)

    def _bounds(self, size: int) -> tuple[int, int]:
        start = self._lists_start - (1 + _SETTINGS_INTS) * _stride(size)
        return start, start + _stride(size)

    def _make_views(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        buffer, (start, middle) = self._mirror.device, self._bounds(size)
        settings = buffer[middle : middle + size * _SETTINGS_INTS].view(size, -1)
        return buffer[start : start + size], settings, buffer[self._lists_start :]
