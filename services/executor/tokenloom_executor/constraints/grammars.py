"""Compiles grammars away from the step loop, and keeps the latest."""

import hashlib
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import llguidance

from tokenloom.executor.v1 import executor_pb2
from tokenloom.internal.failures import RequestError
from tokenloom.internal.grammar_trial import Trials, refusal
from tokenloom_executor.constraints.constraint import Constraint
from tokenloom_executor.constraints.reasoning import Phase, ReasoningTags
from tokenloom_executor.constraints.token_table import TokenTable

_CACHED_GRAMMARS = 128
# A compiled grammar takes some tens of bytes for each character of its source.
_CACHED_CHARS = 4_000_000
# More than one, so that a slow grammar doesn't hold up the rest.
_compilers = ThreadPoolExecutor(3, "grammar-compiler")
# Apart from those, so that a cached grammar waits for no other to compile.
_starter = ThreadPoolExecutor(1, "grammar-starter")
_building = threading.Lock()
_shared: "weakref.WeakValueDictionary[bytes, Grammars]" = weakref.WeakValueDictionary()


class Grammars:
    def __init__(self, hello: executor_pb2.Hello) -> None:
        self._hello = hello
        self._lock = threading.Lock()
        self._built: tuple[TokenTable, Trials] | None = None
        # By grammar, the latest last. Refusals are kept too: the costliest grammars are among them.
        self._compiled: dict[str, Future[llguidance.LLMatcher]] = {}
        self._tags: dict[tuple[tuple[int, ...], tuple[int, ...]], ReasoningTags] = {}

    def compile(self, generation: executor_pb2.Generation) -> Future[Constraint]:
        """Fails with BAD_CONSTRAINT if the grammar is broken or too costly, or allows no first token."""
        grammar = generation.grammar
        with self._lock:
            matcher = self._compiled.pop(grammar, None) or _compilers.submit(self._new_matcher, grammar)
            self._compiled[grammar] = matcher
            while len(self._compiled) > _CACHED_GRAMMARS or sum(map(len, self._compiled)) > _CACHED_CHARS:
                del self._compiled[next(iter(self._compiled))]
        result: Future[Constraint] = Future()

        def start() -> None:
            if not result.set_running_or_notify_cancel():
                return
            try:
                result.set_result(self._start(matcher.result(), generation))
            except RequestError as error:
                # A copy, since an exception's traceback grows each time that it is raised.
                result.set_exception(RequestError.from_failure(error.with_traceback(None).to_failure()))
            except Exception as error:  # no fault of the grammar's, so the next request tries again
                with self._lock:
                    self._compiled.pop(grammar, None)
                result.set_exception(RequestError("OVERLOADED", f"constraint wasn't compiled: {error}"))

        matcher.add_done_callback(lambda _: _starter.submit(start))
        return result

    def _new_matcher(self, grammar: str) -> llguidance.LLMatcher:
        if not 0 < self._hello.token_count == len(self._hello.token_pieces):
            raise refusal("the frontend sent no table of token pieces")
        _, trials = self._build()
        return trials.compile(grammar)

    def _build(self) -> tuple[TokenTable, Trials]:
        with _building:
            if self._built is None:
                table = TokenTable(self._hello)
                self._built = table, Trials(table.pieces)
            return self._built

    def _start(self, matcher: llguidance.LLMatcher, generation: executor_pb2.Generation) -> Constraint:
        table, _ = self._build()
        tags, phase = None, Phase.ANSWER
        if generation.HasField("reasoning"):
            ids = start_ids, end_ids = (
                tuple(generation.reasoning.start_ids),
                tuple(generation.reasoning.end_ids),
            )
            if not end_ids or max(start_ids + end_ids) >= table.count:
                raise refusal("the ids that open and close reasoning aren't tokens")
            tags = self._tags.get(ids) or ReasoningTags(table, start_ids, end_ids)
            self._tags = {ids: tags}
            phase = Phase.THINKING if generation.reasoning.open else Phase.UNDECIDED if start_ids else phase
        constraint = Constraint(table, matcher.deep_copy(), table.mask_of(generation.ending_ids), tags, phase)
        if not constraint.complete:
            constraint.allowed()
        return constraint


def grammars_for(hello: executor_pb2.Hello) -> Grammars:
    """Links that bring the same tokens share their table and their cache."""
    key = hashlib.sha256(hello.SerializeToString(deterministic=True)).digest()
    return _shared.setdefault(key, Grammars(hello))
