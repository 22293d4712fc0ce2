"""The executor process: bind, load, serve, and stop."""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tokenloom_common import executor_pb2_grpc, transport
from tokenloom_common.failures import RequestError
from tokenloom_common.logs import configure_logs
from tokenloom_common.reloads import reload_files
from tokenloom_common.settings import ExecutorSettings
from tokenloom_common.tls import ServerCertificates
from tokenloom_common.tracing import configure_tracing
from tokenloom_executor.cache.tiers.opening import open_store
from tokenloom_executor.engine import Engine
from tokenloom_executor.intake import Intake
from tokenloom_executor.running.interface import Runner
from tokenloom_executor.service import ExecutorService
from tokenloom_executor.tiering import attach_tiers

# Each open link and health watch holds one. They are only started as needed.
GRPC_THREADS = 1024
WATCH_SECONDS = 0.1
# How long an exit waits for the store to take the last pages.
LAST_WRITES_SECONDS = 3.0

log = structlog.get_logger()


def load_runner(settings: ExecutorSettings) -> Runner:
    # torch takes seconds to import, and a port in use should be reported before that. Collections
    # during the import would add a fifth, and find nothing.
    gc.disable()
    from tokenloom_executor import assembly
    from tokenloom_executor.parallel import ranks

    gc.freeze()
    gc.enable()
    return ranks.lead(settings) if settings.tensor_parallel > 1 else assembly.load_runner(settings)


def serve(
    settings: ExecutorSettings,
    build_runner: Callable[[ExecutorSettings], Runner] = load_runner,
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    configure_logs("executor", settings)
    # torchrun starts the same command for every rank.
    if settings.tensor_parallel > 1 and (rank := int(os.environ.get("RANK", 0))):
        from tokenloom_executor.parallel import ranks

        ranks.follow(settings, rank)
    configure_tracing("executor", settings)
    store = open_store(settings)
    service, checks = ExecutorService(settings.model), health.HealthServicer()
    checks.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
    options = transport.server_options(transport.MAX_LINK_MESSAGE_BYTES)
    server = grpc.server(ThreadPoolExecutor(GRPC_THREADS), options=options)
    executor_pb2_grpc.add_ExecutorServiceServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    certificates = ServerCertificates(settings)
    signal.signal(signal.SIGHUP, lambda *_: reload_files(certificates.reload))
    address = transport.listen(server, settings, certificates)
    server.start()
    try:
        engine = Engine(build_runner(settings), settings.policy)
        attach_tiers(engine, settings, store)
        intake = Intake(engine, settings)
        service.start(engine, intake)
        # Otherwise each full collection would walk torch's million objects in the middle of a step.
        gc.freeze()
        watch = _Watchdog(engine, settings.step_timeout_seconds, partial(_die, intake, checks, server))
        stop = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        on_ready()
        checks.set("", health_pb2.HealthCheckResponse.SERVING)
        limits = engine.runner.limits
        states = {"recurrent_states": limits.recurrent.states} if limits.recurrent else {}
        log.info(
            "ready", address=address, kv_pages=limits.pages, context_length=limits.context_length, **states
        )
        watch.until(stop.is_set)

        log.info("draining")
        checks.enter_graceful_shutdown()
        service.drain()
        # Work that crossed the announcement must be waited for too: once begun, it can't go to other weights.
        time.sleep(WATCH_SECONDS)
        deadline = time.monotonic() + settings.drain_seconds
        watch.until(lambda: time.monotonic() > deadline or not any(link.work for link in list(intake.links)))
        engine.stop()
        watch.until(lambda: not watch.thread.is_alive())
        for link in intake.links:
            link.hang_up()
        if tiers := engine.scheduler.cache.tiers:
            tiers.drain(LAST_WRITES_SECONDS)
    finally:
        server.stop(grace=0.5).wait()
    engine.runner.close()


def _die(intake: Intake, checks: Any, server: grpc.Server, error: RequestError | None) -> NoReturn:
    checks.enter_graceful_shutdown()
    for link in list(intake.links):
        link.hang_up(error)
    server.stop(grace=1).wait(2)
    # A normal exit would wait for the stuck thread's device.
    os._exit(1)


class _Watchdog:
    """Runs the engine on a thread of its own, and ends the process if that dies or hangs."""

    def __init__(self, engine: Engine, timeout: float, die: Callable[..., NoReturn]) -> None:
        self._engine, self._timeout, self._die, self._crashed = engine, timeout, die, False
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.thread.start()

    def until(self, done: Callable[[], bool]) -> None:
        # Adds up its sleeps and doesn't read the clock, so that a suspended process isn't taken to hang.
        turns, still_seconds = self._engine.turns, 0.0
        while not done():
            time.sleep(WATCH_SECONDS)
            still_seconds = still_seconds + WATCH_SECONDS if turns == self._engine.turns else 0.0
            turns = self._engine.turns
            if self._crashed:
                # No work is reported as failed, so the frontends resume it elsewhere.
                self._die(None)
            if still_seconds > self._timeout:
                message = f"a step has not returned in {self._timeout:g} seconds"
                log.error(message)
                self._die(RequestError("NO_PROGRESS", message))

    def _run(self) -> None:
        try:
            self._engine.run()
        except BaseException:
            log.exception("the engine can't go on")
            self._crashed = True
