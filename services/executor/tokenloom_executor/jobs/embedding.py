"""Embed: pooled hidden states."""

from array import array

import numpy as np

from tokenloom.executor.v1 import executor_pb2
from tokenloom_executor.jobs.answer import Part, Question
from tokenloom_executor.jobs.request import Request, token_array
from tokenloom_executor.scheduling.plan import Outcome, SumStates
from tokenloom_executor.scheduling.step import Step


class Embedding(Question):
    def __init__(self, request: Request, message: executor_pb2.Embedding, by_mean: bool) -> None:
        self.message = message
        self.by_mean = by_mean
        super().__init__(request, message.id, len(message.inputs))

    def new_part(self, index: int) -> Part:
        return _Input(self, token_array(self.message.inputs[index].ids))


class _Input(Part):
    shares_prompt = False

    def __init__(self, question: Embedding, tokens: "array[int]") -> None:
        # The cache keeps only a prompt's last state, so a mean runs every row again.
        self.pooled = len(tokens) if question.by_mean else 1
        super().__init__(question, tokens, len(tokens), wanted=len(tokens) - self.pooled)
        self.normalize = question.message.normalize
        self.total = np.zeros(self.request.scheduler.limits.hidden_size)
        self.vector = question.answer.embed.embeddings.add()

    def output_room(self, step: Step) -> int:
        return step.rows_left if step.words_left >= len(self.pages) else 0

    def add_outputs(self, step: Step, state: int, slot: int, count: int) -> int:
        step.plan.reads.append(SumStates(state, count))
        return len(step.plan.reads) - 1

    def take_outputs(self, outcome: Outcome, first: int, count: int) -> None:
        self.total += outcome.reads[first]
        if not np.isfinite(self.total).all():
            self.fail_not_finite()
        elif self.wanted == len(self.tokens):
            divisor = (float(np.linalg.norm(self.total)) or 1.0) if self.normalize else self.pooled
            self.vector.values.extend((self.total / divisor).tolist())
            usage = self.question.answer.embed.usage
            usage.prompt_tokens += self.prompt_length
            usage.cached_tokens += self.cached_tokens or 0
            self.question.finish(self)
