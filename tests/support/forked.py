"""Both services as real processes, forked from one that has done their seconds of importing."""

import contextlib
import multiprocessing
import os

from tests.support.processes import Service
from tokenloom_cli.main import main

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.support.preloaded"])


class _Process(_SERVER.Process):
    """As much of Popen as Service uses."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


def _run(arguments, log):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    main(arguments)


class ForkedService(Service):
    def _start(self, program, arguments, env):
        process = _Process(target=_run, args=(arguments, self._log))
        process.start()
        return process


@contextlib.contextmanager
def forked_stack(model, *executor_flags):
    with (
        ForkedService("executor", model, *executor_flags) as executor,
        ForkedService("frontend", model, "--executor", executor.wait_ready().address) as frontend,
    ):
        yield frontend.wait_ready()
