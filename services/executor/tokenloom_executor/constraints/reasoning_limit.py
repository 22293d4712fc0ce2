"""Closes a choice's reasoning once it has had its share of tokens."""

import copy

from tokenloom_common.reasoning import Phase, ReasoningState
from tokenloom_executor.constraints.constraint import Constraint
from tokenloom_executor.constraints.reasoning import ReasoningTokens
from tokenloom_executor.constraints.token_table import Mask


class ReasoningLimit(Constraint):
    def __init__(self, tokens: ReasoningTokens, phase: Phase, limit: int, inner: Constraint | None) -> None:
        """`inner` is the grammar, if there is one."""
        self._tokens, self._limit, self._inner = tokens, limit, inner
        # At the start and after each token: the state, and how many tokens have been reasoning.
        self._history = [(ReasoningState(phase), 0)]

    def fork(self) -> "ReasoningLimit":
        fork = copy.copy(self)
        fork._inner, fork._history = self._inner and self._inner.fork(), list(self._history)
        return fork

    def advance(self, token: int) -> None:
        state, count = self._history[-1]
        count += state.phase is Phase.THINKING
        self._history.append(
            (state if state.phase is Phase.ANSWER else self._tokens.after(state, token), count)
        )
        if self._inner:
            self._inner.advance(token)

    def rollback(self, count: int) -> None:
        del self._history[len(self._history) - count :]
        if self._inner:
            self._inner.rollback(count)

    def prepare(self) -> None:
        if self._inner:
            self._inner.prepare()

    def allowed(self) -> Mask | None:
        if (forced := self._forced()) is not None:
            return self._tokens.table.mask_of([forced])
        return self._inner.allowed() if self._inner else None

    def allows(self, token: int) -> bool:
        if (forced := self._forced()) is not None:
            return token == forced
        return self._inner.allows(token) if self._inner else 0 <= token < self._tokens.table.count

    @property
    def complete(self) -> bool:
        return bool(self._inner and self._inner.complete)

    def _forced(self) -> int | None:
        state, count = self._history[-1]
        return (
            self._tokens.toward_end(state) if state.phase is Phase.THINKING and count >= self._limit else None
        )
