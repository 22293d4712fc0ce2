"""A child's end of its socket to `tokenloom up`.

The kernel closes the other end however `up` dies, SIGKILL included, and the child then exits.
A startup failure goes back over it too, so that one that both children meet is printed once.
"""

import contextlib
import os
import socket
import threading

VARIABLE = "_TOKENLOOM_LIFELINE_FD"
# Small enough for the socket's buffer, since `up` reads only after the child has exited.
MAX_REPORT_BYTES = 4096


def attach() -> socket.socket | None:
    """Ties this process to the `up` that started it, if one did."""
    descriptor = os.environ.pop(VARIABLE, None)
    if descriptor is None:
        return None
    supervisor = socket.socket(fileno=int(descriptor))
    supervisor.set_inheritable(False)
    threading.Thread(target=_exit_with, args=[supervisor], name="lifeline", daemon=True).start()
    return supervisor


def report(supervisor: socket.socket, line: str) -> None:
    with contextlib.suppress(OSError):
        supervisor.sendall(line.encode(errors="backslashreplace")[:MAX_REPORT_BYTES])


def _exit_with(supervisor: socket.socket) -> None:
    with contextlib.suppress(OSError):
        supervisor.recv(1)
    os._exit(1)
