"""One choice of a Generate call."""

from array import array
from typing import TYPE_CHECKING

from tokenloom.executor.v1 import executor_pb2
from tokenloom.internal.failures import RequestError
from tokenloom.v1 import common_pb2, inference_pb2
from tokenloom_executor.jobs.cached import CachedJob
from tokenloom_executor.jobs.request import Request, token_array
from tokenloom_executor.scheduling import sampling
from tokenloom_executor.scheduling.plan import Draws, Outcome
from tokenloom_executor.scheduling.step import Step
from tokenloom_kernels.layout import NO_TOKEN, PAGE_SIZE

if TYPE_CHECKING:
    from tokenloom_executor.constraints import Constraint


class Rules:
    """A Generation message, in the form that its choices need on every step."""

    def __init__(self, message: executor_pb2.Generation, hello: executor_pb2.Hello) -> None:
        self.prompt = token_array(message.prompt)
        self.sampling = common_pb2.Sampling()
        self.sampling.CopyFrom(message.sampling)
        self.logprobs = message.logprobs if message.HasField("logprobs") else None
        self.max_tokens = message.max_tokens if message.HasField("max_tokens") else 1 << 32
        self.min_tokens = message.min_tokens
        self.ending_ids = frozenset(message.ending_ids)
        self.penalized = sampling.has_penalties(message.sampling)
        bias, missing = message.sampling.logit_bias, hello.missing_token_ids
        self.bias = self.early_bias = sampling.bias_words(bias, missing, hello.token_count)
        if self.min_tokens:
            self.early_bias = sampling.bias_words(bias, [*missing, *self.ending_ids], hello.token_count)
        self.mask_words = -(-hello.token_count // 32) if message.grammar else 0


class Generation(CachedJob):
    def __init__(self, request: Request, rules: Rules, sequence: executor_pb2.Sequence) -> None:
        tokens = rules.prompt + token_array(sequence.output)
        super().__init__(request, tokens, len(rules.prompt), wanted=len(tokens) - 1)
        self.id = sequence.id
        self.link = request.link
        self.rules = rules
        self.record = sampling.draw_record(
            rules.sampling, sequence.choice, self.link.token_count, rules.logprobs
        )
        self.constraint: Constraint | None = None
        self.started = False
        self.late = bool(rules.penalized or rules.early_bias or rules.mask_words)
        # The index of the newest draw, whose token may not be known yet.
        self.draw = 0
        context_length = request.scheduler.limits.context_length
        self.full_length = min(self.prompt_length + rules.max_tokens, context_length)
        self.allowed_length = 0
        self.grant(sequence.credit)
        self.link.work[self.id] = self

    def grant(self, credit: int) -> None:
        self.allowed_length = max(self.allowed_length, min(self.prompt_length + credit, self.full_length))

    def constrain(self, constraint: "Constraint") -> None:
        self.constraint = constraint
        for token in self.tokens[self.prompt_length :]:
            constraint.advance(token)

    @property
    def bulk(self) -> bool:
        return self.planned < len(self.tokens) - 1 or (self.source is not None and not self.source_planned)

    @property
    def paused(self) -> bool:
        return len(self.tokens) >= self.allowed_length

    @property
    def answering(self) -> bool:
        return len(self.tokens) > self.prompt_length

    def words_per_output(self) -> int:
        rules = self.rules
        # A penalty's history may grow by the token in flight.
        return (
            len(rules.early_bias) // 4
            + rules.mask_words
            + rules.penalized * max(self.planned + 1, len(self.tokens))
        )

    def plan(self, step: Step) -> bool:
        """Decodes one token. This and `retire` are the executor's hottest Python."""
        slot, tokens, pages = self.planned, self.tokens, self.pages
        known = len(tokens)
        if slot < known - 1 or slot < self.prompt_length or not (self.source is None or self.source_planned):
            return super().plan(step)
        if slot + 1 >= self.allowed_length:
            return True
        if step.words_left <= len(pages) + (self.words_per_output() if self.late else 0):
            return True
        if slot == len(pages) * PAGE_SIZE:
            if not self.pool.available:
                return False
            pages.append(self.pool.take())
        token = tokens[slot] if slot < known else ~self.draw
        self.planned = end = slot + 1
        adapter = self.request.adapter_slot
        self.draw = step.add_decode(token, slot, pages, adapter, self.record, end - self.prompt_length)
        step.entries.append((self, self.draw, end))
        if self.late:
            self._finish_later(step, end)
        return True

    def add_outputs(self, step: Step, state: int, slot: int, count: int) -> int:
        self.draw = step.add_draw(state, self.record, slot + 1 - self.prompt_length)
        if self.late:
            self._finish_later(step, slot + 1)
        return self.draw

    def _finish_later(self, step: Step, end: int) -> None:
        step.words_left -= self.words_per_output()
        step.late.append((self, self.draw, end))

    def finish_draws(self, draws: Draws, first: int, end: int) -> None:
        try:
            self.finish_draw(draws, first, self.tokens)
        except RequestError as error:
            self.fail(error)

    def finish_draw(self, draws: Draws, index: int, history: "array[int]") -> None:
        rules = self.rules
        early = len(history) - self.prompt_length < rules.min_tokens
        if bias := rules.early_bias if early else rules.bias:
            sampling.attach_bias(draws, index, bias)
        if rules.penalized:
            sampling.attach_history(draws, index, history, self.prompt_length)
        if self.constraint is not None and (allowed := self.constraint.allowed()) is not None:
            sampling.attach_allowed(draws, index, allowed[: rules.mask_words].tobytes())

    def retire(self, outcome: Outcome, first: int, end: int) -> None:
        if end % PAGE_SIZE and end == self.written + 1 == len(self.tokens) > self.prompt_length:
            self.written = self.wanted = end
            self.take_outputs(outcome, first, 1)
        else:
            super().retire(outcome, first, end)

    def take_outputs(self, outcome: Outcome, first: int, count: int) -> None:
        token = outcome.tokens[first]
        if token == NO_TOKEN:
            self.fail_not_finite()
            return
        link, rules = self.link, self.rules
        if not self.started:
            self.started = True
            link.news.started_ids.append(self.id)
            link.news.cached_tokens.append(self.request.cached_tokens or 0)
        if rules.logprobs is not None:
            result, top = outcome.results[first], min(rules.logprobs, link.token_count)
            link.news.scores.add(
                entry=len(link.token_ids),
                logprob=float(result["logprob"]),
                top_ids=result["top_ids"][:top].tolist(),
                top_logprobs=result["top_logprobs"][:top].tolist(),
            )
        link.sequence_ids.append(self.id)
        link.token_ids.append(token)
        self.tokens.append(token)
        if token in rules.ending_ids:
            self.finish(inference_pb2.FINISH_REASON_STOP)
        elif self.constraint is not None:
            self._advance(self.constraint, token)
        elif len(self.tokens) >= self.full_length:
            self.finish_if_over()

    def finish_if_over(self) -> None:
        if self.constraint is not None and self.constraint.complete:
            self.finish(inference_pb2.FINISH_REASON_STOP)
        elif len(self.tokens) - self.prompt_length >= self.rules.max_tokens:
            self.finish(inference_pb2.FINISH_REASON_LENGTH)
        elif len(self.tokens) >= self.full_length:
            self.finish(inference_pb2.FINISH_REASON_CONTEXT_FULL)

    def finish(self, reason: inference_pb2.FinishReason) -> None:
        self.link.news.finished_ids.append(self.id)
        self.link.news.finish_reasons.append(reason)
        self.abort()

    def abort(self) -> None:
        self.link.work.pop(self.id, None)
        self.request.scheduler.remove(self)

    def report(self, news: executor_pb2.Step, failure: common_pb2.Failure) -> None:
        news.failed_ids.append(self.id)
        news.failures.append(failure)

    def failed(self, error: RequestError) -> None:
        del self.link.work[self.id]
        self.report(self.link.news, error.to_failure())

    def _advance(self, constraint: "Constraint", token: int) -> None:
        try:
            constraint.advance(token)
            self.finish_if_over()
        except RequestError as error:
            self.fail(error)
