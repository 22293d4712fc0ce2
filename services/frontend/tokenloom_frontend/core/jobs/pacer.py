"""Decides when streams write, so that a busy frontend sends fewer, longer messages.

A message costs far more than one more token in it does. Writing to every stream after every
step would leave no time to read the next step, and the backlog would grow where it can't be joined.
"""

import asyncio
import time

# The event loop's timers are no finer than this.
_SHORTEST_REST_SECONDS = 0.001
# A burst that took longer than this for each writer was held up by something else.
_MOST_SECONDS_A_WRITE = 0.00015


class Pacer:
    """After each burst of writes it rests for as long as the burst took. When idle, it adds no delay."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._burst_size = 0
        self._resting = False
        self._held: list[asyncio.Event] = []

    def wake(self, writer: asyncio.Event) -> None:
        if self._resting:
            self._held.append(writer)
            return
        if not self._burst_size:
            self._loop.call_soon(self._close_burst, time.monotonic())
        self._burst_size += 1
        writer.set()

    def _close_burst(self, started: float) -> None:
        self._resting = True
        # Behind the writers, which are all in the loop's queue by now.
        self._loop.call_soon(self._rest, started)

    def _rest(self, started: float) -> None:
        seconds = min(time.monotonic() - started, self._burst_size * _MOST_SECONDS_A_WRITE)
        if seconds < _SHORTEST_REST_SECONDS:
            self._resume()
        else:
            self._loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        self._burst_size, self._resting = 0, False
        held, self._held = self._held, []
        for writer in held:
            self.wake(writer)
