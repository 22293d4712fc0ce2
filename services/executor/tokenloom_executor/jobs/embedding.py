"""Embed: pooled hidden states."""

from array import array

import numpy as np

from tokenloom.v1 import inference_pb2
from tokenloom_executor.jobs.cached import CachedJob
from tokenloom_executor.jobs.multipart import Multipart, Parts
from tokenloom_executor.jobs.request import Request, token_array
from tokenloom_executor.scheduling.plan import StepOutput, SumStates
from tokenloom_executor.scheduling.step import Step


class EmbedWork(Multipart[inference_pb2.EmbedResponse]):
    def __init__(
        self,
        request: Request,
        work_id: int,
        inputs: Parts,
        by_mean: bool,
        normalize: bool,
        dimensions: int = 0,
    ) -> None:
        self.dimensions = dimensions or request.scheduler.limits.hidden_size
        self._inputs, self.by_mean, self.normalize = inputs, by_mean, normalize
        request.flow.promised_tokens = max(len(each.ids) for each in inputs)
        super().__init__(request, work_id, len(inputs), inference_pb2.EmbedResponse())

    def new_part(self, index: int) -> CachedJob:
        return _InputJob(self, token_array(self._inputs[index].ids))


class _InputJob(CachedJob):
    shares_prompt = False

    def __init__(self, work: EmbedWork, tokens: "array[int]") -> None:
        # The cache keeps only a prompt's last state, so a mean runs every row again.
        self._pooled = len(tokens) if work.by_mean else 1
        super().__init__(work.request, work.id, tokens, len(tokens), len(tokens) - self._pooled)
        self._work, self._vector = work, work.response.embeddings.add()
        self._total = np.zeros(work.dimensions)

    def output_room(self, step: Step) -> int:
        return step.rows_left if step.fits(self.cache) else 0

    def add_outputs(self, step: Step, state: int, slot: int, count: int) -> int:
        return step.add_read(SumStates(state, count))

    def take_outputs(self, output: StepOutput, first: int, count: int) -> None:
        self._total += output.reads[first][: self._work.dimensions]
        if not np.isfinite(self._total).all():
            self.fail_not_finite()
        elif self.next_output == len(self.tokens):
            divisor = (float(np.linalg.norm(self._total)) or 1.0) if self._work.normalize else self._pooled
            self._vector.values.extend((self._total / divisor).tolist())
            self._work.response.usage.prompt_tokens += self.prompt_length
            self._work.response.usage.cached_tokens += self.cached_tokens or 0
            self._work.finish(self)
