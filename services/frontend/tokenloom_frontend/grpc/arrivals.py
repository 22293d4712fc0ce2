"""Bounds the requests that are still arriving.

gRPC tells a message's size only when it holds all of it, so until then each counts as the largest.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.limits import ARRIVAL_SECONDS

# A small request has arrived when it is asked for. One that takes this many ticks is large or slow.
_TICK_SECONDS = 0.025
_PATIENCE_TICKS = 4
# While a tenant holds up only itself. A long prompt from far away takes several round trips.
_OWN_PATIENCE_TICKS = 40
# Beyond this many, calls are refused without waiting for a place.
_MOST_WAITING = 256

Result = TypeVar("Result")


@dataclass(eq=False)
class _Arrival:
    tenant: str
    turn: asyncio.Event = field(default_factory=asyncio.Event)
    ticks: int = 0
    timeout: asyncio.Timeout | None = None
    evicted: bool = False


class Arrivals:
    """While calls wait, slow ones give up half of the places, so that a small request always gets through."""

    def __init__(self, places: int, patient: bool = True) -> None:
        """`patient` is false where the calls of one tenant are those of strangers to each other."""
        self._places = places
        self._own_patience = _OWN_PATIENCE_TICKS if patient else _PATIENCE_TICKS
        # Each oldest first.
        self._reading: list[_Arrival] = []
        self._waiting: list[_Arrival] = []
        self._timer: asyncio.TimerHandle | None = None

    async def read(self, tenant: str, read: Callable[[], Awaitable[Result]]) -> Result:
        arrival = _Arrival(tenant)
        self._waiting.append(arrival)
        try:
            async with asyncio.timeout(ARRIVAL_SECONDS) as arrival.timeout:
                self._fill()
                await arrival.turn.wait()
                return await read()
        except TimeoutError:
            if arrival.evicted or not arrival.turn.is_set():
                raise RequestError("OVERLOADED", "too many large or slow requests are arriving") from None
            raise RequestError("IDLE", f"the request didn't arrive in {ARRIVAL_SECONDS:g} s") from None
        finally:
            (self._reading if arrival.turn.is_set() else self._waiting).remove(arrival)
            self._fill()

    def _fill(self) -> None:
        while self._waiting and len(self._reading) < self._places:
            # The newest of the tenant with the fewest: those that have waited are more likely to be slow too.
            counts = self._counts()
            arrival = min(reversed(self._waiting), key=lambda each: counts[each.tenant])
            self._waiting.remove(arrival)
            self._reading.append(arrival)
            arrival.turn.set()
        if len(self._waiting) > _MOST_WAITING:
            self._evict(self._waiting, _MOST_WAITING)
        if self._waiting and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        """Counts ticks and not time, so that a stalled event loop isn't taken for a slow client."""
        self._timer = None
        for arrival in self._reading:
            arrival.ticks += 1
        if self._waiting:
            patience = self._own_patience if len(self._counts()) == 1 else _PATIENCE_TICKS
            self._evict([each for each in self._reading if each.ticks >= patience], self._places // 2)
        self._fill()

    def _evict(self, arrivals: list[_Arrival], keep: int) -> None:
        """Keeps the oldest of the tenants with the fewest, so that some large requests do get in."""
        counts = self._counts()
        left = sorted((each for each in arrivals if not each.evicted), key=lambda each: counts[each.tenant])
        for arrival in left[keep:]:
            arrival.evicted = True
            if arrival.timeout is not None and not arrival.timeout.expired():
                arrival.timeout.reschedule(0)

    def _counts(self) -> Counter[str]:
        return Counter(each.tenant for each in self._reading + self._waiting)
