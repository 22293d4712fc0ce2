"""Compiles grammars and caches them, after trying each in a process that can be lost.

llguidance's own limits miss some grammars: a long chain of references overflows its stack, and some
regexes take minutes. Neither can be caught or interrupted inside a service.
"""

import contextlib
import marshal
import re
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from subprocess import DEVNULL, PIPE, Popen

from llguidance import LLTokenizer

from tokenloom_common import grammar_trial
from tokenloom_common.failures import RequestError
from tokenloom_common.grammar_matcher import CompiledGrammar
from tokenloom_common.grammar_queue import TenantQueue

# llguidance's mark of a special token. No UTF-8 text has this byte, so no text can spell one.
SPECIAL_MARK = b"\xff"
_CACHED_GRAMMARS = 128
# A compiled grammar takes some tens of bytes for each character of its source.
_CACHED_CHARS = 4_000_000
_queue = TenantQueue()
_CAUSES = {
    -signal.SIGPROF: "it takes too long to compile or to match",
    -signal.SIGABRT: "it needs too much memory",
    **dict.fromkeys([-signal.SIGSEGV, -signal.SIGBUS], "its rules or references are nested too deeply"),
}
_QUOTED = re.compile(r" *\d+ \||[ |^]*$|<non-verbose")


def refusal(problem: str) -> RequestError:
    return RequestError("BAD_CONSTRAINT", f"constraint can't be used: {problem}", field="constraint")


def matcher_refusal(error: str) -> RequestError:
    """Without the lines of the grammar that llguidance quotes, most of which the caller didn't write."""
    lines = error.replace("NoExtensionBias", "no text fits it").splitlines()
    problem = " ".join(line.strip()[:300] for line in lines if not _QUOTED.match(line))
    return refusal(problem[:1000])


@dataclass(eq=False)
class _Compilation:
    grammar: str
    waiting: set[Future[CompiledGrammar]] = field(default_factory=set)
    # Those in whose queues it stands. It starts when the first of them gets to it.
    tenants: set[str] = field(default_factory=set)
    started: bool = False
    trial: Popen[bytes] | None = None
    # Done, or abandoned by all who waited.
    ended: bool = False


class GrammarCompiler:
    """Thread-safe. It costs nothing until the first grammar, when it calls `pieces` for each id's bytes."""

    def __init__(self, pieces: Callable[[], list[bytes]]) -> None:
        self._pieces = pieces
        self._tokenizer: LLTokenizer | None = None
        self._lock, self._tokenizer_lock = threading.Lock(), threading.Lock()
        self._pending: dict[str, _Compilation] = {}
        # The most recently used comes last. Refusals stay too, since the costliest grammars are among them.
        self._cache: dict[str, CompiledGrammar | RequestError] = {}
        # Trial processes exit when their input closes, so none outlives the service.
        self._idle: list[Popen[bytes]] = []
        weakref.finalize(self, _end_all, self._idle)

    def submit(self, grammar: str, tenant: str) -> Future[CompiledGrammar]:
        """Requests for one grammar share the work, which stops when all their futures are cancelled.

        The future fails with BAD_CONSTRAINT if the grammar is broken or too costly.
        """
        future: Future[CompiledGrammar] = Future()
        with self._lock:
            if (outcome := self._cache.pop(grammar, None)) is not None:
                self._cache[grammar] = outcome
                _deliver(outcome, future)
                return future
            compilation = self._pending.setdefault(grammar, _Compilation(grammar))
            compilation.waiting.add(future)
            if tenant not in compilation.tenants:
                compilation.tenants.add(tenant)
                _queue.put(tenant, partial(self._run, compilation))
        future.add_done_callback(partial(self._stop_waiting, compilation))
        return future

    def _stop_waiting(self, compilation: _Compilation, future: Future[CompiledGrammar]) -> None:
        with self._lock:
            compilation.waiting.discard(future)
            if future.cancelled() and not compilation.waiting and not compilation.ended:
                compilation.ended = True
                del self._pending[compilation.grammar]
                if compilation.trial:
                    compilation.trial.kill()

    def _run(self, compilation: _Compilation) -> None:
        with self._lock:
            if compilation.started or compilation.ended:
                return
            compilation.started = True
        outcome: CompiledGrammar | RequestError
        try:
            outcome = self._compile(compilation)
        except RequestError as error:
            outcome = error.with_traceback(None)
        except Exception as error:
            outcome = RequestError("OVERLOADED", f"constraint wasn't compiled: {error}")
        with self._lock:
            if not compilation.ended:
                compilation.ended = True
                del self._pending[compilation.grammar]
            # An overload is no fault of the grammar's, so the next request tries again.
            if not isinstance(outcome, RequestError) or outcome.reason != "OVERLOADED":
                cache = self._cache
                cache[compilation.grammar] = outcome
                while len(cache) > _CACHED_GRAMMARS or sum(map(len, cache)) > _CACHED_CHARS:
                    del cache[next(iter(cache))]
            waiting = list(compilation.waiting)
        for future in waiting:
            _deliver(outcome, future)

    def _compile(self, compilation: _Compilation) -> CompiledGrammar:
        with self._tokenizer_lock:
            self._tokenizer = self._tokenizer or grammar_trial.new_tokenizer(self._pieces())
        self._try(compilation)
        compiled = CompiledGrammar(self._tokenizer, compilation.grammar)
        if compiled.at_start.is_error():
            raise matcher_refusal(compiled.at_start.get_error())
        return compiled

    def _try(self, compilation: _Compilation) -> None:
        process, table = self._idle_process(), b""
        if process is None:
            command = [sys.executable, "-P", grammar_trial.__file__]
            process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True)
            table = marshal.dumps(self._pieces())
        assert process.stdin and process.stdout
        with self._lock:
            compilation.trial = process
            if compilation.ended:
                process.kill()
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(table + marshal.dumps(compilation.grammar))
            process.stdin.flush()
        survived = process.stdout.read(1)
        with self._lock:
            compilation.trial = None
        if not survived or compilation.ended:
            process.communicate()
            if process.returncode in _CAUSES:
                raise refusal(f"it is too costly: {_CAUSES[process.returncode]}")
            raise ChildProcessError(f"the process that tries it ended with status {process.returncode}")
        # Each process holds a copy of the token table, so only one stays after a burst.
        if self._idle:
            process.communicate()
        else:
            self._idle.append(process)

    def _idle_process(self) -> Popen[bytes] | None:
        with contextlib.suppress(IndexError):
            process = self._idle.pop()
            if process.poll() is None:
                return process
            process.communicate()
        return None


def _deliver(outcome: CompiledGrammar | RequestError, future: Future[CompiledGrammar]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    if isinstance(outcome, RequestError):
        # A copy, since an exception's traceback grows each time that it is raised.
        future.set_exception(RequestError.from_failure(outcome.to_failure()))
    else:
        future.set_result(outcome)


def _end_all(processes: list[Popen[bytes]]) -> None:
    for process in processes:
        process.kill()
        process.communicate()
