"""Computes masks on another thread while a CPU runs the forward pass, which releases the GIL."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tokenloom_executor.constraints.constraint import Constraint

_helper = ThreadPoolExecutor(1, "masks")


@contextlib.contextmanager
def masks_ahead(constraints: list[Constraint]) -> Iterator[None]:
    """The constraints mustn't be touched inside the block."""
    left = iter(constraints)

    def prepare() -> None:
        for constraint in left:
            constraint.prepare()

    helping = _helper.submit(prepare) if constraints else None
    try:
        yield
    finally:
        # If the pass was the quicker, both threads finish the rest.
        prepare()
        if helping and not helping.cancel():
            helping.result()
