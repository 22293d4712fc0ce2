"""One choice of a Generate call."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import RequestError
from tokenloom_executor.cache.manager import Admission
from tokenloom_executor.constraints.constraint import Constraint
from tokenloom_executor.jobs.cached import CachedJob, Progress
from tokenloom_executor.jobs.request import Request, token_array
from tokenloom_executor.jobs.results import Logprobs
from tokenloom_executor.scheduling.plan import StepOutput
from tokenloom_executor.scheduling.sampling import DrawSpec
from tokenloom_executor.scheduling.step import Step
from tokenloom_kernels.layout import NO_TOKEN, PAGE_SIZE


@dataclass(frozen=True)
class GenerationParams:
    """What the choices of one request share."""

    prompt: "array[int]"
    max_tokens: int
    min_tokens: int
    ending_ids: frozenset[int]
    logprobs: int | None
    # The bias until `min_tokens`, which also bans the ending ids.
    early_bias: bytes


class GenerationJob(CachedJob):
    def __init__(
        self, request: Request, work_id: int, params: GenerationParams, spec: DrawSpec, output: Iterable[int]
    ) -> None:
        """`output` is what another executor has generated, if the choice is being resumed."""
        tokens = params.prompt + token_array(output)
        super().__init__(request, work_id, tokens, len(params.prompt), len(tokens) - 1)
        self.params, self.results = params, request.results
        self.spec, self._early_spec = spec, replace(spec, bias=params.early_bias)
        self.finishes_draws = bool(spec.penalized or spec.mask_size)
        self.constraint: Constraint | None = None
        self._started = False
        # The index of the newest draw, whose token may not be known yet.
        self._draw = 0
        self._max_length = min(
            self.prompt_length + params.max_tokens, request.scheduler.limits.context_length
        )
        self.allowed_length = 0
        # One that only the context limits can't be promised all of it, or no session could hold a page.
        if self._max_length < request.scheduler.limits.context_length:
            self.flow.promised_tokens = self._max_length - 1

    def grant(self, credit: int) -> None:
        self.allowed_length = max(self.allowed_length, min(self.prompt_length + credit, self._max_length))

    def start(self, constraint: Constraint | None = None) -> None:
        if constraint is not None:
            self.constraint = constraint
            for token in self.tokens[self.prompt_length :]:
                constraint.advance(token)
        # A resumed choice may have nothing left to do.
        self._finish_if_over()
        if not self.done:
            super().start()

    def admit(self, headroom: int) -> Admission:
        if self.cache.could_fit(len(self.tokens)):
            return super().admit(headroom)
        # It has filled every page that sessions leave.
        self._finish(inference_pb2.FINISH_REASON_CONTEXT_FULL)
        return Admission.NOT_YET

    @property
    def prefilling(self) -> bool:
        return self.planned < len(self.tokens) - 1 or self.repeating

    @property
    def answering(self) -> bool:
        return len(self.tokens) > self.prompt_length

    def spec_at(self, position: int) -> DrawSpec:
        return self._early_spec if position < self.params.min_tokens else self.spec

    def output_room(self, step: Step, drafts: int = 0) -> int:
        return step.room_for_draws(self.cache, self._early_spec, len(self.tokens) + drafts)

    def plan(self, step: Step) -> Progress | None:
        """Decodes one token. This and `retire` are the executor's hottest Python."""
        slot, tokens, cache = self.planned, self.tokens, self.cache
        known, end = len(tokens), slot + 1
        if end < known or slot < self.prompt_length or self.repeating:
            return super().plan(step)
        if end >= self.allowed_length or (slot == cache.capacity and cache.grow(end) < end):
            return None
        token, position = tokens[slot] if slot < known else None, end - self.prompt_length
        spec = self._early_spec if position < self.params.min_tokens else self.spec
        draw = step.add_decode(token, self._draw, slot, cache, self.request.adapter_slot, spec, position)
        if draw is None:
            return None
        if self.request.images:
            self.request.images.finish_pass(step, range(slot, end))
        if cache.states:
            step.add_recurrence(cache.states.advance(slot, end, end))
        self._draw, self.planned = draw, end
        return draw, end

    def add_outputs(self, step: Step, state: int, slot: int, count: int) -> int:
        position = slot + 1 - self.prompt_length
        self._draw = step.add_draw(state, self.spec_at(position), position, slot + 1)
        return self._draw

    def finish_draws(self, step: Step, part: Progress) -> None:
        draw, end = part
        try:
            # A chunk from the middle of a prompt has no draw.
            if end >= len(self.tokens):
                self.finish_draw(step, draw, self.tokens)
        except RequestError as error:
            self.fail(error)

    def finish_draw(self, step: Step, draw: int, history: "array[int]") -> None:
        if self.spec.penalized:
            step.set_history(draw, history, self.prompt_length)
        if self.constraint is not None and (allowed := self.constraint.allowed()) is not None:
            step.set_allowed(draw, allowed[: self.spec.mask_size].tobytes())

    def retire(self, output: StepOutput, part: Progress) -> None:
        draw, end = part
        # The cache needs to hear only of a prompt's end and of full pages, unless it has recurrent states.
        if (
            end % PAGE_SIZE
            and end == self.computed + 1 == len(self.tokens) > self.prompt_length
            and not self.cache.states
        ):
            self.computed = self.next_output = end
            self.take_outputs(output, draw, 1)
        else:
            super().retire(output, part)

    def take_outputs(self, output: StepOutput, first: int, count: int) -> None:
        token = output.tokens[first]
        if token == NO_TOKEN:
            self.fail_not_finite()
            return
        results, params = self.results, self.params
        if not self._started:
            self._started, results.started[self.id] = True, self.request.cached_tokens or 0
        if params.logprobs is not None:
            drawn, top = output.results[first], min(params.logprobs, self.request.token_range.count)
            results.logprobs[len(results.token_ids)] = Logprobs(
                float(drawn["logprob"]), drawn["top_ids"][:top].tolist(), drawn["top_logprobs"][:top].tolist()
            )
        results.sequence_ids.append(self.id)
        results.token_ids.append(token)
        self.tokens.append(token)
        if token in params.ending_ids:
            self._finish(inference_pb2.FINISH_REASON_STOP)
        elif self.constraint is not None:
            self.constraint.advance(token)
            self._finish_if_over()
        elif len(self.tokens) >= self._max_length:
            self._finish_if_over()

    def abort(self) -> None:
        self.request.scheduler.remove(self)

    def _finish_if_over(self) -> None:
        if self.constraint is not None and self.constraint.complete:
            self._finish(inference_pb2.FINISH_REASON_STOP)
        elif len(self.tokens) - self.prompt_length >= self.params.max_tokens:
            self._finish(inference_pb2.FINISH_REASON_LENGTH)
        elif len(self.tokens) >= self._max_length:
            self._finish(inference_pb2.FINISH_REASON_CONTEXT_FULL)

    def _finish(self, reason: inference_pb2.FinishReason) -> None:
        self.results.ended[self.id] = reason
        self.abort()
