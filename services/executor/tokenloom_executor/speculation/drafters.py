"""The two sources of drafts."""

import math
from abc import ABC, abstractmethod

import structlog

from tokenloom_executor.running.interface import Runner
from tokenloom_executor.scheduling.sampling import attach_bias, with_logprob
from tokenloom_executor.scheduling.scheduler import Scheduler
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.speculation.generation import SpeculativeGeneration
from tokenloom_kernels.layout import NO_TOKEN

# After a token that the draft model is less sure of, another would rarely be worth its step.
MIN_LOGPROB = math.log(0.5)

log = structlog.get_logger()


class Drafter(ABC):
    @abstractmethod
    def hopeful(self, job: SpeculativeGeneration) -> bool:
        """Whether it is likely to have a draft for the job, judging by the tokens known so far."""

    @abstractmethod
    def draft(self, counts: dict[SpeculativeGeneration, int]) -> None:
        """Sets each settled job's `drafts`, to at most its count. The job has pages for that many."""


class NgramDrafter(Drafter):
    def hopeful(self, job: SpeculativeGeneration) -> bool:
        job.ngrams.update(job.tokens)
        return job.ngrams.matched > 0

    def draft(self, counts: dict[SpeculativeGeneration, int]) -> None:
        for job, count in counts.items():
            job.drafts = job.ngrams.draft(job.tokens, count)


class ModelDrafter(Drafter):
    """A smaller model with a KV pool of as many pages, so that a job's page list serves both.

    It fills its own slots from the start of each job. A page that jobs share gets the same values from each.
    """

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._runner = runner

    def hopeful(self, job: SpeculativeGeneration) -> bool:
        limits = self._runner.limits
        return job.link.token_count <= limits.vocab_size and len(job.tokens) < limits.context_length

    def draft(self, counts: dict[SpeculativeGeneration, int]) -> None:
        for job in counts:
            job.drafts, job.draft_slots = [], min(job.draft_slots, job.written)
        try:
            jobs = list(counts)
            while jobs:
                jobs = [job for job in self._extend(jobs) if len(job.drafts) < counts[job]]
        except Exception as error:
            self._runner.recover(error)
            log.warning("the draft model failed", error=type(error).__name__)
            for job in counts:
                job.drafts, job.draft_slots = [], 0
                job.note_round(accepted=0)

    def _extend(self, jobs: list[SpeculativeGeneration]) -> list[SpeculativeGeneration]:
        """Drafts one more token for each job that has caught up, and returns those worth going on with."""
        limits = self._runner.limits
        # Catching up is prefill, which others who decode must wait for.
        rows_allowed = min(limits.rows, self._scheduler.prefill_rows + 2 * len(jobs))
        step, drawing = Step(0, limits, rows_allowed), []
        for job in jobs:
            start, known = job.draft_slots, len(job.tokens)
            wanted = [*job.tokens[start : start + step.rows_left], *job.drafts[max(0, start - known) :]]
            rows = wanted[: min(step.rows_left, limits.context_length - start)]
            bias_words = len(job.rules.bias) // 4
            if not rows or not step.draws_left or step.words_left < len(job.pages) + bias_words:
                continue
            # A prompt may hold spare ids of the main model that this one lacks.
            state = step.add_pass([token % limits.vocab_size for token in rows], start, job.pages, 0)
            job.draft_slots = end = start + len(rows)
            if end == known + len(job.drafts):
                # The same key as the real draw, so that two close distributions pick the same token.
                draw = step.add_draw(state + len(rows) - 1, with_logprob(job.record), end - job.prompt_length)
                attach_bias(step.draws, draw, job.rules.bias)
                step.words_left -= bias_words
                drawing.append(job)
        self._runner.submit(step.plan)
        self._runner.sample(step.draws)
        outcome = self._runner.collect()
        sure = []
        for job, token, logprob in zip(drawing, outcome.tokens, outcome.results["logprob"], strict=True):
            if token != NO_TOKEN:
                job.drafts.append(token)
                if logprob > MIN_LOGPROB:
                    sure.append(job)
        return sure
