"""`tokenloom up`: starts both services, restarts a dead executor, and stops them in order."""

import contextlib
import dataclasses
import queue
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator

import structlog

from tokenloom.internal.executor_settings import ExecutorSettings
from tokenloom.internal.frontend_settings import FrontendSettings
from tokenloom.internal.logs import configure_logs
from tokenloom.internal.startup import StartupError
from tokenloom.internal.transport import check_port, join_address
from tokenloom_cli.child import Child

LOOPBACK = "127.0.0.1"
# The pause before each restart in a row. After the last, `up` gives up.
RESTART_PAUSES_SECONDS = (0.0, 0.25, 0.5, 1.0, 2.0)
# An executor that served this long ends the row.
STEADY_SECONDS = 60.0
# What a service gets to exit, after any draining.
EXIT_SECONDS = 10.0

log = structlog.get_logger()


def supervise(frontend: FrontendSettings, executor: ExecutorSettings) -> None:
    """Returns after SIGTERM or Ctrl-C. Raises StartupError if a service can't be kept running."""
    configure_logs("up", frontend)
    # Before anything downloads a model.
    check_port(frontend.host, frontend.port)
    with _private_port(other_than=frontend.port) as port:
        _Supervisor(
            dataclasses.replace(frontend, executor=(join_address(LOOPBACK, port),)),
            dataclasses.replace(executor, host=LOOPBACK, port=port),
        ).run()


@contextlib.contextmanager
def _private_port(other_than: int) -> Iterator[int]:
    """A free loopback port, kept from other programs while the executor starts or restarts."""
    with contextlib.ExitStack() as holders:
        port = other_than
        while port == other_than:
            holder = holders.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((LOOPBACK, 0))
            port = holder.getsockname()[1]
        # Only Linux lets a server listen on a port that an idle socket holds.
        if sys.platform != "linux":
            holders.close()
        yield port


class _Supervisor:
    def __init__(self, frontend: FrontendSettings, executor: ExecutorSettings) -> None:
        self._drain_seconds = frontend.drain_seconds
        self._executor_settings = executor
        # Unlike an Event, a SimpleQueue may be used in a signal handler.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._signals = 0
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        self._executor = self._start_executor()
        self._frontend = Child("frontend", frontend, self._wake)

    def run(self) -> None:
        try:
            self._keep_running()
        finally:
            # The frontend goes first: its open calls need the executor to finish.
            self._stop(self._frontend, self._drain_seconds + EXIT_SECONDS)
            if self._executor.ready_at is not None:
                self._stop(self._executor, EXIT_SECONDS)
            # One that is still loading has no work to finish, and may be deaf for minutes.
            self._executor.kill()

    def _keep_running(self) -> None:
        restarts = 0
        while True:
            self._wait(lambda: self._should_end() or self._executor.ended.is_set())
            if self._should_end():
                break
            dead = self._executor
            if dead.ready_at is None and restarts == 0:
                raise StartupError(dead.failure)
            if dead.ready_at is not None and time.monotonic() - dead.ready_at >= STEADY_SECONDS:
                restarts = 0
            if restarts == len(RESTART_PAUSES_SECONDS):
                raise StartupError(f"giving up after {restarts} restarts in a row: {dead.failure}")
            log.warning("restarting the executor", cause=dead.failure)
            if self._wait(self._should_end, RESTART_PAUSES_SECONDS[restarts]):
                break
            restarts += 1
            self._executor = self._start_executor()
        if not self._signals:
            raise StartupError(self._frontend.failure)

    def _should_end(self) -> bool:
        return self._signals > 0 or self._frontend.ended.is_set()

    def _start_executor(self) -> Child:
        settings = self._executor_settings
        child = Child("executor", settings, self._wake)
        child.watch_health(settings.host, settings.port)
        return child

    def _stop(self, child: Child, seconds: float) -> None:
        """A second Ctrl-C cuts the wait short."""
        child.process.terminate()
        if not self._wait(lambda: child.ended.is_set() or self._signals > 1, seconds):
            log.warning("killing a service that did not stop in time", command=child.command)
        child.kill()

    def _wait(self, condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return False
            # Bounded, because a signal that another thread receives doesn't wake this one.
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=min(remaining, 0.5))
        return True

    def _wake(self) -> None:
        self._wakeups.put(None)

    def _on_signal(self, *_: object) -> None:
        self._signals += 1
        self._wake()
