"""The two sources of drafts."""

import math
from abc import ABC, abstractmethod

import structlog

from tokenloom_executor.cache.manager import Admission, CacheManager, SequenceCache
from tokenloom_executor.running.interface import Runner
from tokenloom_executor.scheduling.sampling import DrawSpec, with_logprob
from tokenloom_executor.scheduling.scheduler import Scheduler
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.speculation.generation import SpeculativeJob
from tokenloom_kernels.layout import NO_TOKEN

# After a token that the draft model is less sure of, another would rarely be worth its step.
MIN_LOGPROB = math.log(0.5)

log = structlog.get_logger()


class Drafter(ABC):
    @abstractmethod
    def may_draft(self, job: SpeculativeJob) -> bool:
        """Whether it is likely to have a draft for the job, judging by the tokens known so far."""

    @abstractmethod
    def draft(self, counts: dict[SpeculativeJob, int]) -> None:
        """Sets each job's `drafts`, to at most its count. The job has pages for that many."""


class NgramDrafter(Drafter):
    def may_draft(self, job: SpeculativeJob) -> bool:
        job.ngrams.update(job.tokens)
        return job.ngrams.matched > 0

    def draft(self, counts: dict[SpeculativeJob, int]) -> None:
        for job, count in counts.items():
            job.drafts = job.ngrams.draft(job.tokens, count)


class ModelDrafter(Drafter):
    """A smaller model, with a pool and a prefix cache of its own."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._cache = CacheManager(runner.limits.layout, runner.limits.pages, runner.limits.recurrent)

    def may_draft(self, job: SpeculativeJob) -> bool:
        limits = self._runner.limits
        return job.request.token_range.count <= limits.vocab_size and len(job.tokens) < limits.context_length

    def draft(self, counts: dict[SpeculativeJob, int]) -> None:
        for job in counts:
            job.drafts, job.draft_slots = [], min(job.draft_slots, job.computed)
            if job.draft_cache and job.draft_cache.states and not job.draft_cache.states.has(job.draft_slots):
                job.drop_drafts()
        try:
            jobs = list(counts)
            while jobs:
                jobs = [job for job in self._extend(jobs) if len(job.drafts) < counts[job]]
        except Exception as error:
            self._runner.recover(error)
            log.warning("the draft model failed", error=type(error).__name__)
            for job in counts:
                job.drop_drafts()
                job.record_acceptance(accepted=0)

    def _extend(self, jobs: list[SpeculativeJob]) -> list[SpeculativeJob]:
        """Drafts one more token for each job that has caught up, and returns those worth going on with."""
        limits = self._runner.limits
        # Catching up is prefill, which others who decode must wait for.
        rows_allowed = min(limits.rows, self._scheduler.prefill_rows + 2 * len(jobs))
        step, drawing = Step(limits, rows_allowed), []
        for job in jobs:
            cache = job.draft_cache = job.draft_cache or SequenceCache(self._cache, job.request.keys.fork())
            if not cache.size:
                if cache.admit(job.tokens, job.prompt_length, job.computed, 0) is not Admission.ADMITTED:
                    job.record_acceptance(accepted=0)
                    continue
                job.draft_slots = cache.written
            start, known = job.draft_slots, len(job.tokens)
            # No rejected draft can take it back before this slot, so windows may move up to it.
            cache.commit(job.tokens, job.prompt_length, min(start, job.computed))
            rows = [*job.tokens[start : start + step.rows_left], *job.drafts[max(0, start - known) :]]
            end = cache.grow(min(start + min(len(rows), step.rows_left), limits.context_length))
            # The same key as the real draw, so that two close distributions pick the same token.
            spec = DrawSpec(with_logprob(job.spec.record), job.spec.bias)
            if start == cache.capacity and not cache.can_grow:
                # Its blocks let another job go on.
                job.drop_drafts()
                job.record_acceptance(accepted=0)
            if cache.states and end > known:
                end = min(end, max(start, known) + cache.states.pool.spare)
            if end == start or step.room_for_draws(cache, spec) < 1:
                continue
            # A prompt may hold spare ids of the main model that this one lacks.
            tokens = [token % limits.vocab_size for token in rows[: end - start]]
            state = step.add_pass(tokens, start, cache, 0)
            if cache.states:
                step.add_recurrence(cache.states.advance(start, end, known))
            job.draft_slots = end
            if end == known + len(job.drafts):
                step.add_draw(state + end - start - 1, spec, end - job.prompt_length)
                drawing.append(job)
        self._runner.submit(step.plan)
        self._runner.sample(step.draws)
        output = self._runner.collect()
        sure = []
        for job, token, logprob in zip(drawing, output.tokens, output.results["logprob"], strict=True):
            if token != NO_TOKEN:
                job.drafts.append(token)
                if logprob > MIN_LOGPROB:
                    sure.append(job)
        return sure
