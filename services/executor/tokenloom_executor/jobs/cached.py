"""A job that runs a list of tokens through the model, using and feeding the prefix cache."""

import time
from abc import abstractmethod
from array import array

from tokenloom.internal.failures import RequestError
from tokenloom_executor.jobs.request import Request
from tokenloom_executor.scheduling.job import Admission, Job
from tokenloom_executor.scheduling.plan import Outcome
from tokenloom_executor.scheduling.prefix import PrefixKeys
from tokenloom_executor.scheduling.step import Step
from tokenloom_kernels.layout import PAGE_SIZE


class CachedJob(Job):
    """Needs the hidden state of every slot from `wanted` on. Slots before it may come from the cache."""

    keys: PrefixKeys
    # Whether all jobs of its request have the same prompt.
    shares_prompt = True

    def __init__(self, request: Request, tokens: "array[int]", prompt_length: int, wanted: int) -> None:
        super().__init__(request.priority)
        request.jobs[self] = None
        self.request = request
        self.pool = request.scheduler.pool
        self.tokens = tokens
        self.prompt_length = prompt_length
        self.wanted = wanted
        self.pages = array("i")
        # Slots filled by the steps that have been planned, and by those that have retired.
        self.planned = self.written = 0
        # What the first admission restored.
        self.cached_tokens: int | None = None
        # After an exact repeat, until its first step retires: the page that has the prompt's last state.
        self.source: int | None = None
        self.source_planned = False
        self._promises: list[bytes] = []
        self._awaited = b""

    def words_per_output(self) -> int:
        """The most that one output adds to the step's lists."""
        return 0

    @abstractmethod
    def add_outputs(self, step: Step, state: int, slot: int, count: int) -> int:
        """Asks for the outputs of `count` slots, and returns the index of the first."""

    @abstractmethod
    def take_outputs(self, outcome: Outcome, first: int, count: int) -> None: ...

    @abstractmethod
    def failed(self, error: RequestError) -> None:
        """Tells the frontend."""

    def output_room(self, step: Step) -> int:
        return min(step.draws_left, (step.words_left - len(self.pages)) // max(1, self.words_per_output()))

    def admit(self, headroom: int) -> Admission:
        pool = self.pool
        if self.paused or self._should_wait():
            return Admission.NOT_YET
        found, source = self._look_up()
        if self._should_wait():
            return Admission.NOT_YET
        total = -(-len(self.tokens) // PAGE_SIZE)
        if total > pool.total - pool.pinned:
            return Admission.NOT_YET
        shared = found if source is None else [*found, source]
        spare = pool.available - headroom - sum(not pool.holders(page) for page in shared)
        spare -= total - len(shared)
        # The rest of a part-filled page is about to be written, so it must be the job's own.
        partial = source is not None and self.prompt_length % PAGE_SIZE != 0
        copies = source is not None and partial and bool(spare > 0 or pool.holders(source))
        if spare < copies:
            return Admission.NEEDS_PAGES

        for page in shared:
            pool.share(page)
        self.pages = array("i", found)
        if source is not None and not copies:
            pool.share(source)
            self.pages.append(source)
            if partial:
                pool.forget([source])
                pool.publish(self._end_key(), source)
        self.pages.extend([pool.take() for _ in range(total - len(self.pages))])
        self.source, self.source_planned = source, False
        self.planned = self.written = len(found) * PAGE_SIZE if source is None else self.prompt_length
        self._note_admission()
        return Admission.ADMITTED

    def plan(self, step: Step) -> bool:
        room = self.output_room(step)
        if room < 1:
            return True
        first, start = None, self.planned
        restoring = self.source is not None and not self.source_planned
        if self.source is not None and restoring:
            if (own := self.pages[(start - 1) // PAGE_SIZE]) != self.source:
                step.copy_page(own, self.source)
            first = self.add_outputs(step, self.source, start - 1, 1)
            self.source_planned = True
            room -= 1
        outputs_start = max(start, self.wanted)
        end = min(len(self.tokens), start + step.rows_left, outputs_start + room)
        if end > start:
            state = step.add_pass(self.tokens[start:end], start, self.pages, self.request.adapter_slot)
            if start < self.prompt_length <= end:
                last = self.prompt_length - 1
                step.plan.saves[self.pages[last // PAGE_SIZE]] = state + last - start
            if end > outputs_start:
                index = self.add_outputs(
                    step, state + outputs_start - start, outputs_start, end - outputs_start
                )
                first = index if first is None else first
            self.planned = end
        if restoring or end > start:
            step.entries.append((self, first or 0, self.planned))
        return True

    def retire(self, outcome: Outcome, first: int, end: int) -> None:
        if self.source is not None:
            self.pool.release([self.source])
            self.source = None
        if self.written < self.prompt_length <= end:
            self.pool.publish(self._end_key(), self.pages[(self.prompt_length - 1) // PAGE_SIZE])
        self.mark_written(end)
        if end > self.wanted:
            count, self.wanted = end - self.wanted, end
            self.take_outputs(outcome, first, count)

    def mark_written(self, end: int) -> None:
        for index in range(self.written // PAGE_SIZE, end // PAGE_SIZE):
            self.pool.publish(self.keys.page(self.tokens, index), self.pages[index])
        self.written = end

    def rewind(self) -> None:
        self.planned, self.source_planned = self.written, False

    @property
    def evictable(self) -> bool:
        return bool(self.pages)

    def evict(self) -> None:
        for key in self._promises:
            self.pool.promised.pop(key, None)
        self.pool.release(self.pages if self.source is None else [*self.pages, self.source])
        self.pages, self.source, self._promises = array("i"), None, []
        self.planned = self.written = 0

    def fail(self, error: RequestError) -> None:
        self.request.fail(error)

    def fail_not_finite(self) -> None:
        self.pool.forget(self.pages)
        self.fail(RequestError("MODEL_FAILED", "the model's output is not finite, or no token is allowed"))

    def close(self) -> None:
        self.evict()
        self.request.job_closed(self)

    def _should_wait(self) -> bool:
        """Whether a job that is at least as urgent is about to compute the next page."""
        level = self.pool.promised.get(self._awaited)
        return level is not None and level >= self.level

    def _end_key(self) -> bytes:
        return self.keys.end(self.tokens, self.prompt_length)

    def _look_up(self) -> tuple[list[int], int | None]:
        """The cached pages before `wanted`, and the one that makes this an exact repeat."""
        found: list[int] = []
        for index in range(self.wanted // PAGE_SIZE):
            key = self.keys.page(self.tokens, index)
            if (page := self.pool.find(key)) is None:
                self._awaited = key
                return found, None
            found.append(page)
        self._awaited = b""
        if self.wanted != self.prompt_length - 1:
            return found, None
        if (source := self.pool.find(self._end_key())) is None:
            self._awaited = self._end_key()
        return found, source

    def _note_admission(self) -> None:
        if self.written < self.prompt_length:
            pages = range(self.written // PAGE_SIZE, self.prompt_length // PAGE_SIZE)
            self._promises = [*(self.keys.page(self.tokens, index) for index in pages), self._end_key()]
            self.pool.promised.update(dict.fromkeys(self._promises, self.level))
        self._awaited = b""
        if self.cached_tokens is None:
            self.cached_tokens = min(self.written, self.prompt_length)
            self.request.stats.queue_seconds.observe(time.monotonic() - self.request.arrived)
            if self.request.cached_tokens is None:
                self.request.cached_tokens = self.cached_tokens
