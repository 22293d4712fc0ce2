"""From a request's grammar to a Constraint, away from the step loop."""

import hashlib
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache, partial

from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.grammar_matcher import CompiledGrammar, Matcher
from tokenloom_common.grammars import GrammarCompiler, refusal
from tokenloom_common.reasoning import Phase
from tokenloom_executor.constraints.by_grammar import GrammarConstraint
from tokenloom_executor.constraints.constraint import Constraint
from tokenloom_executor.constraints.reasoning import ReasoningMasks, ReasoningTokens
from tokenloom_executor.constraints.reasoning_limit import ReasoningLimit
from tokenloom_executor.constraints.token_table import TokenTable

# Apart from the compiler's threads, so that a cached grammar waits for no other to compile.
_starter = ThreadPoolExecutor(1, "grammar-starter")
_shared: "weakref.WeakValueDictionary[bytes, Grammars]" = weakref.WeakValueDictionary()


def is_constrained(generation: executor_pb2.Generation) -> bool:
    return bool(generation.grammar) or generation.reasoning.HasField("max_tokens")


class Grammars:
    def __init__(self, hello: executor_pb2.Hello) -> None:
        self._table = table = cache(partial(TokenTable, hello))
        self._compiler = GrammarCompiler(lambda: table().pieces)
        self._reasoning_masks = lru_cache(8)(partial(_reasoning_masks, table))

    def compile(self, generation: executor_pb2.Generation) -> Future[Constraint]:
        """Fails with BAD_CONSTRAINT if the grammar is broken or too costly, or allows no first token.

        Cancelling the future stops the work, unless another request waits for the same grammar.
        """
        result: Future[Constraint] = Future()

        def start(compiled: Future[CompiledGrammar] | None) -> None:
            if not result.set_running_or_notify_cancel():
                return
            try:
                result.set_result(self._start(Matcher(compiled.result()) if compiled else None, generation))
            except RequestError as error:
                result.set_exception(error)
            except Exception as error:
                result.set_exception(RequestError("OVERLOADED", f"constraint wasn't compiled: {error}"))

        if generation.grammar:
            compiled = self._compiler.submit(generation.grammar, generation.tenant.name)
            compiled.add_done_callback(lambda done: _starter.submit(start, done))
            result.add_done_callback(lambda _: compiled.cancel())
        else:
            _starter.submit(start, None)
        return result

    def _start(self, matcher: Matcher | None, generation: executor_pb2.Generation) -> Constraint:
        table, reasoning, phase = self._table(), generation.reasoning, Phase.ANSWER
        if generation.HasField("reasoning"):
            if not reasoning.end_ids or max([*reasoning.start_ids, *reasoning.end_ids]) >= table.count:
                raise refusal("the ids that open and close reasoning aren't tokens")
            phase = Phase.THINKING if reasoning.open else Phase.UNDECIDED if reasoning.start_ids else phase
        constraint: Constraint | None = None
        if matcher is not None:
            ids = map(tuple, (reasoning.start_ids, reasoning.end_ids, reasoning.marker_ids))
            masks = self._reasoning_masks(*ids) if phase is not Phase.ANSWER else None
            constraint = GrammarConstraint(table, matcher, table.mask_of(generation.ending_ids), masks, phase)
        if constraint is None or reasoning.HasField("max_tokens"):
            tokens = ReasoningTokens(table, reasoning, skips_spaces=matcher is None)
            constraint = ReasoningLimit(tokens, phase, reasoning.max_tokens, constraint)
        if not constraint.complete:
            constraint.allowed()
        return constraint


def _reasoning_masks(table: Callable[[], TokenTable], *ids: tuple[int, ...]) -> ReasoningMasks:
    reasoning = executor_pb2.Reasoning(start_ids=ids[0], end_ids=ids[1], marker_ids=ids[2])
    return ReasoningMasks(ReasoningTokens(table(), reasoning, skips_spaces=False))


def grammars_for(hello: executor_pb2.Hello) -> Grammars:
    """Links that bring the same tokens share their table and their cache."""
    key = hashlib.sha256(hello.SerializeToString(deterministic=True)).digest()
    return _shared.setdefault(key, Grammars(hello))
