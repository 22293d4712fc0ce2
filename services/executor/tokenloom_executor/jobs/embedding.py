"""Embed and Rerank: pooled hidden states."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tokenloom.v1 import inference_pb2
from tokenloom_executor.jobs.cached import CachedJob
from tokenloom_executor.jobs.encoding import EncodingJob
from tokenloom_executor.jobs.multipart import Multipart, PartJob, Parts
from tokenloom_executor.jobs.pooled import PooledInput
from tokenloom_executor.jobs.request import Request, token_array
from tokenloom_executor.pooling import Pooler, unit_length
from tokenloom_executor.scheduling.job import not_finite
from tokenloom_executor.scheduling.plan import StepOutput
from tokenloom_executor.scheduling.step import Step

# An encoder's inputs hold no pages, and a GPU's step takes hundreds of short ones.
MAX_OPEN_ENCODINGS = 1024


@dataclass(frozen=True)
class EmbedParams:
    inputs: Parts
    pooler: Pooler
    encoder: bool
    normalize: bool
    # 0 keeps all.
    dimensions: int
    # Each is empty, or has an entry for every input.
    prefix_lengths: Sequence[int]
    second_segments: Sequence[int]


class EmbedWork(Multipart[inference_pb2.EmbedResponse]):
    def __init__(self, request: Request, work_id: int, params: EmbedParams) -> None:
        self._params = params
        if params.encoder:
            self.most_open = MAX_OPEN_ENCODINGS
        else:
            request.flow.promised_tokens = max(len(each.ids) for each in params.inputs)
        super().__init__(request, work_id, len(params.inputs), inference_pb2.EmbedResponse())

    def new_part(self, index: int) -> PartJob:
        params, tokens = self._params, token_array(self._params.inputs[index].ids)
        self.response.embeddings.add()
        self.response.usage.prompt_tokens += len(tokens)
        while len(tokens) > 1 and tokens[-1] == params.pooler.padding_id:
            tokens.pop()
        pooled = PooledInput(
            params.pooler, len(tokens), params.prefix_lengths[index] if params.prefix_lengths else 0
        )
        finish = partial(self._finish_input, index, pooled)
        if params.encoder:
            second_segment = params.second_segments[index] if params.second_segments else len(tokens)
            return EncodingJob(self.request, self.id, tokens, second_segment, pooled, finish)
        return _InputJob(self.request, self.id, tokens, pooled, finish)

    def _finish_input(self, index: int, pooled: PooledInput, job: PartJob) -> None:
        vector = pooled.vector()[: self._params.dimensions or None]
        if not np.isfinite(vector).all():
            job.fail(not_finite())
            return
        vector = unit_length(vector) if self._params.normalize else vector
        self.response.embeddings[index].values.extend(vector.tolist())
        self.response.usage.cached_tokens += job.cached_tokens or 0
        self.finish(job)


class _InputJob(CachedJob):
    """A decoder's input. The cache keeps only a prompt's last state, so a mean runs every row again."""

    shares_prompt = False

    def __init__(
        self,
        request: Request,
        work_id: int,
        tokens: "array[int]",
        pooled: PooledInput,
        finish: Callable[[CachedJob], None],
    ) -> None:
        super().__init__(request, work_id, tokens, len(tokens), pooled.first_slot)
        self._pooled, self._finish = pooled, finish

    def output_room(self, step: Step) -> int:
        return step.rows_left if step.fits(self.cache) else 0

    def add_outputs(self, step: Step, state: int, slot: int, count: int) -> int:
        return self._pooled.add_reads(step, state, range(slot, slot + count))

    def take_outputs(self, output: StepOutput, first: int, count: int) -> None:
        if not self._pooled.take_reads(output, first, range(self.next_output - count, self.next_output)):
            self.fail_not_finite()
        elif self.next_output == len(self.tokens):
            self._finish(self)
