"""One service, run as a process of `tokenloom up`."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenloom.internal.settings import ServiceSettings
from tokenloom.internal.transport import join_address
from tokenloom_cli import flags, lifeline

_PROBE_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.enable_http_proxy", 0),
]


class Child:
    def __init__(self, command: str, settings: ServiceSettings, on_exit: Callable[[], None]) -> None:
        self.command = command
        self.ready_at: float | None = None
        # Set once the process has ended and `failure` says why.
        self.ended = threading.Event()
        self.failure = ""
        # The flags say everything. A variable such as TOKENLOOM_PORT may be meant for the other child.
        variables = {flags.variable_name(setting) for setting in dataclasses.fields(settings)}
        environment = {name: value for name, value in os.environ.items() if name not in variables}
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                # -P: a file in the working directory must not shadow a module.
                [sys.executable, "-P", "-m", "tokenloom_cli", command, *flags.arguments(settings)],
                stdin=subprocess.DEVNULL,
                env={**environment, lifeline.VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                # Ctrl-C goes to `up` alone, which stops its children in order.
                start_new_session=True,
            )
        threading.Thread(target=self._wait, args=[on_exit], daemon=True).start()

    def watch_health(self, host: str, port: int) -> None:
        """Sets `ready_at` when the service first says SERVING."""
        threading.Thread(target=self._watch, args=[join_address(host, port)], daemon=True).start()

    def kill(self) -> None:
        """Ends the process at once, with anything that it started."""
        if not self.ended.is_set():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.ended.wait()

    def _wait(self, on_exit: Callable[[], None]) -> None:
        status = self.process.wait()
        report = b""
        with self._lifeline, contextlib.suppress(OSError):
            report = self._lifeline.recv(lifeline.MAX_REPORT_BYTES, socket.MSG_DONTWAIT)
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self.failure = report.decode(errors="replace") or f"the {self.command} {how}"
        self.ended.set()
        on_exit()

    def _watch(self, address: str) -> None:
        with grpc.insecure_channel(address, _PROBE_OPTIONS) as channel:
            health = health_pb2_grpc.HealthStub(channel)
            while not self.ended.wait(0.02):
                with contextlib.suppress(grpc.RpcError):
                    for answer in health.Watch(health_pb2.HealthCheckRequest()):
                        if answer.status == health_pb2.HealthCheckResponse.SERVING:
                            self.ready_at = time.monotonic()
                            return
