"""One answer's place in a grammar, safe from the failures of other answers.

Copies of an llguidance matcher share their lexer, which makes masks far cheaper once it is warm. But a lexer
that meets one of its limits fails every copy from then on.
"""

import copy
from collections.abc import Callable, Sequence
from typing import TypeVar

from llguidance import LLMatcher, LLTokenizer

from tokenloom_common.grammar_trial import start_matcher

_T = TypeVar("_T")


class CompiledGrammar:
    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self._tokenizer, self._grammar = tokenizer, grammar
        self.renew()

    def renew(self) -> None:
        self.at_start = start_matcher(self._tokenizer, self._grammar)


class Matcher:
    """Not thread-safe. Once it has an `error`, it allows nothing."""

    def __init__(self, compiled: CompiledGrammar) -> None:
        self._compiled, self._inner = compiled, compiled.at_start.deep_copy()
        self._tokens: list[int] = []
        self.error = ""

    def fork(self) -> "Matcher":
        fork = copy.copy(self)
        fork._inner, fork._tokens = self._inner.deep_copy(), list(self._tokens)
        return fork

    def consume(self, tokens: Sequence[int]) -> None:
        self._run(lambda inner: inner.consume_tokens(list(tokens)))
        self._tokens += tokens

    def rollback(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        # A failure among drafted tokens goes with them.
        self.error = ""
        self._inner.rollback(count)

    def takes(self, tokens: Sequence[int]) -> bool:
        return self._run(
            lambda inner: not inner.is_stopped() and inner.validate_tokens(list(tokens)) == len(tokens)
        )

    def is_accepting(self) -> bool:
        return self._run(LLMatcher.is_accepting)

    def bitmask(self) -> bytes:
        return self._run(LLMatcher.compute_bitmask)

    def _run(self, step: Callable[[LLMatcher], _T]) -> _T:
        """After a failure it tries the grammar's current lexer, and then a new one."""
        result = step(self._inner)
        if self.error or not self._inner.is_error():
            return result
        for renews in (False, True):
            if renews:
                if "lexer" not in self._inner.get_error():
                    break
                self._compiled.renew()
            self._inner = self._compiled.at_start.deep_copy()
            self._inner.consume_tokens(self._tokens)
            result = step(self._inner)
            if not self._inner.is_error():
                return result
        self.error = self._inner.get_error()
        return result
