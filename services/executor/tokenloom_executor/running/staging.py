"""Lays plans and draws out as the kernels read them, each in one buffer and with one copy.

A buffer's lists start at a fixed place and its per-row fields end there, so the part in use is contiguous.
"""

import struct
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tokenloom_executor.running.buffers import Mirror
from tokenloom_executor.scheduling.plan import Draws, Plan
from tokenloom_kernels.interface import Adapters, Batch
from tokenloom_kernels.layout import PADDING_SLOT, PAGE_SIZE, SAMPLE_SETTINGS, split_mix

# Batch's own, then each row's adapter, then the rows that wait for a token and the draws that they wait for.
_FIELDS = 11
_SETTINGS_WORDS = SAMPLE_SETTINGS.itemsize // 4


def _stride(count: int) -> int:
    """Keeps every field aligned to 16 bytes."""
    return count // 4 * 4 + 4


def _packed(values: list[int], code: str = "i") -> npt.NDArray[Any]:
    """Several times quicker than numpy's own conversion of a list."""
    return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)


class BatchStaging:
    def __init__(self, max_rows: int, words: int, device: torch.device) -> None:
        self._lists_start = _FIELDS * _stride(max_rows)
        self._mirror = Mirror(self._lists_start + words, device)
        self._row_numbers = np.arange(max_rows, dtype=np.int32)
        self._views = cache(self._make_views)

    def stage(self, plan: Plan, size: int, drawn: Tensor, adapters: tuple[Tensor, Tensor] | None) -> Batch:
        """Pads to `size` rows. `drawn` holds the tokens of the step before, on the device."""
        host, rows = self._mirror.next_host(), len(plan.tokens)
        start, end = self._lists_start - _FIELDS * _stride(size), self._lists_start + len(plan.lists)
        lists = host[self._lists_start : end]
        lists[:] = plan.lists
        fields = host[start : self._lists_start].reshape(_FIELDS, -1)
        fields.fill(0)
        tokens, positions, slots, cache_slots, page_starts, mask_starts, mask_counts = fields[:7, :rows]
        pass_starts, row_adapters, waiting_rows, awaited_draws = fields[7:]

        counts, first_slots, first_pages, pass_adapters = _packed(plan.passes).reshape(-1, 4).T
        pass_starts[1 : len(counts) + 1] = counts.cumsum()
        pass_starts[len(counts) + 1 :] = rows
        tokens[:] = _packed(plan.tokens)
        if len(counts) < rows:
            first_slots = self._row_numbers[:rows] + (first_slots - pass_starts[: len(counts)]).repeat(counts)
            first_pages, pass_adapters = first_pages.repeat(counts), pass_adapters.repeat(counts)
        positions[:] = slots[:] = first_slots
        page_starts[:], row_adapters[:rows] = first_pages, pass_adapters
        cache_slots[:] = lists[page_starts + slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE
        fields[3, rows:] = PADDING_SLOT
        if plan.positions:
            positions[list(plan.positions)] = list(plan.positions.values())
        if plan.masks:
            masked = list(plan.masks)
            mask_starts[masked], mask_counts[masked] = zip(*plan.masks.values(), strict=True)
        waiting = np.flatnonzero(tokens < 0)
        waiting_rows[: len(waiting)], awaited_draws[: len(waiting)] = waiting, ~tokens[waiting]
        self._mirror.upload(start, end)

        batch, on_device = self._views(size)
        if len(waiting):
            targets, sources = on_device[9:, : len(waiting)]
            # A failed draw leaves no token. Its job is about to fail, but its row must still be valid.
            batch.tokens[targets] = drawn[sources].clamp_(min=0)
        if adapters is not None and pass_adapters.any():
            return replace(batch, adapters=Adapters(on_device[8, :size], *adapters))
        return batch

    def _make_views(self, size: int) -> tuple[Batch, Tensor]:
        buffer = self._mirror.device
        fields = buffer[self._lists_start - _FIELDS * _stride(size) : self._lists_start].view(_FIELDS, -1)
        tokens, positions, slots, cache_slots, page_starts, mask_starts, mask_counts = fields[:7, :size]
        pass_starts, lists = fields[7, : size + 1], buffer[self._lists_start :]
        batch = Batch(
            tokens, positions, slots, cache_slots, page_starts, mask_starts, mask_counts, pass_starts, lists
        )
        return batch, fields


class DrawStaging:
    def __init__(self, max_draws: int, words: int, device: torch.device) -> None:
        self._lists_start = (1 + _SETTINGS_WORDS) * _stride(max_draws)
        self._mirror = Mirror(self._lists_start + words, device)
        self._views = cache(self._make_views)

    def stage(self, draws: Draws, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The states, the settings and the lists. Padding repeats the first draw."""
        host, count = self._mirror.next_host(), len(draws.states)
        start, middle = self._bounds(size)
        states = host[start : start + size]
        states[:count], states[count:] = _packed(draws.states), draws.states[0]
        words = host[middle : middle + size * _SETTINGS_WORDS].reshape(size, -1)
        words[:count] = np.frombuffer(draws.settings, np.int32).reshape(count, -1)
        keys = words.view(SAMPLE_SETTINGS)["key"][:count, 0]
        keys[:] = split_mix(keys, _packed(draws.positions, "Q"))
        words[count:] = words[0]
        end = self._lists_start + len(draws.lists)
        host[self._lists_start : end] = draws.lists
        self._mirror.upload(start, end)
        return self._views(size)

    def _bounds(self, size: int) -> tuple[int, int]:
        start = self._lists_start - (1 + _SETTINGS_WORDS) * _stride(size)
        return start, start + _stride(size)

    def _make_views(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        buffer, (start, middle) = self._mirror.device, self._bounds(size)
        settings = buffer[middle : middle + size * _SETTINGS_WORDS].view(size, -1)
        return buffer[start : start + size], settings, buffer[self._lists_start :]
