"""`tokenloom up`: starts both services, restarts a dead executor, and stops them in order."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import structlog

from tokenloom_cli import child
from tokenloom_common.children import start_child
from tokenloom_common.failures import StartupError
from tokenloom_common.hub import HubCommit
from tokenloom_common.logs import configure_logs
from tokenloom_common.model_files import locate
from tokenloom_common.ports import check_port
from tokenloom_common.settings import ExecutorSettings, FrontendSettings, ServiceSettings

LOOPBACK = "127.0.0.1"
# The pause before each restart in a row. After the last, `up` gives up.
RESTART_PAUSES_SECONDS = (0.0, 0.25, 0.5, 1.0, 2.0)
# An executor that served this long resets the count of restarts.
HEALTHY_SECONDS = 60.0
# What a service gets to exit, after any draining.
EXIT_SECONDS = 10.0

log = structlog.get_logger()


def supervise(frontend: FrontendSettings, executor: ExecutorSettings) -> None:
    """Returns after SIGTERM or Ctrl-C. Raises StartupError if a service can't be kept running."""
    configure_logs("up", frontend)
    # Before anything downloads a model.
    public_ports = [port for port in (frontend.port, frontend.http_port, frontend.metrics_port) if port]
    for port in public_ports:
        check_port(frontend.host, port)
    # Once, so that both services and every restarted executor get the same commit.
    if isinstance(source := locate(frontend.model, frontend.revision), HubCommit):
        log.info("model found", model=frontend.model, commit=source.commit)
        frontend, executor = (
            replace(frontend, revision=source.commit),
            replace(executor, revision=source.commit),
        )
    with _private_port(other_than=public_ports) as port:
        frontend = replace(frontend, executor=(f"{LOOPBACK}:{port}",))
        asyncio.run(_run(frontend, replace(executor, host=LOOPBACK, port=port)))


@contextlib.contextmanager
def _private_port(other_than: list[int]) -> Iterator[int]:
    """A free loopback port, kept from other programs while the executor starts or restarts."""
    with contextlib.ExitStack() as holders:
        port = other_than[0]
        while port in other_than:
            holder = holders.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((LOOPBACK, 0))
            port = holder.getsockname()[1]
        # Only Linux lets a server listen on a port that an idle socket holds.
        if sys.platform != "linux":
            holders.close()
        yield port


class _Service:
    def __init__(self, command: str, settings: ServiceSettings) -> None:
        self.ready_at: float | None = None
        self._command = command
        self._process, reports = start_child(child.__name__, command, asdict(settings))
        # Its result says why the process ended.
        self.ended = asyncio.create_task(asyncio.to_thread(self._follow, reports))

    def reload(self) -> None:
        self._process.send_signal(signal.SIGHUP)

    async def stop(self, seconds: float, hurry: asyncio.Future[None]) -> None:
        """Asks it to exit, and after `seconds` kills it with anything that it started."""
        self._process.terminate()
        if seconds and not await _first_of(self.ended, hurry, timeout=seconds):
            log.warning("killing a service that did not stop in time", command=self._command)
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        await self.ended

    def _follow(self, reports: socket.socket) -> str:
        with reports, reports.makefile(encoding="utf-8") as lines:
            if (line := lines.readline().strip()) == child.READY:
                self.ready_at, line = time.monotonic(), lines.readline().strip()
            status = self._process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return line or f"the {self._command} {how}"


async def _run(frontend_settings: FrontendSettings, settings: ExecutorSettings) -> None:
    loop = asyncio.get_running_loop()
    stop, hurry = loop.create_future(), loop.create_future()
    for number in (signal.SIGINT, signal.SIGTERM):
        # A second signal cuts the wait short.
        loop.add_signal_handler(number, lambda: hurry.cancel() if stop.done() else stop.cancel())
    executor, frontend, restarts = _Service("executor", settings), _Service("frontend", frontend_settings), 0

    def reload() -> None:
        frontend.reload()
        executor.reload()

    loop.add_signal_handler(signal.SIGHUP, reload)
    try:
        while not await _first_of(stop, frontend.ended, executor.ended) & {stop, frontend.ended}:
            cause = executor.ended.result()
            if executor.ready_at is None and restarts == 0:
                raise StartupError(cause)
            if executor.ready_at is not None and time.monotonic() - executor.ready_at >= HEALTHY_SECONDS:
                restarts = 0
            if restarts == len(RESTART_PAUSES_SECONDS):
                raise StartupError(f"giving up after {restarts} restarts in a row: {cause}")
            log.warning("restarting the executor", cause=cause)
            if not await _first_of(stop, frontend.ended, timeout=RESTART_PAUSES_SECONDS[restarts]):
                executor, restarts = _Service("executor", settings), restarts + 1
        if not stop.done():
            raise StartupError(frontend.ended.result())
    finally:
        # The frontend goes first, since its open calls need the executor to finish.
        await frontend.stop(settings.drain_seconds + EXIT_SECONDS, hurry)
        # An executor that is still loading has no work to finish, and may ignore a signal for minutes.
        await executor.stop(EXIT_SECONDS if executor.ready_at else 0, hurry)


async def _first_of(*futures: asyncio.Future[Any], timeout: float | None = None) -> set[asyncio.Future[Any]]:
    return (await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED))[0]
