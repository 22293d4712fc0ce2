"""The images in a request's prompt, and what they add to a job's passes."""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tokenloom_executor.cache.specs import CacheLayout, WindowSpec, pages_for
from tokenloom_executor.scheduling.images import FeatureCache
from tokenloom_executor.scheduling.plan import Crop, ImageRows, TowerShape
from tokenloom_executor.scheduling.step import Step


class PlacedCrop(NamedTuple):
    """A crop, and the slots that its features fill."""

    slots: range
    digest: bytes
    crop: Crop


class PromptImages:
    def __init__(self, crops: Sequence[PlacedCrop], tower: TowerShape, features: FeatureCache) -> None:
        self.crops, self.tower, self.features = crops, tower, features
        # Heads the keys of its features: all else that they depend on, and who may share them.
        self.scope = b""
        self._ends = [each.slots.stop for each in crops]
        # How far positions lag behind slots before each crop, and after the last. On several axes, a crop
        # takes only as many positions as its longer side has tokens.
        self._lags = [0]
        for slots, _, crop in crops:
            taken = max(crop.height, crop.width) // tower.token_side if tower.multi_axis else len(slots)
            self._lags.append(self._lags[-1] + len(slots) - taken)

    def reach(self, slot: int) -> int:
        """The least end of a pass that starts here. Tokens that attend to each other can't be parted."""
        index = bisect_right(self._ends, slot)
        inside = self.tower.two_way_tokens and index < len(self.crops) and slot in self.crops[index].slots
        return self._ends[index] if inside else slot + 1

    def extra_blocks(self, layout: CacheLayout, tokens: int) -> int:
        """What such a pass needs beyond the room that windowed layers are sure of."""
        pages, crop_pages = pages_for(tokens), pages_for(self.tower.two_way_tokens)
        return sum(
            max(0, min(pages, pages_for(spec.window) + crop_pages + 1) - spec.most_pages(pages))
            for spec in layout.specs
            if isinstance(spec, WindowSpec)
        )

    def prepare(self, job: Hashable, step: Step, slots: range, adapter: int, capacity: int) -> int:
        """Plans the tower's work for a pass over `slots`, and returns where that pass must end.

        The pass has to be added next. `capacity` is how many slots the job has pages for.
        """
        start, end, plan = slots.start, slots.stop, step.plan
        for own, digest, crop in self.crops[bisect_right(self._ends, start) :]:
            if (first := max(start, own.start)) >= end:
                break
            if (entry := self.features.hold(job, self.scope + digest, len(own))) is None:
                return first
            if entry.pieces_left:
                rows = step.rows_left - (first - start)
                step.rows_left -= self.features.advance(entry, crop, adapter, plan, rows)
                end = min(end, start + step.rows_left)
            if entry.pieces_left or end <= first:
                return first
            if (end := max(end, self.reach(first))) > capacity:
                return first
            row, last = len(plan.tokens) + first - start, min(end, own.stop)
            columns = crop.width // self.tower.token_side
            plan.image_rows.append(
                ImageRows(row, last - first, first, entry.number, first - own.start, columns)
            )
            if last == own.stop:
                self.features.release(job)
        return end

    def finish_pass(self, step: Step, slots: range) -> None:
        """For the pass that was added last. On several axes, a crop's tokens get its corner's position."""
        # A crop that can't be parted may have overdrawn the step.
        step.rows_left = max(0, step.rows_left)
        if not self.tower.multi_axis:
            return
        index = bisect_right(self._ends, slots.start)
        for row, slot in enumerate(slots, len(step.plan.tokens) - len(slots)):
            if index < len(self._ends) and slot == self._ends[index]:
                index += 1
            corner = min(slot, self.crops[index].slots.start) if index < len(self._ends) else slot
            step.plan.positions[row] = corner - self._lags[index]
