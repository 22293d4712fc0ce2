"""Tries each new grammar in a process that can be lost.

llguidance's own limits miss some grammars: a long chain of references overflows its stack, and some
regexes take minutes. Neither can be caught or interrupted inside the executor.
"""

import contextlib
import marshal
import signal
import subprocess
import sys
import weakref

from tokenloom_executor.constraints import trial_process
from tokenloom_executor.constraints.constraint import refusal

_Process = subprocess.Popen[bytes]
_CAUSES = {
    -signal.SIGPROF: "it takes too long to compile or to match",
    -signal.SIGABRT: "it needs too much memory",
    **dict.fromkeys([-signal.SIGSEGV, -signal.SIGBUS], "its rules or references are nested too deeply"),
}


class Trials:
    """Thread-safe. A process ends when its input closes, so none outlives the executor."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces
        self._idle: list[_Process] = []
        weakref.finalize(self, _end_all, self._idle)

    def check(self, grammar: str) -> None:
        """Raises BAD_CONSTRAINT if the grammar is too costly. Whether it is valid is left open."""
        process, table = self._idle_process(), b""
        if process is None:
            command = [sys.executable, "-P", trial_process.__file__]
            pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=nowhere, start_new_session=True
            )
            table = marshal.dumps(self._pieces)
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(table + marshal.dumps(grammar))
            process.stdin.flush()
        if not process.stdout.read(1):
            process.communicate()
            if process.returncode in _CAUSES:
                raise refusal(f"it is too costly: {_CAUSES[process.returncode]}")
            raise ChildProcessError(f"the process that tries it ended with status {process.returncode}")
        # Each holds a copy of the table, so those that a burst needed don't stay.
        if self._idle:
            process.communicate()
        else:
            self._idle.append(process)

    def _idle_process(self) -> _Process | None:
        with contextlib.suppress(IndexError):
            process = self._idle.pop()
            if process.poll() is None:
                return process
            process.communicate()
        return None


def _end_all(processes: list[_Process]) -> None:
    for process in processes:
        process.kill()
        process.communicate()
