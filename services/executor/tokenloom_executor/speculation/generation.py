"""A choice whose passes may carry drafted tokens."""

from array import array
from typing import Any

from tokenloom_common.failures import RequestError
from tokenloom_executor.cache.manager import SequenceCache
from tokenloom_executor.jobs.cached import Progress
from tokenloom_executor.jobs.generation import GenerationJob
from tokenloom_executor.scheduling.plan import StepOutput
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.speculation.ngrams import NgramIndex

MAX_DRAFT = 7
MAX_BACKOFF_TOKENS = 64


class SpeculativeJob(GenerationJob):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # What a drafter offers for the next step, and what the step in flight is verifying.
        self.drafts: list[int] = []
        self._verifying: list[int] | None = None
        # For the drafters: an index of the tokens, and the draft model's blocks with how many slots are good.
        self.ngrams = NgramIndex()
        self.draft_cache: SequenceCache | None = None
        self.draft_slots = 0
        self._misses = 0
        self._backoff_until = 0

    @property
    def backing_off(self) -> bool:
        """True for a while after drafts have missed."""
        return len(self.tokens) < self._backoff_until

    @property
    def ready_to_draft(self) -> bool:
        """Whether its newest token is known, and is the only one that has not been run."""
        return self.planned == self.computed == len(self.tokens) - 1 >= self.prompt_length

    def reserve(self, count: int) -> int:
        """Takes pages for up to `count` drafted tokens, if they are plentiful, and returns how many fit."""
        known = len(self.tokens)
        end = min(known + min(count, MAX_DRAFT), self.allowed_length - 1)
        if self.request.scheduler.has_spare_pages:
            self.cache.grow(end)
        return max(0, min(end, self.cache.capacity) - known)

    def plan(self, step: Step) -> Progress | None:
        if self._verifying is not None:
            return None
        drafts, self.drafts = self.drafts, []
        if drafts:
            del drafts[max(0, min(step.rows_left, self.output_room(step, len(drafts))) - 1) :]
        if states := self.cache.states:
            del drafts[states.pool.spare :]
        if not drafts:
            self.draft_slots = min(self.draft_slots, len(self.tokens))
            return super().plan(step)
        slot, rows = self.planned, [self.tokens[-1], *drafts]
        state = step.add_pass(rows, slot, self.cache, self.request.adapter_slot)
        if self.request.images:
            self.request.images.finish_pass(step, range(slot, slot + len(rows)))
        if states:
            step.add_recurrence(states.advance(slot, slot + len(rows), slot + 1))
        draws = [self.add_outputs(step, state + row, slot + row, 1) for row in range(len(rows))]
        self._verifying, self.planned = drafts, slot + len(rows)
        return draws[0], self.planned

    def finish_draws(self, step: Step, part: Progress) -> None:
        """Sets each draw up as if the drafts before it had been drawn."""
        super().finish_draws(step, part)
        if self.done or not self._verifying:
            return
        constraint, history, ready = self.constraint, array("i", self.tokens), 0
        try:
            for token in self._verifying:
                if token in self.params.ending_ids or (constraint and not constraint.allows(token)):
                    break
                history.append(token)
                if constraint:
                    constraint.advance(token)
                self.finish_draw(step, part[0] + ready + 1, history)
                ready += 1
        except RequestError:
            # It is a fault only if the output really gets there, and then a later step meets it again.
            pass
        del self._verifying[ready:]
        if constraint:
            constraint.rollback(len(history) - len(self.tokens))

    def retire(self, output: StepOutput, part: Progress) -> None:
        drafts, self._verifying = self._verifying, None
        if drafts is None:
            super().retire(output, part)
            return
        (first, end), accepted = part, 0
        self.request.stats.drafted_tokens += end - len(self.tokens)
        while True:
            super().retire(output, (first + accepted, len(self.tokens)))
            if self.done or drafts[accepted : accepted + 1] != [self.tokens[-1]]:
                break
            accepted += 1
        self.planned, self.draft_slots = self.computed, min(self.draft_slots, self.computed)
        for cache in (self.cache, self.draft_cache):
            if cache and cache.states:
                cache.states.drop_after(self.computed)
        self.request.stats.accepted_tokens += accepted
        self.record_acceptance(accepted)

    def record_acceptance(self, accepted: int) -> None:
        self._misses = 0 if accepted else self._misses + 1
        self._backoff_until = len(self.tokens) + min((1 << min(self._misses, 7)) - 2, MAX_BACKOFF_TOKENS)

    def drop_drafts(self) -> None:
        self.drafts, self._verifying, self.draft_slots = [], None, 0
        if self.draft_cache is not None:
            self.draft_cache.free()

    def rewind(self) -> None:
        super().rewind()
        self.drop_drafts()

    def evict(self) -> None:
        super().evict()
        self.drop_drafts()
