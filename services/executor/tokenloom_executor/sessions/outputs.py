"""What a pass can be asked for at a row."""

import secrets
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tokenloom.v1 import common_pb2, session_pb2
from tokenloom_common.failures import bad_field
from tokenloom_common.field_checks import check_finite, check_ids, check_sampling
from tokenloom_executor.scheduling import sampling
from tokenloom_executor.scheduling.job import not_finite
from tokenloom_executor.scheduling.plan import StepOutput
from tokenloom_executor.scheduling.sampling import DrawSpec, TokenRange
from tokenloom_executor.scheduling.step import Step
from tokenloom_kernels.layout import MAX_TOP_LOGPROBS, NO_TOKEN

DEFAULT_TOP_K = 32
_GREEDY = common_pb2.Sampling(temperature=0).SerializeToString()
_PENALTIES = {"repetition_penalty": (0, 1), "presence_penalty": (0,), "frequency_penalty": (0,)}


class Output(ABC):
    # None if it needs no logits.
    spec: DrawSpec | None = None

    def __init__(self, row: int, result: session_pb2.OutputResult) -> None:
        self.row = row
        self.result = result

    @abstractmethod
    def add(self, step: Step, state: int) -> None: ...

    @abstractmethod
    def take(self, step_output: StepOutput) -> None: ...


class DrawnToken:
    """What `last_sampled` reads: an index among a step's draws, and the token once that step has retired."""

    draw = 0
    token: int | None = None


class Sample(Output, DrawnToken):
    def __init__(
        self,
        row: int,
        result: session_pb2.OutputResult,
        request: common_pb2.Sampling,
        position: int,
        token_range: TokenRange,
        vocab_size: int,
    ) -> None:
        super().__init__(row, result)
        field = "forward.outputs.sample"
        check_sampling(request, vocab_size, field)
        if request.model_defaults:
            raise bad_field(f"{field}.model_defaults", "is for Generate: a pass gives its own settings")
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
        record = _record(settings.SerializeToString(), token_range.count, 0)
        self.spec = DrawSpec(record, sampling.pack_bias(request.logit_bias, token_range))
        self._position = position

    def add(self, step: Step, state: int) -> None:
        assert self.spec
        self.draw, self.token = step.add_draw(state, self.spec, self._position), None

    def take(self, step_output: StepOutput) -> None:
        sample = self.result.sample
        if step_output.tokens[self.draw] == NO_TOKEN:
            raise not_finite()
        sample.token_id = self.token = step_output.tokens[self.draw]
        sample.logprob, sample.seed = step_output.results["logprob"][self.draw].item(), self._seed
        # The queue keeps its last sample, and a part of a response would keep all of it alive.
        del self.result, self.spec


class Samples(NamedTuple):
    """How many samples a queue has drawn, and the last of them."""

    drawn: int
    last: DrawnToken | None

    @classmethod
    def after(cls, drawn: int, token: int) -> "Samples":
        """Those that another executor drew."""
        last = DrawnToken()
        last.token = token
        return cls(drawn, last if drawn else None)


def top_k_of(request: session_pb2.DistributionSpec, token_range: TokenRange) -> int:
    return min(request.top_k if request.HasField("top_k") else DEFAULT_TOP_K, token_range.count)


class Distribution(Output):
    def __init__(
        self,
        row: int,
        result: session_pb2.OutputResult,
        request: session_pb2.DistributionSpec,
        token_range: TokenRange,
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
        self._temperature, self._token_count = temperature, token_range.count
        self._top_k = top_k_of(request, token_range)
        # The sampler can give the usual kind, and shares one product for the logits with every other draw.
        self._by_sampler = temperature == 1 and self._top_k <= MAX_TOP_LOGPROBS and not self._ids
        self.spec = DrawSpec(_record(_GREEDY, token_range.count, self._top_k if self._by_sampler else 0))

    def add(self, step: Step, state: int) -> None:
        if self._by_sampler and self.spec:
            self._index = step.add_draw(state, self.spec, 0)
        else:
            settings = self._temperature, self._token_count, self._top_k, self._ids
            self._index, self._place = step.add_distribution(state, *settings)

    def take(self, step_output: StepOutput) -> None:
        top_k = self._top_k
        if self._by_sampler:
            result = step_output.results[self._index]
            if result["token"] == NO_TOKEN:
                raise not_finite()
            best, logprobs = result["top_ids"][:top_k], result["top_logprobs"][:top_k]
        else:
            read = step_output.reads[self._index][self._place]
            best, logprobs = read[:top_k], read[top_k:].view(np.float32)
            if np.isnan(logprobs).any():
                raise not_finite()
        self.result.distribution.token_ids.extend([*best.tolist(), *self._ids])
        self.result.distribution.logprobs.extend(logprobs.tolist())


class StoredState(Output):
    target: int

    def add(self, step: Step, state: int) -> None:
        step.save_state(self.target, state)

    def take(self, step_output: StepOutput) -> None:
        pass


@lru_cache(maxsize=1024)
def _record(settings: bytes, token_count: int, top_k: int) -> bytes:
    """Making one costs as much as the rest of a pass's checks, and a decode loop repeats the same one."""
    return sampling.draw_record(common_pb2.Sampling.FromString(settings), 0, token_count, top_k)
