"""The program that `tokenloom up` runs for each service. It reports to `up` over its standard input."""

import contextlib
import os
import signal
import sys

from tokenloom_common.children import attach_to_parent
from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ExecutorSettings, FrontendSettings

READY = "ready"


def exit_on_signals() -> None:
    """Covers the seconds of importing before a service sets its own handlers, with nothing yet to drain."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    # Nor is there anything to reload. A child inherits this, and so survives one from its first moment.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _report(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(0, f"{' '.join(line.split())}\n".encode(errors="backslashreplace"))


if __name__ == "__main__":
    exit_on_signals()
    command, fields = attach_to_parent()
    try:
        if command == "frontend":
            from tokenloom_frontend import main as frontend

            frontend.serve(FrontendSettings(**fields))
        else:
            from tokenloom_executor import main as executor

            executor.serve(ExecutorSettings(**fields), on_ready=lambda: _report(READY))
    except StartupError as error:
        # `up` prints it, so that a failure which both services meet is printed once.
        _report(str(error))
        sys.exit(1)
