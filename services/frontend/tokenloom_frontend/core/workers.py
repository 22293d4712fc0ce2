"""Threads for work that grows with its input, which would stall every stream if the event loop did it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from google.protobuf.message import Message

Result = TypeVar("Result")

_LARGE_BYTES = 64 << 10
# Of the memory that a message takes. One of the first size is built in about a millisecond.
_TINY_OUTPUT_BYTES = 128 << 10
_LARGE_OUTPUT_BYTES = 16 << 20
# Decoding takes up to nine bytes for each.
_LARGE_PIXELS = 13_000_000


class Workers:
    """The byte budget bounds their queues."""

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(4, "text")
        # Apart, so that no short prompt queues behind long ones, and alone, to bound the memory they take.
        self._large = ThreadPoolExecutor(1, "long-text")
        self._output = ThreadPoolExecutor(1, "output")
        self._images, self._large_images = (
            ThreadPoolExecutor(2, "image"),
            ThreadPoolExecutor(1, "large-image"),
        )

    async def read(self, request: Message, work: Callable[..., Result], *arguments: object) -> Result:
        """Runs work(request, *arguments)."""
        return await self.run(request.ByteSize(), lambda: work(request, *arguments))

    async def run(self, input_bytes: int, work: Callable[[], Result]) -> Result:
        return await _run_on(self._large if input_bytes > _LARGE_BYTES else self._small, work)

    async def run_on_image(self, pixels: int, work: Callable[[], Result]) -> Result:
        """No text waits for an image to be decoded."""
        return await _run_on(self._large_images if pixels > _LARGE_PIXELS else self._images, work)

    async def build(self, output_bytes: int, work: Callable[[], Result]) -> Result:
        """For a message to the client. A stream's never waits behind a long prompt."""
        if output_bytes <= _TINY_OUTPUT_BYTES:
            return work()
        return await _run_on(self._large if output_bytes > _LARGE_OUTPUT_BYTES else self._output, work)


async def _run_on(threads: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    # A cancelled entry stays in the threads' queue until its turn, and must not keep its request alive.
    box = [work]
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: box[0]())
    finally:
        box.clear()
