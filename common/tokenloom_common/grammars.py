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
from concurrent.futures import Future, ThreadPoolExecutor
from subprocess import DEVNULL, PIPE, Popen

from llguidance import LLMatcher, LLTokenizer

from tokenloom_common import grammar_trial
from tokenloom_common.failures import RequestError

# llguidance's mark of a special token. No UTF-8 text has this byte, so no text can spell one.
SPECIAL_MARK = b"\xff"
_CACHED_GRAMMARS = 128
# A compiled grammar takes some tens of bytes for each character of its source.
_CACHED_CHARS = 4_000_000
# More than one, so that a slow grammar doesn't hold up the rest.
_threads = ThreadPoolExecutor(3, "grammar-compiler")
_CAUSES = {
    -signal.SIGPROF: "it takes too long to compile or to match",
    -signal.SIGABRT: "it needs too much memory",
    **dict.fromkeys([-signal.SIGSEGV, -signal.SIGBUS], "its rules or references are nested too deeply"),
}
_QUOTED = re.compile(r" *\d+ \||[ |^]*$|<non-verbose")


def refusal(problem: str) -> RequestError:
    return RequestError("BAD_CONSTRAINT", f"constraint can't be used: {problem}", field="constraint")


def matcher_refusal(matcher: LLMatcher) -> RequestError:
    """Without the lines of the grammar that llguidance quotes, most of which the caller didn't write."""
    lines = matcher.get_error().replace("NoExtensionBias", "no text fits it").splitlines()
    problem = " ".join(line.strip()[:300] for line in lines if not _QUOTED.match(line))
    return refusal(problem[:1000])


class GrammarCompiler:
    """Thread-safe. It costs nothing until the first grammar, when it calls `pieces` for each id's bytes."""

    def __init__(self, pieces: Callable[[], list[bytes]]) -> None:
        self._pieces = pieces
        self._tokenizer: LLTokenizer | None = None
        self._cache_lock, self._tokenizer_lock = threading.Lock(), threading.Lock()
        # The most recently used comes last. Refusals stay too, since the costliest grammars are among them.
        self._cache: dict[str, Future[LLMatcher]] = {}
        # Trial processes exit when their input closes, so none outlives the service.
        self._idle: list[Popen[bytes]] = []
        weakref.finalize(self, _end_all, self._idle)

    def submit(self, grammar: str) -> Future[LLMatcher]:
        """Requests for one grammar share the future, so read it only with `new_matcher`."""
        with self._cache_lock:
            cache = self._cache
            compiled = cache.pop(grammar, None) or _threads.submit(self._compile, grammar)
            cache[grammar] = compiled
            while len(cache) > _CACHED_GRAMMARS or sum(map(len, cache)) > _CACHED_CHARS:
                del cache[next(iter(cache))]
        return compiled

    def _compile(self, grammar: str) -> LLMatcher:
        try:
            with self._tokenizer_lock:
                self._tokenizer = self._tokenizer or grammar_trial.new_tokenizer(self._pieces())
            self._try(grammar)
            matcher = grammar_trial.start_matcher(self._tokenizer, grammar)
        except RequestError:
            raise
        except Exception as error:
            # This is no fault of the grammar's, so the next request tries again.
            with self._cache_lock:
                self._cache.pop(grammar, None)
            raise RequestError("OVERLOADED", f"constraint wasn't compiled: {error}") from error
        if matcher.is_error():
            raise matcher_refusal(matcher)
        return matcher

    def _try(self, grammar: str) -> None:
        process, table = self._idle_process(), b""
        if process is None:
            command = [sys.executable, "-P", grammar_trial.__file__]
            process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True)
            table = marshal.dumps(self._pieces())
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(table + marshal.dumps(grammar))
            process.stdin.flush()
        if not process.stdout.read(1):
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


def new_matcher(compiled: Future[LLMatcher]) -> LLMatcher:
    """Waits for the grammar. Raises BAD_CONSTRAINT if it is broken or too costly."""
    if isinstance(error := compiled.exception(), RequestError):
        # A copy, since an exception's traceback grows each time that it is raised.
        raise RequestError.from_failure(error.with_traceback(None).to_failure())
    return compiled.result().deep_copy()


def _end_all(processes: list[Popen[bytes]]) -> None:
    for process in processes:
        process.kill()
        process.communicate()
