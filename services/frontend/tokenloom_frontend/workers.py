"""Threads for work that grows with its input, which would stall every stream if the event loop did it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_LARGE_BYTES = 64 << 10


class Workers:
    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(4, "text")
        # Apart, so that no short prompt queues behind long ones, and alone, to bound the memory they take.
        self._large = ThreadPoolExecutor(1, "long-text")

    async def run(self, input_bytes: int, work: Callable[[], Result]) -> Result:
        threads = self._large if input_bytes > _LARGE_BYTES else self._small
        return await asyncio.get_running_loop().run_in_executor(threads, work)
