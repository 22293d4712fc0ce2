"""One input's pooling, from the steps that run it."""

import numpy as np

from tokenloom_executor.pooling import Pooler, PoolingMode, Vector
from tokenloom_executor.scheduling.plan import LargestStates, StepOutput, SumStates, WeighStates
from tokenloom_executor.scheduling.step import Step


class PooledInput:
    """A decoder may run it in several chunks."""

    def __init__(self, pooler: Pooler, length: int, prefix_length: int) -> None:
        self._pooler = pooler
        self._slots = {mode: mode.slots(length, prefix_length * pooler.skips_prefix) for mode in pooler.modes}
        self._totals: dict[PoolingMode, Vector] = {}
        # No state before this one is read.
        self.first_slot = min(slots.start for slots in self._slots.values())

    def add_reads(self, step: Step, state: int, chunk: range) -> int:
        """`state` is that of the chunk's first slot. Returns the index of the first read."""
        index = len(step.plan.reads)
        for mode, slots in self._overlaps(chunk):
            run = state + slots.start - chunk.start, len(slots)
            if mode is PoolingMode.WEIGHTED_MEAN:
                step.add_read(WeighStates(*run, slots.start + 1))
            else:
                step.add_read(LargestStates(*run) if mode is PoolingMode.MAX else SumStates(*run))
        return index

    def take_reads(self, output: StepOutput, first: int, chunk: range) -> bool:
        """False if they aren't finite."""
        for index, (mode, _) in enumerate(self._overlaps(chunk), first):
            read, combine = output.reads[index], np.maximum if mode is PoolingMode.MAX else np.add
            self._totals[mode] = combine(self._totals[mode], read) if mode in self._totals else read
        return all(np.isfinite(total).all() for total in self._totals.values())

    def vector(self) -> Vector:
        vector = np.concatenate(
            [self._totals[mode] / mode.divisor(self._slots[mode]) for mode in self._pooler.modes]
        )
        for transform in self._pooler.transforms:
            vector = transform(vector)
        return vector

    def _overlaps(self, chunk: range) -> list[tuple[PoolingMode, range]]:
        both = {
            mode: range(max(own.start, chunk.start), min(own.stop, chunk.stop))
            for mode, own in self._slots.items()
        }
        return [(mode, slots) for mode, slots in both.items() if slots]
