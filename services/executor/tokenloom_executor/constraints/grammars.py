"""Compiles grammars away from the step loop, and keeps the latest."""

import functools
import hashlib
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import llguidance

from tokenloom.executor.v1 import executor_pb2
from tokenloom_executor.constraints.constraint import Constraint, refusal
from tokenloom_executor.constraints.reasoning import Phase, ReasoningTags
from tokenloom_executor.constraints.token_table import TokenTable

_CACHED_GRAMMARS = 64
# Errors go to callers and to logs, and the verbose ones quote the output.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# More than one, so that a slow grammar doesn't hold up the rest.
_compilers = ThreadPoolExecutor(4, "grammar")
_shared: "weakref.WeakValueDictionary[bytes, Grammars]" = weakref.WeakValueDictionary()


class Grammars:
    def __init__(self, hello: executor_pb2.Hello) -> None:
        self._hello = hello
        self._lock = threading.Lock()
        self._built: TokenTable | None = None
        self._matcher = functools.lru_cache(_CACHED_GRAMMARS)(self._new_matcher)
        self._tags = functools.lru_cache(4)(self._new_tags)

    def compile(self, generation: executor_pb2.Generation) -> Future[Constraint]:
        """Fails with BAD_CONSTRAINT if the grammar is broken or too costly, or allows no first token."""
        return _compilers.submit(self._compile, generation)

    def _compile(self, generation: executor_pb2.Generation) -> Constraint:
        if not 0 < self._hello.token_count == len(self._hello.token_pieces):
            raise refusal("the frontend sent no table of token pieces")
        tags, phase = None, Phase.ANSWER
        if generation.HasField("reasoning"):
            reasoning = generation.reasoning
            ids = [*reasoning.start_ids, *reasoning.end_ids]
            if not reasoning.end_ids or max(ids) >= self._hello.token_count:
                raise refusal("the ids that open and close reasoning aren't tokens")
            tags = self._tags(tuple(reasoning.start_ids), tuple(reasoning.end_ids))
            phase = Phase.THINKING if reasoning.open else Phase.UNDECIDED if reasoning.start_ids else phase
        table, matcher = self._table(), self._matcher(generation.grammar)
        with self._lock:
            matcher = matcher.deep_copy()
        constraint = Constraint(table, matcher, table.mask_of(generation.ending_ids), tags, phase)
        constraint.allowed()
        return constraint

    def _table(self) -> TokenTable:
        with self._lock:
            self._built = self._built or TokenTable(self._hello)
            return self._built

    def _new_matcher(self, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._table().tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise refusal(matcher.get_error())
        return matcher

    def _new_tags(self, start_ids: tuple[int, ...], end_ids: tuple[int, ...]) -> ReasoningTags:
        return ReasoningTags(self._table(), start_ids, end_ids)


def grammars_for(hello: executor_pb2.Hello) -> Grammars:
    """Links that bring the same tokens share their table and their cache."""
    key = hashlib.sha256(hello.SerializeToString(deterministic=True)).digest()
    return _shared.setdefault(key, Grammars(hello))
