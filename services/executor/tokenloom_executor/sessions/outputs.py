"""What a pass can be asked for at a row."""

import secrets
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tokenloom.internal.failures import bad_field
from tokenloom.internal.field_checks import check_finite, check_ids, check_sampling
from tokenloom.v1 import common_pb2, session_pb2
from tokenloom_executor.link import Link
from tokenloom_executor.scheduling import sampling
from tokenloom_executor.scheduling.plan import Distributions, Outcome
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.sessions.command import not_finite
from tokenloom_kernels.layout import MAX_TOP_LOGPROBS, NO_TOKEN

DEFAULT_TOP_K = 32
_GREEDY = common_pb2.Sampling(temperature=0).SerializeToString()
_PENALTIES = {"repetition_penalty": (0, 1), "presence_penalty": (0,), "frequency_penalty": (0,)}


class Output(ABC):
    # What it takes of a step.
    draws = 1
    words = 0

    def __init__(self, row: int, result: session_pb2.OutputResult) -> None:
        self.row = row
        self.result = result

    @abstractmethod
    def add(self, step: Step, state: int) -> None: ...

    @abstractmethod
    def take(self, outcome: Outcome) -> None: ...


class Sample(Output):
    def __init__(
        self,
        row: int,
        result: session_pb2.OutputResult,
        request: common_pb2.Sampling,
        position: int,
        link: Link,
        vocab_size: int,
    ) -> None:
        super().__init__(row, result)
        field = "forward.outputs.sample"
        check_sampling(request, vocab_size, field)
        for name, neutral in _PENALTIES.items():
            if getattr(request, name) not in neutral:
                raise bad_field(f"{field}.{name}", "needs a history, which a pass lacks: use logit_bias")
        settings = common_pb2.Sampling()
        settings.CopyFrom(request)
        settings.ClearField("logit_bias")
        settings.DiscardUnknownFields()
        self._seed = request.seed if request.HasField("seed") else secrets.randbits(53)
        if request.temperature or not request.HasField("temperature"):
            settings.seed = self._seed
        self._record = _record(settings.SerializeToString(), link.token_count, 0)
        self._bias = sampling.bias_words(request.logit_bias, link.hello.missing_token_ids, link.token_count)
        self._position, self.words = position, len(self._bias) // 4
        # Until its step retires, this is the next plan's name for it.
        self.token = 0

    def add(self, step: Step, state: int) -> None:
        index = step.add_draw(state, self._record, self._position)
        self.token = ~index
        if self._bias:
            sampling.attach_bias(step.draws, index, self._bias)
            step.words_left -= self.words

    def take(self, outcome: Outcome) -> None:
        index, sample = ~self.token, self.result.sample
        if outcome.tokens[index] == NO_TOKEN:
            raise not_finite()
        sample.token_id = self.token = outcome.tokens[index]
        sample.logprob, sample.seed = outcome.results["logprob"][index].item(), self._seed
        # The queue keeps its last sample, and a part of a response would keep all of it.
        del self.result, self._bias


class Samples(NamedTuple):
    """A queue's."""

    drawn: int
    last: Sample | None


def top_k_of(request: session_pb2.DistributionSpec, link: Link) -> int:
    return min(request.top_k if request.HasField("top_k") else DEFAULT_TOP_K, link.token_count)


class Distribution(Output):
    def __init__(
        self,
        row: int,
        result: session_pb2.OutputResult,
        request: session_pb2.DistributionSpec,
        link: Link,
        vocab_size: int,
    ) -> None:
        super().__init__(row, result)
        field = "forward.outputs.distribution"
        temperature = request.temperature if request.HasField("temperature") else 1.0
        check_finite(temperature, f"{field}.temperature")
        if temperature <= 0:
            raise bad_field(f"{field}.temperature", f"must be above 0, not {temperature:g}")
        self._ids = request.token_ids[:]
        check_ids(self._ids, vocab_size, f"{field}.token_ids")
        self._temperature, self._token_count = temperature, link.token_count
        self._top_k = top_k_of(request, link)
        # The sampler gives the usual kind, from logits that it computes along with everyone else's.
        self._by_sampler = temperature == 1 and self._top_k <= MAX_TOP_LOGPROBS and not self._ids

    def add(self, step: Step, state: int) -> None:
        if self._by_sampler:
            self._index = step.add_draw(state, _record(_GREEDY, self._token_count, self._top_k), 0)
            return
        reads = step.plan.reads
        read = reads[-1] if reads else None
        if not isinstance(read, Distributions):
            reads.append(read := Distributions())
        self._index, self._start = len(reads) - 1, read.words
        read.add(state, self._temperature, self._token_count, self._top_k, self._ids)
        step.draws_left -= 1

    def take(self, outcome: Outcome) -> None:
        top_k = self._top_k
        if self._by_sampler:
            result = outcome.results[self._index]
            if result["token"] == NO_TOKEN:
                raise not_finite()
            best, logprobs = result["top_ids"][:top_k], result["top_logprobs"][:top_k]
        else:
            words = outcome.reads[self._index][self._start :][: 2 * top_k + len(self._ids)]
            best, logprobs = words[:top_k], words[top_k:].view(np.float32)
            if np.isnan(logprobs).any():
                raise not_finite()
        self.result.distribution.token_ids.extend([*best.tolist(), *self._ids])
        self.result.distribution.logprobs.extend(logprobs.tolist())


class Stored(Output):
    draws = 0
    target: int

    def add(self, step: Step, state: int) -> None:
        step.plan.saves[self.target] = state

    def take(self, outcome: Outcome) -> None:
        pass


@lru_cache(maxsize=1024)
def _record(settings: bytes, token_count: int, top_k: int) -> bytes:
    """Making one costs as much as the rest of a pass's checks, and a decode loop repeats the same one."""
    return sampling.draw_record(common_pb2.Sampling.FromString(settings), 0, token_count, top_k)
