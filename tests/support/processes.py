"""Real `tokenloom` processes on loopback ports."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenloom.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc

TOKENLOOM = [sys.executable, "-m", "tokenloom_cli"]
# A first start compiles the CPU kernels.
START_SECONDS = 240


def free_port():
    """Below the ports that the system hands out, or another test's connection could take it first."""
    while True:
        port = 10_000 + secrets.randbelow(20_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition, seconds=30):
    """Polls until the condition is truthy, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


class Service:
    """`tokenloom COMMAND --model MODEL --port PORT FLAGS...`, which is ended on leaving a `with` block."""

    def __init__(self, command, model, *flags, port=None, env=None, program=TOKENLOOM):
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        descriptor, path = tempfile.mkstemp(suffix=".log")
        self._log = Path(path)
        os.close(descriptor)
        arguments = [command, *map(str, ["--model", model, "--port", self.port, *flags])]
        self.process = self._start(program, arguments, env)
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 100),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        self.channel = grpc.insecure_channel(self.address, options)
        self.inference = inference_pb2_grpc.InferenceServiceStub(self.channel)
        self.admin = admin_pb2_grpc.AdminServiceStub(self.channel)

    def _start(self, program, arguments, env):
        with self._log.open("ab") as log:
            return subprocess.Popen(
                [*program, *arguments], stdout=log, stderr=log, env=os.environ | (env or {})
            )

    @property
    def log(self):
        return self._log.read_text()

    def health(self):
        """The status's name, or None if nothing answers."""
        try:
            answer = health_pb2_grpc.HealthStub(self.channel).Check(
                health_pb2.HealthCheckRequest(), timeout=5
            )
        except grpc.RpcError:
            return None
        return health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status)

    def wait_ready(self):
        wait_until(lambda: self.process.poll() is not None or self.health() == "SERVING", START_SECONDS)
        assert self.process.poll() is None, self.log
        return self

    def stats(self):
        return self.admin.GetStats(admin_pb2.GetStatsRequest(), timeout=30).executors[0]

    def peak_memory(self):
        """Of `up`'s children, in bytes by command. Linux only."""
        peaks = {}
        for child in psutil.Process(self.process.pid).children():
            status = Path(f"/proc/{child.pid}/status").read_text()
            kibibytes = int(status.partition("VmHWM:")[2].split()[0])
            peaks["executor" if "executor" in child.cmdline() else "frontend"] = kibibytes * 1024
        return peaks

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()
        if self.process.poll() is None:
            family = [parent := psutil.Process(self.process.pid), *parent.children(recursive=True)]
            self.process.terminate()
            for survivor in psutil.wait_procs(family, timeout=30)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    survivor.kill()
            self.process.wait()
        self._log.unlink()


@contextlib.contextmanager
def stack(model, *flags):
    """Both services under `tokenloom up`, ready."""
    with Service("up", model, *flags) as service:
        yield service.wait_ready()
