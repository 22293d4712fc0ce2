"""Compiles grammars, after trying each in a process that can be lost.

llguidance's own limits miss some grammars: a long chain of references overflows its stack, and some
regexes take minutes. Neither can be caught or interrupted inside a service.
"""

import contextlib
import marshal
import re
import signal
import subprocess
import sys
import weakref

import llguidance

from tokenloom.internal import grammar_trial_process
from tokenloom.internal.failures import RequestError

_Process = subprocess.Popen[bytes]
_CAUSES = {
    -signal.SIGPROF: "it takes too long to compile or to match",
    -signal.SIGABRT: "it needs too much memory",
    **dict.fromkeys([-signal.SIGSEGV, -signal.SIGBUS], "its rules or references are nested too deeply"),
}
_QUOTED = re.compile(r" *\d+ \||[ |^]*$|<non-verbose")


def refusal(problem: str) -> RequestError:
    return RequestError("BAD_CONSTRAINT", f"constraint can't be used: {problem}", field="constraint")


def matcher_refusal(matcher: llguidance.LLMatcher) -> RequestError:
    """Without the lines of the grammar that llguidance quotes, most of which the caller didn't write."""
    lines = matcher.get_error().replace("NoExtensionBias", "no text fits it").splitlines()
    problem = " ".join(line.strip()[:300] for line in lines if not _QUOTED.match(line))
    return refusal(problem[:1000])


class Trials:
    """Thread-safe. A process ends when its input closes, so none outlives the service."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces
        self._tokenizer = grammar_trial_process.new_tokenizer(pieces)
        self._idle: list[_Process] = []
        weakref.finalize(self, _end_all, self._idle)

    def compile(self, grammar: str) -> llguidance.LLMatcher:
        """Raises BAD_CONSTRAINT if the grammar is broken or too costly, and OSError if it can't be tried."""
        self._try(grammar)
        matcher = grammar_trial_process.new_matcher(self._tokenizer, grammar)
        if matcher.is_error():
            raise matcher_refusal(matcher)
        return matcher

    def _try(self, grammar: str) -> None:
        process, table = self._idle_process(), b""
        if process is None:
            command = [sys.executable, "-P", grammar_trial_process.__file__]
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
