"""Child processes that can't outlive their parent, however it dies."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from typing import Any


def start_child(module: str, name: str, arguments: object) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Runs `module` with a socket as its standard input. The child exits when the returned end closes."""
    ours, theirs = socket.socketpair()
    # -P keeps a file in the working directory from shadowing a module. `name` is for `ps`.
    command = [sys.executable, "-P", "-m", module, name, json.dumps(arguments)]
    with theirs:
        # Its own session keeps Ctrl-C from it, so that the parent can stop its children in order.
        return subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True), ours


def attach_to_parent() -> tuple[str, Any]:
    """In the child: returns the name and the arguments that it was started with."""

    def exit_with_parent() -> None:
        with contextlib.suppress(OSError):
            os.read(0, 1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    return sys.argv[1], json.loads(sys.argv[2])
