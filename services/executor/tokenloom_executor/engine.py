"""The step loop."""

import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import structlog

from tokenloom_common.failures import RequestError
from tokenloom_executor.constraints.ahead import masks_ahead
from tokenloom_executor.jobs.generation import GenerationJob
from tokenloom_executor.running.interface import Runner
from tokenloom_executor.scheduling import stalls
from tokenloom_executor.scheduling.scheduler import ScheduledStep, Scheduler
from tokenloom_executor.stats import Stats

# Before each retry of a step that met a transient error.
RETRY_PAUSES = (0.05, 0.2, 0.8)
# How long jobs may wait while nothing can run. A session may be about to free its pages.
STALL_SECONDS = 5.0
IDLE_POLL_SECONDS = 0.25
# While the tiers' copies are under way, of whose end no thread tells.
COPY_POLL_SECONDS = 0.001
# After this many good steps, a budget that was cut for a retry doubles again.
RECOVERY_STEPS = 16

T = TypeVar("T")
log = structlog.get_logger()


class Engine:
    """One thread owns the scheduler and every job. Other threads reach them through `post` and `call`."""

    def __init__(self, runner: Runner, policy: str = "balanced") -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.limits, policy)
        self.stats = Stats()
        # Run before each plan, and a few times a second when idle.
        self.chores: list[Callable[[], None]] = []
        # Runs after them. False if the next plan should wait for the step in flight.
        self.speculate: Callable[[], bool] = lambda: True
        # Sends the results that jobs have returned.
        self.flush: Callable[[], None] = lambda: None
        # Goes up as long as the loop is alive, busy or not.
        self.turns = 0
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopping = False
        self._retries = 0
        self._stalled_since: float | None = None
        self._step_began = 0.0

    def post(self, action: Callable[[], None]) -> None:
        self._inbox.put(action)

    def wake(self) -> None:
        self.post(lambda: None)

    def call(self, function: Callable[[], T]) -> T:
        """Runs `function` between two steps, and waits for it."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function())
            except RequestError as error:
                future.set_exception(error)

        self.post(run)
        while not wait([future], IDLE_POLL_SECONDS).done:
            if self._stopping:
                raise RequestError("DRAINING", "the executor is stopping")
        return future.result()

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def run(self) -> None:
        while not self._stopping:
            if not self.turn():
                copying = (tiers := self.scheduler.cache.tiers) and tiers.needs_pump
                try:
                    action = self._inbox.get(timeout=COPY_POLL_SECONDS if copying else IDLE_POLL_SECONDS)
                except queue.Empty:
                    continue
                action()

    def turn(self) -> bool:
        """Starts one step and retires one. False if there was nothing to do."""
        self.turns += 1
        # Only what is there now, so that a flood of messages can't keep steps from running.
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        for chore in self.chores:
            chore()
        earlier = bool(self.scheduler.in_flight)
        step = self.scheduler.plan() if self.speculate() or not earlier else None
        # Answers that needed no step shouldn't wait for one.
        self.flush()
        if step is None and not earlier:
            return self._check_for_stall()
        self._stalled_since = None
        if not earlier:
            self._step_began = time.monotonic()

        try:
            if step is not None:
                # On CUDA a mask waits for the token of the step before, and `submit` waits for nothing.
                jobs = () if self.runner.overlaps else step.parts
                with masks_ahead(
                    [j.constraint for j in jobs if isinstance(j, GenerationJob) and j.constraint]
                ):
                    self.runner.submit(step.plan)
        except Exception as error:
            if not earlier or self._retire():
                self._recover(error)
        else:
            sampled = (not earlier or self._retire()) and step is not None and self._sample(step)
            if sampled and not self.runner.overlaps:
                self._retire()
        self.flush()
        return True

    def _sample(self, step: ScheduledStep) -> bool:
        for job, part in step.parts.items():
            if job.finishes_draws and not job.done:
                job.finish_draws(step, part)
        try:
            self.runner.sample(step.draws)
        except Exception as error:
            self._recover(error)
            return False
        return True

    def _retire(self) -> bool:
        scheduler = self.scheduler
        try:
            output = self.runner.collect()
        except Exception as error:
            self._recover(error)
            return False
        now = time.monotonic()
        self.stats.count_step(len(scheduler.in_flight[0].plan.tokens), now - self._step_began)
        self._step_began, self._retries = now, 0
        if self.stats.steps % RECOVERY_STEPS == 0:
            scheduler.set_budget(2 * scheduler.budget)
        scheduler.retire(output)
        self.flush()
        return True

    def _recover(self, error: Exception) -> None:
        """Deals with the failure of the oldest step in flight. A later one is simply planned again."""
        scheduler = self.scheduler
        step = scheduler.in_flight[0]
        transient = self.runner.recover(error)
        scheduler.abandon()
        # There is no telling what the step wrote.
        scheduler.cache.clear()
        if transient and self._retries < len(RETRY_PAUSES):
            log.warning("retrying a step", error=type(error).__name__, rows=len(step.plan.tokens))
            scheduler.set_budget(min(scheduler.budget, len(step.plan.tokens)) // 2)
            time.sleep(RETRY_PAUSES[self._retries])
            self._retries += 1
            return
        log.error("a step failed", rows=len(step.plan.tokens), exc_info=error)
        self._retries = 0
        scheduler.set_budget(scheduler.limits.rows)
        failure = RequestError("MODEL_FAILED", f"the forward pass failed with {type(error).__name__}")
        for job in step.parts:
            if not job.done:
                job.fail(failure)

    def _check_for_stall(self) -> bool:
        awaits_tiers = (tiers := self.scheduler.cache.tiers) and tiers.awaited
        jobs = [] if awaits_tiers else stalls.stalled_jobs(self.scheduler)
        now = time.monotonic()
        self._stalled_since = (self._stalled_since or now) if jobs else None
        if self._stalled_since is None or now - self._stalled_since < STALL_SECONDS:
            return False
        error = stalls.diagnose(self.scheduler)
        log.error("no progress", diagnosis=error.message)
        for job in jobs:
            if not job.done:
                job.fail(error)
        return True
