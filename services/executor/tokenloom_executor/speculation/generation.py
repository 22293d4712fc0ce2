"""A choice whose passes may carry drafted tokens."""

from array import array

from tokenloom.executor.v1 import executor_pb2
from tokenloom.internal.failures import RequestError
from tokenloom_executor.jobs.generation import Generation, Rules
from tokenloom_executor.jobs.request import Request
from tokenloom_executor.scheduling.plan import Draws, Outcome
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.speculation.ngrams import NgramIndex
from tokenloom_kernels.layout import PAGE_SIZE

MAX_DRAFT = 7
MAX_REST_TOKENS = 64


class SpeculativeGeneration(Generation):
    def __init__(self, request: Request, rules: Rules, sequence: executor_pb2.Sequence) -> None:
        super().__init__(request, rules, sequence)
        # What a drafter offers for the next step, and what the step in flight is checking.
        self.drafts: list[int] = []
        self.checking: list[int] | None = None
        # The drafters' notes: an index of the tokens, and how many slots the draft model has filled.
        self.ngrams = NgramIndex()
        self.draft_slots = 0
        self._misses = 0
        self._rest_until = 0

    @property
    def rested(self) -> bool:
        """False for a while after drafts have missed."""
        return len(self.tokens) >= self._rest_until

    @property
    def settled(self) -> bool:
        """Whether its newest token is known, and is the only one that has not been run."""
        return self.planned == self.written == len(self.tokens) - 1 >= self.prompt_length

    def reserve(self, count: int) -> int:
        """Takes pages for up to `count` drafted tokens, if they are plentiful, and returns how many fit."""
        known = len(self.tokens)
        count = min(count, MAX_DRAFT, self.allowed_length - known - 1)
        plentiful = self.pool.available > len(self.request.scheduler.steady)
        if plentiful and known + count > len(self.pages) * PAGE_SIZE:
            self.pages.append(self.pool.take())
        return max(0, min(count, len(self.pages) * PAGE_SIZE - known))

    def words_per_output(self) -> int:
        return super().words_per_output() + self.rules.penalized * MAX_DRAFT

    def plan(self, step: Step) -> bool:
        if self.checking is not None:
            return True
        drafts, self.drafts = self.drafts, []
        if drafts:
            del drafts[max(0, min(step.rows_left, self.output_room(step)) - 1) :]
        if not drafts:
            self.draft_slots = min(self.draft_slots, len(self.tokens))
            return super().plan(step)
        slot, first = self.planned, len(step.draws.states)
        state = step.add_pass([self.tokens[slot], *drafts], slot, self.pages, self.request.adapter_slot)
        for offset in range(len(drafts) + 1):
            step.add_draw(state + offset, self.record, slot + offset + 1 - self.prompt_length)
            step.words_left -= self.words_per_output()
        self.checking, self.planned = drafts, slot + len(drafts) + 1
        step.entries.append((self, first, self.planned))
        if self.late:
            step.late.append(step.entries[-1])
        return True

    def finish_draws(self, draws: Draws, first: int, end: int) -> None:
        """Sets each draw up as if the drafts before it had been drawn."""
        super().finish_draws(draws, first, end)
        if self.done or not self.checking:
            return
        constraint, history, ready = self.constraint, array("i", self.tokens), 0
        try:
            for token in self.checking:
                if token in self.rules.ending_ids or (constraint and not constraint.allows(token)):
                    break
                history.append(token)
                if constraint:
                    constraint.advance(token)
                self.finish_draw(draws, first + ready + 1, history)
                ready += 1
        except RequestError:
            # Only a fault if the output really gets there, and then a later step meets it again.
            pass
        del self.checking[ready:]
        if constraint:
            constraint.rollback(len(history) - len(self.tokens))

    def retire(self, outcome: Outcome, first: int, end: int) -> None:
        drafts, self.checking = self.checking, None
        if drafts is None:
            super().retire(outcome, first, end)
            return
        drafted, accepted = end - len(self.tokens), 0
        while True:
            self.wanted = len(self.tokens)
            self.mark_written(self.wanted)
            self.take_outputs(outcome, first + accepted, 1)
            if self.done or drafts[accepted : accepted + 1] != [self.tokens[-1]]:
                break
            accepted += 1
        self.planned = self.written
        self.draft_slots = min(self.draft_slots, self.written)
        self.request.stats.drafted_tokens += drafted
        self.request.stats.accepted_tokens += accepted
        self.note_round(accepted)

    def note_round(self, accepted: int) -> None:
        self._misses = 0 if accepted else self._misses + 1
        self._rest_until = len(self.tokens) + min((1 << min(self._misses, 7)) - 2, MAX_REST_TOKENS)

    def rewind(self) -> None:
        super().rewind()
        self.drafts, self.checking, self.draft_slots = [], None, 0

    def evict(self) -> None:
        super().evict()
        self.drafts, self.draft_slots = [], 0
