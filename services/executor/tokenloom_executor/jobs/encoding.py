"""An encoder's input, which runs whole in one step and takes no pages."""

import time
from array import array
from collections.abc import Callable

from tokenloom_common.failures import RequestError
from tokenloom_executor.cache.manager import Admission
from tokenloom_executor.jobs.pooled import PooledInput
from tokenloom_executor.jobs.request import Request
from tokenloom_executor.scheduling.job import Job, not_finite
from tokenloom_executor.scheduling.plan import StepOutput
from tokenloom_executor.scheduling.step import Step


class EncodingJob(Job[int]):
    cached_tokens = 0

    def __init__(
        self,
        request: Request,
        work_id: int,
        tokens: "array[int]",
        second_segment: int,
        pooled: PooledInput,
        finish: Callable[["EncodingJob"], None],
    ) -> None:
        super().__init__(request.flow)
        request.jobs[self] = work_id
        self.request, self.tokens = request, tokens
        self._second_segment, self._pooled, self._finish = second_segment, pooled, finish
        self._planned = self._has_waited = False

    def start(self) -> None:
        self.request.scheduler.add(self)

    def admit(self, headroom: int) -> Admission:
        request, waited = self.request, time.monotonic() - self.request.arrived
        request.stats.queue_seconds.observe(waited)
        if request.cached_tokens is None:
            request.cached_tokens, request.queue_seconds = 0, waited
        return Admission.ADMITTED

    def plan(self, step: Step) -> int | None:
        """It overruns the step's budget, since waiting for room would let short inputs starve it."""
        if self._planned:
            return None
        # One that is longer than a whole step lets those before it go first, but only once.
        if len(self.tokens) > self.request.scheduler.budget and step.plan.tokens and not self._has_waited:
            self._has_waited = True
            return None
        self._planned = True
        state = step.add_whole_input(self.tokens, self._second_segment)
        return self._pooled.add_reads(step, state, range(len(self.tokens)))

    def retire(self, output: StepOutput, part: int) -> None:
        if self._pooled.take_reads(output, part, range(len(self.tokens))):
            self._finish(self)
        else:
            self.fail(not_finite())

    def rewind(self) -> None:
        self._planned = False

    def fail(self, error: RequestError) -> None:
        self.request.fail(error)

    def close(self) -> None:
        self.request.job_closed(self)
