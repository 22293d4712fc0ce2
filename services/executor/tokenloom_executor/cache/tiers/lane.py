"""Threads that call a store, so that no caller has to wait for it or meet its errors."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

# The longest rest, as a multiple of the first.
_MOST_RESTS = 32

T = TypeVar("T")


@dataclass(eq=False)
class _Operation:
    work: Callable[[], Any]
    seconds: float
    finished: Callable[[], None]
    answer: Future[Any] = field(default_factory=Future)
    # Until a thread takes it up: when it stops waiting for one.
    start_by: float = float("inf")
    # Set when a thread takes it up.
    deadline: float = float("inf")
    late: bool = False

    def settle(self, result: object) -> None:
        # The first to come, of its result and its deadline, is the answer.
        with suppress(InvalidStateError):
            self.answer.set_result(result)


class StoreLane:
    """After an error or a missed deadline it is *down*, and answers None until a ping gets through."""

    def __init__(
        self,
        name: str,
        threads: int,
        ping: Callable[[], None],
        report: Callable[[str], None],
        rest_seconds: float = 1.0,
    ) -> None:
        """After a fault it rests before it pings, and twice as long if the work after a ping fails too."""
        self.up = True
        self._ping, self._report, self._rest_seconds = ping, report, rest_seconds
        self._queue: queue.SimpleQueue[_Operation] = queue.SimpleQueue()
        self._lock = threading.Lock()
        # Those that are queued or running, answered or not.
        self._open: set[_Operation] = set()
        self._rest_until, self._rests = 0.0, 0
        # Daemons, since a hung file system must not keep the process from exiting.
        for _ in range(threads):
            threading.Thread(target=self._serve, name=f"kv-{name}", daemon=True).start()

    @property
    def idle(self) -> bool:
        return not self._open

    def run(
        self,
        work: Callable[[], T],
        seconds: float,
        finished: Callable[[], None] = lambda: None,
        even_if_down: bool = False,
        queue_seconds: float = float("inf"),
    ) -> "Future[T | None]":
        """`work` may outlast its answer. `finished` is called once it has let go of its buffers.

        It has `seconds` from when it starts, and is dropped if it hasn't started in `queue_seconds`.
        """
        operation = _Operation(work, seconds, finished, start_by=time.monotonic() + queue_seconds)
        with self._lock:
            if accepted := self.up or (even_if_down and not self._stuck):
                self._enqueue(operation)
        if not accepted:
            operation.settle(None)
            finished()
        return operation.answer

    def watch(self, ping_seconds: float) -> None:
        """Keeps the deadlines. Call it a few times a second."""
        now = time.monotonic()
        with self._lock:
            late = next((each for each in self._open if each.deadline < now), None)
            dropped = [each for each in self._open if each.start_by < now and not each.answer.done()]
            if not (self.up or self._open) and now > self._rest_until:
                self._enqueue(_Operation(self._recover, ping_seconds, lambda: None))
        if late is not None:
            late.late = True
            self._fail(late, f"no answer in {late.seconds:g} seconds")
        # The store does answer, so the lane stays up and takes what it can.
        for operation in dropped:
            self._report("it answers more slowly than requests arrive")
            operation.settle(None)

    def serve_one(self) -> None:
        operation = self._queue.get()
        operation.start_by = float("inf")
        if not operation.answer.done():
            operation.deadline = time.monotonic() + operation.seconds
            try:
                result = operation.work()
            except Exception as error:
                self._fail(operation, f"{type(error).__name__}: {error}")
            else:
                operation.deadline = float("inf")
                if self.up and operation.work != self._recover:
                    self._rests = 0
                operation.settle(result)
        operation.finished()
        with self._lock:
            self._open.discard(operation)

    @property
    def _stuck(self) -> bool:
        return any(operation.late for operation in self._open)

    def _enqueue(self, operation: _Operation) -> None:
        self._open.add(operation)
        self._queue.put(operation)

    def _recover(self) -> None:
        self._ping()
        with self._lock:
            self.up = not self._stuck

    def _fail(self, culprit: _Operation, cause: str) -> None:
        with self._lock:
            if self.up:
                self._rests = min(2 * self._rests or 1, _MOST_RESTS)
            self.up, self._rest_until = False, time.monotonic() + self._rests * self._rest_seconds
            culprit.deadline, waiting = float("inf"), list(self._open)
        if not culprit.answer.done():
            self._report(cause)
        for operation in waiting:
            operation.settle(None)

    def _serve(self) -> None:
        while True:
            self.serve_one()
