"""Threads for work that grows with its input, which would stall every stream if the event loop did it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from google.protobuf.message import Message

from tokenloom_common.failures import RequestError

Result = TypeVar("Result")

_LARGE_BYTES = 64 << 10
_MAX_QUEUED_BYTES = 256 << 20


class Workers:
    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(4, "text")
        # Apart, so that no short prompt queues behind long ones, and alone, to bound the memory they take.
        self._large = ThreadPoolExecutor(1, "long-text")
        self._queued_bytes = 0

    async def admit(self, request: Message, work: Callable[..., Result], *arguments: object) -> Result:
        """Runs work(request, *arguments), unless too many bytes of other requests are already waiting."""
        size = request.ByteSize()
        if size > _LARGE_BYTES and self._queued_bytes + size > _MAX_QUEUED_BYTES:
            raise RequestError("OVERLOADED", f"{self._queued_bytes} bytes of requests are waiting to be read")
        self._queued_bytes += size
        try:
            return await self.run(size, lambda: work(request, *arguments))
        finally:
            self._queued_bytes -= size

    async def run(self, input_bytes: int, work: Callable[[], Result]) -> Result:
        threads = self._large if input_bytes > _LARGE_BYTES else self._small
        return await asyncio.get_running_loop().run_in_executor(threads, work)
