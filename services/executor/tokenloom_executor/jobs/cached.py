"""A job that runs a list of tokens through the model, using and feeding the prefix cache."""

import time
from abc import abstractmethod
from array import array

from tokenloom_common.failures import RequestError
from tokenloom_executor.cache.manager import Admission, SequenceCache
from tokenloom_executor.jobs.request import Request
from tokenloom_executor.scheduling.job import Job, not_finite
from tokenloom_executor.scheduling.plan import StepOutput
from tokenloom_executor.scheduling.step import Step

# The index of a job's first output in a step, and how many of its tokens have been run once that retires.
Progress = tuple[int, int]


class CachedJob(Job[Progress]):
    """Needs the hidden state of every token from `next_output` on. Earlier ones may come from the cache."""

    # Whether all jobs of its request have the same prompt.
    shares_prompt = True

    def __init__(
        self, request: Request, work_id: int, tokens: "array[int]", prompt_length: int, next_output: int
    ) -> None:
        super().__init__(request.flow)
        request.jobs[self] = self.id = work_id
        self.request = request
        self.cache = SequenceCache(request.scheduler.cache)
        self.tokens = tokens
        self.prompt_length = prompt_length
        self.next_output = next_output
        # It pauses when it has this many tokens.
        self.allowed_length = len(tokens) + 1
        # Tokens run by the steps that have been planned, and by those that have retired.
        self.planned = self.computed = 0
        # What its first admission found in the cache.
        self.cached_tokens: int | None = None
        # True after an exact repeat of the prompt, until the output from its saved state has been planned.
        self.repeating = False

    @abstractmethod
    def output_room(self, step: Step) -> int:
        """How many outputs fit in the step, beside one pass."""

    @abstractmethod
    def add_outputs(self, step: Step, state: int, slot: int, count: int) -> int:
        """Asks for the outputs of `count` slots, and returns the index of the first."""

    @abstractmethod
    def take_outputs(self, output: StepOutput, first: int, count: int) -> None: ...

    def start(self) -> None:
        keys = self.request.keys
        limits = self.request.scheduler.limits
        if self.shares_prompt:
            self.flow.shared_blocks = limits.layout.shared_blocks(self.prompt_length)
            # The first job hashes the prompt, and the others' forks then have the result.
            keys.end(self.tokens, self.prompt_length)
        self.cache = SequenceCache(self.request.scheduler.cache, keys.fork(), self.level)
        self.cache.on_restored = self._restored
        if recurrent := limits.recurrent:
            self.state_blocks = recurrent.state_pages * limits.layout.groups
        tokens, images = max(self.length, self.flow.promised_tokens), self.request.images
        if self.cache.could_fit(tokens, images.extra_blocks(limits.layout, tokens) if images else 0):
            self.request.scheduler.add(self)
        else:
            pool = self.request.scheduler.cache
            message = f"no room for {tokens} tokens: sessions hold {pool.pinned} of the {pool.total} KV pages"
            self.fail(RequestError("OUT_OF_PAGES", message))

    @property
    def paused(self) -> bool:
        return len(self.tokens) >= self.allowed_length

    @property
    def restoring(self) -> bool:
        return self.cache.restoring

    @property
    def starved(self) -> bool:
        images = self.request.images
        end = images.reach(self.planned) if images else self.planned + 1
        return self.cache.capacity < end < self.allowed_length and not self.cache.can_grow

    @property
    def blocks(self) -> int:
        return self.cache.size and self.cache.blocks + self.state_blocks

    @property
    def length(self) -> int:
        return len(self.tokens)

    def admit(self, headroom: int) -> Admission:
        if self.paused:
            return Admission.NOT_YET
        admission = self.cache.admit(self.tokens, self.prompt_length, self.next_output, headroom)
        if admission is Admission.ADMITTED:
            self.computed = self.cache.written
            self._plan_from_computed()
            if not self.restoring:
                self._count_start()
        return admission

    def _restored(self, complete: bool) -> None:
        if complete:
            self._count_start()
        elif not self.done:
            # Its next admission finds what did arrive.
            self.request.scheduler.requeue(self)

    def _count_start(self) -> None:
        if self.cached_tokens is None:
            self.cached_tokens = min(self.computed, self.prompt_length)
            self.request.stats.queue_seconds.observe(time.monotonic() - self.request.arrived)
        if self.request.cached_tokens is None:
            self.request.cached_tokens = self.cached_tokens
            self.request.queue_seconds = time.monotonic() - self.request.arrived

    def plan(self, step: Step) -> Progress | None:
        cache, start, first = self.cache, self.planned, None
        outputs_start = max(start, self.next_output)
        end, images = min(len(self.tokens), start + step.rows_left), self.request.images
        # All pages are taken first, since the step must have room for their tables.
        end = min(end, cache.grow(images.reach(end - 1) if images else end))
        if (room := self.output_room(step)) < 1:
            return None
        if self.repeating and (repeat := cache.repeat()):
            state, copies = repeat
            step.copy_blocks(copies)
            first, self.repeating, room = self.add_outputs(step, state, start - 1, 1), False, room - 1
        end, pieces = min(end, outputs_start + room), len(step.plan.tower_pieces)
        if images:
            end = images.prepare(self, step, range(start, end), self.request.adapter_slot, cache.capacity)
        if end <= start:
            return None if first is None and pieces == len(step.plan.tower_pieces) else (first or 0, start)
        state = step.add_pass(self.tokens[start:end], start, cache, self.request.adapter_slot)
        if images:
            images.finish_pass(step, range(start, end))
        if cache.states:
            step.add_recurrence(cache.states.advance(start, end, len(self.tokens)))
        if start < self.prompt_length <= end:
            step.save_state(cache.prompt_state(self.prompt_length), state + self.prompt_length - 1 - start)
        if end > outputs_start:
            index = self.add_outputs(step, state + outputs_start - start, outputs_start, end - outputs_start)
            first = index if first is None else first
        self.planned = end
        return first or 0, end

    def retire(self, output: StepOutput, part: Progress) -> None:
        first, self.computed = part
        self.cache.commit(self.tokens, self.prompt_length, self.computed)
        if (count := self.computed - self.next_output) > 0:
            self.next_output = self.computed
            self.take_outputs(output, first, count)

    def rewind(self) -> None:
        if self.cache.states and not self.cache.states.rewind():
            self.request.scheduler.requeue(self)
        else:
            self._plan_from_computed()

    def _plan_from_computed(self) -> None:
        self.planned, self.repeating = self.computed, self.cache.repeat() is not None

    def evict(self) -> None:
        self.cache.free()
        if self.request.images:
            self.request.images.features.release(self)
        self.planned = self.computed = 0

    def fail(self, error: RequestError) -> None:
        self.request.fail(error)

    def fail_not_finite(self) -> None:
        self.cache.discard(self.tokens)
        self.fail(not_finite())

    def close(self) -> None:
        self.evict()
        # Without this circle, the job's tokens are freed at once.
        self.cache.on_restored = None
        self.request.job_closed(self)
