"""Reads any rows and columns of a tensor from its file, and no other bytes."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenloom_executor.weights.checkpoint import Listing


def empty_bytes(rows: int, columns: int) -> Tensor:
    """NumPy asks for huge pages, and torch doesn't. Faults on small ones cost more than the reading."""
    return torch.from_numpy(np.empty((rows, columns), np.uint8))


@dataclass(frozen=True)
class Stored(Listing):
    """`kind` is the file's own name for the tensor's type."""

    kind: str
    offset: int
    size: int

    def require_within(self, file_size: int) -> None:
        if (end := self.offset + self.size) > file_size:
            raise self.error(f"ends at byte {end}, but the file is truncated at {file_size}")

    def require_kind(self, kinds: Sequence[str]) -> None:
        if self.kind not in kinds:
            raise self.error(f"has type {self.kind}, not one of {', '.join(kinds)}")

    def read_bytes(self, height: int, rows: Tensor, columns: range) -> Tensor:
        """uint8 [rows, columns], with the tensor's bytes cut into `height` rows. `rows` has any order.

        The file isn't mapped: its pages would count as resident, and kill the process if it were cut short.
        """
        width, (wanted, order) = self.size // height, torch.unique(rows, return_inverse=True)
        data = empty_bytes(len(wanted), len(columns))
        # Whole rows that follow one another are one read.
        breaks = torch.diff(wanted, prepend=wanted[:1] - 2) > (len(columns) == width)
        firsts = breaks.nonzero()[:, 0].tolist()
        target = data.numpy().data.cast("B")
        try:
            with self.path.open("rb", buffering=0) as file:
                ends = [*firsts[1:], len(wanted)]
                for first, end, row in zip(firsts, ends, wanted[breaks].tolist(), strict=True):
                    piece = target[first * len(columns) : end * len(columns)]
                    self._fill(piece, file.fileno(), self.offset + row * width + columns.start)
        except OSError as error:
            raise self.error(f"can't be read: {error.strerror}") from error
        return data if torch.equal(wanted, rows) else data[order]

    def read_matrix(self, dtype: torch.dtype, width: int, rows: Tensor, columns: range) -> Tensor:
        """The same, for a tensor of numbers, cut into rows of `width`."""
        size, height = dtype.itemsize, math.prod(self.shape) // width
        return self.read_bytes(height, rows, range(columns.start * size, columns.stop * size)).view(dtype)

    def read_transposed(
        self, dtype: torch.dtype, shape: Sequence[int], rows: Tensor, columns: range
    ) -> Tensor:
        """The same, for one or more matrices of `shape` that are each stored column by column."""
        (height, width), pieces = shape, []
        matrices, counts = torch.unique_consecutive(rows // height, return_counts=True)
        for matrix, own in zip(matrices.tolist(), torch.split(rows % height, counts.tolist()), strict=True):
            span = range(int(own.min()), int(own.max()) + 1)
            stored_rows = torch.arange(columns.start, columns.stop) + matrix * width
            pieces.append(self.read_matrix(dtype, height, stored_rows, span).T[own - span.start])
        return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces)

    def _fill(self, target: memoryview, descriptor: int, offset: int) -> None:
        # One call reads at most 2 GB.
        while len(target):
            count = os.preadv(descriptor, [target], offset)
            if count == 0:
                raise self.error("was cut short while it was read")
            target, offset = target[count:], offset + count
