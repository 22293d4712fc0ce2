"""Runs plans on a model in this process."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tokenloom_executor.adapters.store import AdapterStore
from tokenloom_executor.models.identity import arithmetic
from tokenloom_executor.models.model import Model
from tokenloom_executor.running.buffers import Int32s, Mirror, indices, recover_device
from tokenloom_executor.running.images import ImageRunner
from tokenloom_executor.running.interface import ModelFacts, Runner
from tokenloom_executor.running.kv_cache import KvCache
from tokenloom_executor.running.pool_memory import TensorMemory
from tokenloom_executor.running.recurrent_states import RecurrentStates
from tokenloom_executor.running.side_work import SideWork
from tokenloom_executor.running.staging import BatchStaging, DrawStaging
from tokenloom_executor.scheduling.plan import Draws, Limits, Plan, StepOutput
from tokenloom_kernels.layout import SAMPLE_RESULT

_RESULT_INTS = SAMPLE_RESULT.itemsize // 4


@dataclass
class _InFlight:
    reads: list[Tensor]
    results: Int32s = field(default_factory=lambda: np.empty(0, np.int32))
    landed: torch.cuda.Event | None = None


class ModelRunner(Runner):
    """Keeps nothing about requests: a plan says all, so any step can be lost and planned again."""

    def __init__(self, model: Model, limits: Limits, adapters: AdapterStore | None = None) -> None:
        self.model = model
        self.kernels = kernels = model.scope.kernels
        self.limits = limits
        self.adapters = adapters
        rotary = bool(model.rotaries)
        self.facts = ModelFacts(
            model.config_digest,
            kernels.reproducible,
            rotary,
            model.pooler,
            model.fingerprint,
            arithmetic(model),
            model.capabilities,
        )
        device = kernels.device
        self.overlaps = device.type == "cuda"
        # A CUDA graph can hold an all-reduce, but a CPU recording holds only the set's own kernels.
        self._recordable = model.scope.shard.ranks == 1 or device.type == "cuda"

        overdraft = limits.tower.two_way_tokens if limits.tower else 0
        max_rows, max_draws = kernels.padded(limits.rows + overdraft), kernels.padded(limits.draws)
        self._cache = KvCache(model, limits.blocks, limits.context_length)
        self._recurrent = limits.recurrent and RecurrentStates(model, limits.recurrent.states, max_rows)
        self._states = self._new_states(limits.first_row_state + max_rows)
        self._drawn_states = self._new_states(max_draws)
        self._row_numbers = torch.arange(max(max_rows, max_draws), dtype=torch.int32, device=device)
        self._batches = BatchStaging(max_rows, limits, device)
        self._draws = DrawStaging(max_draws, limits.list_space, device)
        self._results = Mirror(max_draws * _RESULT_INTS, device)
        self._result_rows = self._results.device.view(max_draws, _RESULT_INTS)
        self._drawn_tokens = self._result_rows[:, 0]
        self._side_work = SideWork(model, self._cache, self._states)
        self._images = model.tower and limits.tower and ImageRunner(model.tower, limits.tower, self._cache)
        self._flights: deque[_InFlight] = deque()
        # Recordings point at this runner's buffers, and another runner may share the kernel set.
        self._key = object()

    def pool_memory(self) -> TensorMemory:
        return TensorMemory(*self._pool_tensors())

    def _pool_tensors(self) -> tuple[Tensor, Tensor | None]:
        return self._cache.tensor, self._recurrent.tensor if self._recurrent else None

    def submit(self, plan: Plan) -> None:
        for edit in plan.edits:
            self._side_work.edit(edit)
        if self._images:
            for pieces in plan.tower_pieces:
                self._images.run(
                    pieces, (self.adapters.table, self.adapters.memory) if self.adapters else None
                )
        if plan.tokens:
            self._forward(plan)
        if self._images:
            self._images.drop(plan.dropped_features)
        if plan.saves:
            self._copy_states(self._states, plan.saves)
        reads = [self._side_work.read(read).to("cpu", non_blocking=True) for read in plan.reads]
        self._flights.append(_InFlight(reads))

    def sample(self, draws: Draws) -> None:
        flight, kernels = self._flights[-1], self.kernels
        if draws.states:
            size = kernels.padded(len(draws.states))
            states, settings, lists = self._draws.stage(draws, size)

            def work() -> None:
                hidden = self._drawn_states[:size]
                kernels.copy_rows(hidden, self._row_numbers[:size], self._states, states)
                kernels.sample(self.model.embedding.logits(hidden), settings, lists, self._result_rows[:size])

            kernels.replay(size, (self._key, "sample"), work)
            flight.results = self._results.download(len(draws.states) * _RESULT_INTS)
        if kernels.device.type == "cuda":
            flight.landed = torch.cuda.Event()
            flight.landed.record()

    def collect(self) -> StepOutput:
        flight = self._flights.popleft()
        if flight.landed is not None:
            flight.landed.synchronize()
        results = flight.results.view(SAMPLE_RESULT)
        return StepOutput(results, results["token"].tolist(), [read.numpy() for read in flight.reads])

    def recover(self, error: Exception) -> bool:
        self._flights.clear()
        if self._images:
            self._images.drop_all()
        return recover_device(self.kernels.device, error)

    def close(self) -> None:
        if self.adapters is not None:
            self.adapters.close()

    def _forward(self, plan: Plan) -> None:
        kernels, size = self.kernels, self.kernels.padded(len(plan.tokens))
        adapters = (self.adapters.table, self.adapters.memory) if self.adapters else None
        batches, last_position = self._batches.stage(plan, size, self._drawn_tokens, adapters)
        self._cache.reach(last_position)
        if self._recurrent:
            self._recurrent.stage(plan.state_sources, plan.state_targets, size)

        def work() -> None:
            inputs = self.model.embedding(batches[0].tokens)
            if plan.input_states:
                self._copy_states(inputs, plan.input_states)
            context, rows = self._cache.context(batches), self._row_numbers[:size]
            if self._images and plan.image_rows:
                context = self._images.insert(plan.image_rows, inputs, context)
            hidden = self.model.forward(
                inputs, self._recurrent.added_to(context) if self._recurrent else context
            )
            kernels.copy_rows(self._states[self.limits.first_row_state :], rows, hidden, rows)

        if plan.input_states or plan.image_rows or not self._recordable:
            work()
        else:
            kind = batches[0].adapters is not None, batches[0].decoding
            kernels.replay(size, (self._key, "forward", *kind), work)

    def _copy_states(self, target: Tensor, sources_by_row: dict[int, int]) -> None:
        both = indices([*sources_by_row, *sources_by_row.values()], self.kernels.device)
        rows, sources = both.view(2, -1)
        self.kernels.copy_rows(target, rows, self._states, sources)

    def _new_states(self, count: int) -> Tensor:
        kernels = self.kernels
        return torch.empty(count, self.limits.hidden_size, dtype=kernels.dtype, device=kernels.device)
