"""One choice's place in its grammar."""

import copy
from typing import NamedTuple

import numpy as np

from tokenloom_common.grammar_matcher import Matcher
from tokenloom_common.grammars import matcher_refusal, refusal
from tokenloom_common.reasoning import Phase, ReasoningState
from tokenloom_executor.constraints.constraint import Constraint
from tokenloom_executor.constraints.reasoning import ReasoningMasks
from tokenloom_executor.constraints.token_table import Mask, TokenTable


class _AfterToken(NamedTuple):
    reasoning: ReasoningState
    # How many tokens the matcher has taken.
    matched: int = 0
    # False if the output has begun an opening tag that the grammar has no room for.
    fits: bool = True


class GrammarConstraint(Constraint):
    def __init__(
        self,
        table: TokenTable,
        matcher: Matcher,
        endings: Mask,
        masks: ReasoningMasks | None,
        phase: Phase,
    ) -> None:
        self._table, self._matcher, self._endings, self._masks = table, matcher, endings, masks
        # One for the start and one for each token, so that any number can be rolled back.
        self._history = [_AfterToken(ReasoningState(phase))]
        self._output: list[int] = []
        self._by_grammar: Mask | None = None

    def fork(self) -> "GrammarConstraint":
        fork = copy.copy(self)
        fork._matcher = self._matcher.fork()
        fork._history, fork._output = list(self._history), list(self._output)
        return fork

    def advance(self, token: int) -> None:
        reasoning, matched, fits = self._history[-1]
        if self._masks and reasoning.phase is not Phase.ANSWER:
            reasoning = self._masks.after(reasoning, token)
        if reasoning.phase is Phase.UNDECIDED:
            fits = fits and self._matcher.takes([token])
        if reasoning.phase in (Phase.THINKING, Phase.GAP):
            if matched:
                self._matcher.rollback(matched)
                self._by_grammar = None
            matched, fits = 0, True
        elif fits:
            self._matcher.consume([token])
            self._by_grammar = None
            matched += 1
        self._history.append(_AfterToken(reasoning, matched, fits))
        self._output.append(token)

    def rollback(self, count: int) -> None:
        if not count:
            return
        had = self._history[-1].matched
        del self._history[-count:], self._output[-count:]
        reasoning, matched, _ = self._history[-1]
        if reasoning.phase is Phase.UNDECIDED:
            # The matcher may since have forgotten these, on finding that they opened the reasoning.
            self._matcher.rollback(had)
            self._matcher.consume(self._output[:matched])
        elif had > matched:
            self._matcher.rollback(had - matched)
        self._by_grammar = None

    def prepare(self) -> None:
        self._grammar_mask()

    def allows(self, token: int) -> bool:
        return 0 <= token < self._table.count and bool(self._mask()[token // 32] >> (token % 32) & 1)

    def allowed(self) -> Mask | None:
        mask, thinking = self._mask(), self._history[-1].reasoning.phase is Phase.THINKING
        if thinking and np.array_equal(mask, self._table.everything):
            return None
        if self._matcher.error:
            raise matcher_refusal(self._matcher.error)
        if not mask.any():
            raise refusal("no token can continue the output, other than one that would end it too soon")
        return mask

    @property
    def complete(self) -> bool:
        if not self._can_end():
            return False
        # In free text the last token could come again, and then the mask can wait for the forward pass.
        if self._output and self._matcher.takes(self._output[-1:]):
            return False
        return not self._grammar_mask().any()

    def _can_end(self) -> bool:
        reasoning, _, fits = self._history[-1]
        return fits and reasoning.phase is not Phase.THINKING and self._matcher.is_accepting()

    def _grammar_mask(self) -> Mask:
        if self._by_grammar is None:
            everything = self._table.everything
            bits = np.frombuffer(self._matcher.bitmask(), np.int32)
            self._by_grammar = bits[: len(everything)] & everything
        return self._by_grammar

    def _mask(self) -> Mask:
        reasoning, _, fits = self._history[-1]
        mask = self._grammar_mask() if fits else np.zeros_like(self._endings)
        if self._masks:
            mask = self._masks.widen(reasoning, mask)
        return mask | self._endings if self._can_end() else mask & ~self._endings
