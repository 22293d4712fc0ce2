"""The frontend process: starts, serves, and drains."""

import asyncio
import ctypes
import gc
import signal
import sys
from collections.abc import Awaitable, Callable
from functools import partial

import grpc
import structlog
import uvloop

from tokenloom_common.failures import StartupError
from tokenloom_common.logs import configure_logs
from tokenloom_common.reloads import reload_files
from tokenloom_common.settings import FrontendSettings
from tokenloom_common.tls import ExecutorCertificates, ServerCertificates
from tokenloom_common.tracing import configure_tracing
from tokenloom_common.transport import listen
from tokenloom_frontend.core.catalog import Catalog
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.core.metrics import Metrics
from tokenloom_frontend.executors.dialer import Dialer
from tokenloom_frontend.grpc.server import SERVER_OPTIONS, add_services
from tokenloom_frontend.grpc.session_reads import SessionReads
from tokenloom_frontend.grpc.standard import Health, add_reflection

# For the last messages and statuses to leave.
_STOP_SECONDS = 2.0
# The event loop gives up the GIL at every write, and waits this long to get it back from a busy worker.
_SWITCH_SECONDS = 0.0002
# glibc would keep freed blocks of up to 32 MiB in each thread's heap, and a burst's memory with them.
_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES = -3, 1 << 20

log = structlog.get_logger()


def serve(settings: FrontendSettings) -> None:
    """Returns after SIGTERM or Ctrl-C, once open calls have ended."""
    configure_logs("frontend", settings)
    configure_tracing("frontend", settings)
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
    sys.setswitchinterval(_SWITCH_SECONDS)
    # Or every full collection would walk all imported modules, with every stream waiting.
    gc.freeze()
    try:
        uvloop.run(_serve(settings))
    except ExceptionGroup as group:
        cause: BaseException = group
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        raise cause if isinstance(cause, StartupError) else group from None


async def _serve(settings: FrontendSettings) -> None:
    changed, stop, hurry = asyncio.Event(), asyncio.Event(), asyncio.Event()
    certificates, executor_certificates = ServerCertificates(settings), ExecutorCertificates(settings)
    catalog = Catalog(settings, changed.set)
    metrics = Metrics(catalog)
    gate = Gate(settings, metrics)
    health = Health(catalog, gate)
    await health.update()

    server = grpc.aio.server(options=SERVER_OPTIONS)
    session_reads = SessionReads()
    add_services(server, catalog, gate, session_reads)
    health.add_to(server)
    add_reflection(server, gate)
    address = listen(server, settings, certificates, has_tokens=settings.auth_file is not None)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(
        signal.SIGHUP, reload_files, gate.reload, certificates.reload, executor_certificates.reload
    )
    await server.start()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, lambda: (hurry if stop.is_set() else stop).set())

    stops: list[Callable[[float], Awaitable[None]]] = [server.stop]
    try:
        if settings.http_port is not None:
            # Here, so that a frontend without it starts sooner.
            from tokenloom_frontend.http.server import HttpServer

            http = HttpServer(settings, catalog, gate)
            await http.start(settings.http_port, certificates.context)
            stops.append(http.stop)
            gc.freeze()
        if settings.metrics_port is not None:
            metrics.serve(settings.host, settings.metrics_port)
        log.info("listening", address=address)
        async with asyncio.TaskGroup() as tasks:
            duties = [health.follow(changed), gate.watch_readers(), catalog.watch_start()]
            make_dialer = partial(Dialer, certificates=executor_certificates)
            duties += [model.run(make_dialer) for model in catalog]
            if sys.platform == "linux":
                duties.append(session_reads.watch(lambda: sum(bool(model.pool.peers) for model in catalog)))
            running = [tasks.create_task(duty) for duty in duties]
            await stop.wait()
            gate.draining = True
            await health.update()
            log.info("draining")
            await gate.drain(hurry)
            await asyncio.gather(*(stop_door(_STOP_SECONDS) for stop_door in stops))
            for task in running:
                task.cancel()
    finally:
        await server.stop(None)
    log.info("stopped")
