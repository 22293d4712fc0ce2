"""Structured logs on standard error."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator

import structlog

from tokenloom_common.settings import ServiceSettings

# Between the lines that tell of a slow step.
PROGRESS_SECONDS = 5


def configure_logs(service: str, settings: ServiceSettings) -> None:
    """Both formats quote values, so a caller's request id can't forge a line."""

    def name_service(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
        return {**event, "service": service}

    renderer: structlog.typing.Processor = structlog.processors.JSONRenderer()
    if settings.log_format == "text":
        renderer = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(),
            repr_native_str=True,
            # The default formatter prints local variables, and those hold prompts.
            exception_formatter=structlog.dev.plain_traceback,
        )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            name_service,
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, settings.log_level.upper())),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )


@contextlib.contextmanager
def progress_lines(event: str, **fields: object) -> Iterator[None]:
    """Logs `event` now and then while the block runs, so that a slow start can be told from a dead one."""
    done, start = threading.Event(), time.monotonic()

    def report() -> None:
        while not done.wait(PROGRESS_SECONDS):
            structlog.get_logger().info(event, **fields, seconds=round(time.monotonic() - start))

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()
