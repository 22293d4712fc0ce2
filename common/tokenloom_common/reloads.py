"""What SIGHUP does."""

from collections.abc import Callable

import structlog

from tokenloom_common.failures import StartupError

log = structlog.get_logger()


def reload_files(*reloads: Callable[[], None]) -> None:
    """Each reads its files again, or raises StartupError and keeps what it had. None stops another."""
    failures = 0
    for reload in reloads:
        try:
            reload()
        except StartupError as error:
            failures += 1
            log.error("a file could not be reloaded, so the old one stays in use", cause=str(error))
    log.info("reloaded", failures=failures)
