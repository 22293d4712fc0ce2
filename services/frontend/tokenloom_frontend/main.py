"""The frontend process: starts, serves, and drains."""

import asyncio
import gc
import signal
import sys

import grpc
import structlog
import uvloop
from grpc_health.v1 import health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2_grpc

from tokenloom_common.failures import StartupError
from tokenloom_common.field_checks import MAX_MESSAGE_BYTES
from tokenloom_common.logs import configure_logs
from tokenloom_common.settings import FrontendSettings
from tokenloom_common.tls import executor_credentials
from tokenloom_common.tracing import configure_tracing
from tokenloom_common.transport import listen, server_options
from tokenloom_frontend.core.catalog import Catalog
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.core.metrics import Metrics
from tokenloom_frontend.grpc.server import add_services
from tokenloom_frontend.grpc.standard import Health, Reflection

# For the last messages and statuses to leave.
_STOP_SECONDS = 2.0
# The event loop gives up the GIL at every write, and waits this long to get it back from a busy worker.
_SWITCH_SECONDS = 0.0002

log = structlog.get_logger()


def serve(settings: FrontendSettings) -> None:
    """Returns after SIGTERM or Ctrl-C, once open calls have ended."""
    configure_logs("frontend", settings)
    configure_tracing("frontend", settings)
    # A bad file is reported now, not after a download.
    executor_credentials(settings)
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
    catalog = Catalog(settings, changed.set)
    metrics = Metrics(catalog)
    gate = Gate(settings, metrics)
    health = Health(catalog, gate)
    await health.update()

    server = grpc.aio.server(options=server_options(MAX_MESSAGE_BYTES))
    add_services(server, catalog, gate)
    health_pb2_grpc.add_HealthServicer_to_server(health, server)
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(Reflection(gate), server)
    address = listen(server, settings, has_tokens=settings.auth_file is not None)
    await server.start()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, lambda: (hurry if stop.is_set() else stop).set())

    try:
        if settings.metrics_port is not None:
            metrics.serve(settings.host, settings.metrics_port)
        log.info("listening", address=address)
        async with asyncio.TaskGroup() as tasks:
            duties = [health.follow(changed), gate.watch_readers(), catalog.watch_start()]
            duties += [model.run() for model in catalog]
            running = [tasks.create_task(duty) for duty in duties]
            await stop.wait()
            gate.draining = True
            await health.update()
            log.info("draining")
            await gate.drain(hurry)
            await server.stop(_STOP_SECONDS)
            for task in running:
                task.cancel()
    finally:
        await server.stop(None)
    log.info("stopped")
