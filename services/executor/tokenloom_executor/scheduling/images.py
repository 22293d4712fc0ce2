"""Which crops the vision tower has been run on, how far, and which of the results are kept.

A *crop* is what the tower takes at once: an image, or a tile of one. Its *features* are the vectors that
replace its tokens' embeddings. They are computed in *pieces*, each one layer on one band of its patches.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count

from tokenloom_executor.scheduling.plan import Crop, Plan, TowerPieces, TowerShape


@dataclass(eq=False)
class Features:
    # What the runner knows them by.
    number: int
    tokens: int
    pieces_left: int
    holders: int = 0


class FeatureCache:
    """Keeps the books of the runner's memory for images. A job holds only the crop that it has come to."""

    def __init__(self, tower: TowerShape) -> None:
        self._tower = tower
        # Least recently used first. Unfinished ones stay too, so that a preempted job loses no work.
        self._entries: OrderedDict[bytes, Features] = OrderedDict()
        self._held: dict[Hashable, Features] = {}
        self._numbers = count()
        self._dropped: list[int] = []
        self._bytes = 0

    def hold(self, job: Hashable, key: bytes, tokens: int) -> Features | None:
        """None while the memory is all held. The last to get in may overfill it."""
        entry = self._entries.get(key)
        if entry is not None and self._held.get(job) is entry:
            return entry
        self.release(job)
        if entry is None:
            if not self._has_room(entry := Features(next(self._numbers), tokens, self._tower.pieces(tokens))):
                return None
            self._entries[key] = entry
            self._bytes += self._size(entry)
        self._entries.move_to_end(key)
        self._held[job] = entry
        entry.holders += 1
        self._shrink_to(self._tower.memory_bytes)
        return entry

    def release(self, job: Hashable) -> None:
        """Safe as soon as its rows are planned, since steps run in order."""
        if (entry := self._held.pop(job, None)) is not None:
            entry.holders -= 1

    def advance(self, entry: Features, crop: Crop, adapter: int, plan: Plan, rows: int) -> int:
        """Plans as many pieces as cost this many rows, and at least one. Returns the rows that they take."""
        cost = self._tower.piece_rows(entry.tokens)
        pieces = min(entry.pieces_left, max(1, int(rows / cost)))
        begins = entry.pieces_left == self._tower.pieces(entry.tokens)
        plan.tower_pieces.append(TowerPieces(entry.number, pieces, adapter, crop if begins else None))
        self._bytes -= self._size(entry)
        entry.pieces_left -= pieces
        self._bytes += self._size(entry)
        return min(rows, math.ceil(pieces * cost))

    def take_dropped(self) -> list[int]:
        dropped, self._dropped = self._dropped, []
        return dropped

    def forget_unheld(self) -> None:
        self._shrink_to(0)

    def forget_all(self) -> None:
        """After a lost step, when the runner has let go of everything."""
        self._entries.clear()
        self._held.clear()
        self._dropped, self._bytes = [], 0

    def _has_room(self, new: Features) -> bool:
        """Crops that are larger than all the memory take turns beside it, so that they hold up no others."""
        memory = self._tower.memory_bytes
        held = map(self._size, set(self._held.values()))
        return sum(size for size in held if (size > memory) == (self._size(new) > memory)) < memory

    def _size(self, entry: Features) -> int:
        return entry.tokens * (self._tower.feature_bytes + self._tower.work_bytes * bool(entry.pieces_left))

    def _shrink_to(self, size: int) -> None:
        while self._bytes > size:
            key = next((key for key, entry in self._entries.items() if not entry.holders), None)
            if key is None:
                return
            entry = self._entries.pop(key)
            self._bytes -= self._size(entry)
            self._dropped.append(entry.number)
