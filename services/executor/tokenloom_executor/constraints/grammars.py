"""From a request's grammar to a Constraint, away from the step loop."""

import hashlib
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache, partial

from llguidance import LLMatcher

from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.grammars import GrammarCompiler, new_matcher, refusal
from tokenloom_common.reasoning import Phase
from tokenloom_executor.constraints.constraint import Constraint
from tokenloom_executor.constraints.reasoning import ReasoningMasks
from tokenloom_executor.constraints.token_table import TokenTable

# Apart from the compiler's threads, so that a cached grammar waits for no other to compile.
_starter = ThreadPoolExecutor(1, "grammar-starter")
_shared: "weakref.WeakValueDictionary[bytes, Grammars]" = weakref.WeakValueDictionary()


class Grammars:
    def __init__(self, hello: executor_pb2.Hello) -> None:
        self._table = table = cache(partial(TokenTable, hello))
        self._compiler = GrammarCompiler(lambda: table().pieces)
        self._reasoning_masks = lru_cache(1)(lambda *ids: ReasoningMasks(table(), *ids))

    def compile(self, generation: executor_pb2.Generation) -> Future[Constraint]:
        """Fails with BAD_CONSTRAINT if the grammar is broken or too costly, or allows no first token."""
        result: Future[Constraint] = Future()

        def start(compiled: Future[LLMatcher]) -> None:
            try:
                result.set_result(self._start(new_matcher(compiled), generation))
            except RequestError as error:
                result.set_exception(error)
            except Exception as error:
                result.set_exception(RequestError("OVERLOADED", f"constraint wasn't compiled: {error}"))

        self._compiler.submit(generation.grammar).add_done_callback(lambda done: _starter.submit(start, done))
        return result

    def _start(self, matcher: LLMatcher, generation: executor_pb2.Generation) -> Constraint:
        table, masks, phase = self._table(), None, Phase.ANSWER
        if generation.HasField("reasoning"):
            start_ids, end_ids = tuple(generation.reasoning.start_ids), tuple(generation.reasoning.end_ids)
            if not end_ids or max(start_ids + end_ids) >= table.count:
                raise refusal("the ids that open and close reasoning aren't tokens")
            masks = self._reasoning_masks(start_ids, end_ids)
            phase = Phase.THINKING if generation.reasoning.open else Phase.UNDECIDED if start_ids else phase
        constraint = Constraint(table, matcher, table.mask_of(generation.ending_ids), masks, phase)
        if not constraint.complete:
            constraint.allowed()
        return constraint


def grammars_for(hello: executor_pb2.Hello) -> Grammars:
    """Links that bring the same tokens share their table and their cache."""
    key = hashlib.sha256(hello.SerializeToString(deterministic=True)).digest()
    return _shared.setdefault(key, Grammars(hello))
