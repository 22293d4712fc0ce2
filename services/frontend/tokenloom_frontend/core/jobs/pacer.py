"""Decides when streams write, so that a busy frontend sends fewer, longer messages.

A message costs far more than one more token in it does. gRPC gives us one step, and one new call,
in a turn of the event loop. A turn that wrote to every stream would fall behind on both.
"""

import asyncio
from collections import deque

_WRITES_A_TURN = 16
# After this many full turns in a row it rests, which leaves the worker threads some time.
_BUSY_TURNS = 4
_REST_SECONDS = 0.001
# Short turns let a burst of new calls in. This bounds how long a steady flow of them holds up the writes.
_RESTS_FOR_CALLS = 8
_CALL_REST_SECONDS = 0.005


class Pacer:
    """Streams take turns, and each joins the tokens that come while it waits. When idle, it adds no delay."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._room = _WRITES_A_TURN
        self._held: deque[asyncio.Event] = deque()
        self._called = False

    def note_call(self) -> None:
        """More calls may be waiting behind a new one."""
        self._called = bool(self._held)

    def wake(self, writer: asyncio.Event) -> None:
        if not self._room:
            self._held.append(writer)
            return
        writer.set()
        if self._room == _WRITES_A_TURN:
            self._loop.call_soon(self._turn, 1)
        self._room -= 1

    def _turn(self, busy_turns: int, rests: int = 0) -> None:
        called, self._called = self._called, False
        if not self._held:
            self._room = _WRITES_A_TURN
        elif called and rests < _RESTS_FOR_CALLS:
            self._loop.call_later(_CALL_REST_SECONDS, self._turn, busy_turns, rests + 1)
        elif busy_turns == _BUSY_TURNS:
            self._loop.call_later(_REST_SECONDS, self._turn, 0, rests)
        else:
            for _ in range(min(_WRITES_A_TURN, len(self._held))):
                self._held.popleft().set()
            self._loop.call_soon(self._turn, busy_turns + 1)
