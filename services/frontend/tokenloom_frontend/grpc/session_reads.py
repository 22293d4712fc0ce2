"""Bounds the messages of sessions that are still arriving.

A session may wait for minutes, and gRPC doesn't tell a silent one from one whose 30 MB are on their way.
So they can't take turns, as other requests do. Only the process's memory shows that too many are arriving.
"""

import asyncio
import ctypes
import resource
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import structlog

from tokenloom_common.failures import RequestError

# Over the memory of a frontend at rest. The rest of 1 GB is for that, and for what arrives between two looks.
_MOST_GROWTH_BYTES = 600 << 20
# So few can't be the cause.
_SPARED = 4
_TICK_SECONDS = 0.025
_QUIET_TICK_SECONDS = 0.1

Result = TypeVar("Result")
log = structlog.get_logger()


class SessionReads:
    """As a last resort, ends some sessions, where running out of memory would end every call."""

    def __init__(self) -> None:
        # Each read's tenant, oldest first.
        self._reading: dict[asyncio.Timeout, str] = {}

    async def read(self, tenant: str, read: Callable[[], Awaitable[Result]]) -> Result:
        try:
            async with asyncio.timeout(None) as timeout:
                self._reading[timeout] = tenant
                try:
                    return await read()
                finally:
                    self._reading.pop(timeout, None)
        except TimeoutError:
            raise RequestError("OVERLOADED", "too many large messages of sessions are arriving") from None

    async def watch(self, loaded_models: Callable[[], int]) -> None:
        """Linux only. The memory at rest is measured again after each model has loaded."""
        models, ceiling = -1, 0
        while True:
            if (loaded := loaded_models()) != models:
                models, ceiling = loaded, _resident_bytes() + _MOST_GROWTH_BYTES
            if len(self._reading) > _SPARED and _resident_bytes() > ceiling:
                # What an earlier burst has freed must not count.
                ctypes.CDLL(None).malloc_trim(0)
                if _resident_bytes() > ceiling:
                    self.shed()
            await asyncio.sleep(_TICK_SECONDS if len(self._reading) > _SPARED else _QUIET_TICK_SECONDS)

    def shed(self) -> None:
        """Ends the newer half of the reads of the tenant that has the most."""
        ((tenant, count),) = Counter(self._reading.values()).most_common(1)
        newer = [timeout for timeout, owner in self._reading.items() if owner == tenant][count // 2 :]
        log.warning("ending sessions, since memory is running out", tenant=tenant, sessions=len(newer))
        for timeout in newer:
            del self._reading[timeout]
            timeout.reschedule(0)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
