"""Runs plans on an encoder, whose passes are whole inputs. It has no cache, and draws nothing."""

from collections import deque
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tokenloom_executor.layers.rotary import RotaryTable
from tokenloom_executor.models.encoder import Encoder, EncoderBatch
from tokenloom_executor.models.identity import arithmetic
from tokenloom_executor.running.buffers import Mirror, recover_device
from tokenloom_executor.running.interface import ModelFacts, Runner
from tokenloom_executor.running.pooled_reads import read_pooled
from tokenloom_executor.scheduling.plan import Draws, Limits, Plan, PooledRead, StepOutput, SumStates
from tokenloom_executor.scheduling.step import Step
from tokenloom_kernels.layout import SAMPLE_RESULT

# Steps come in every size, and each size is recorded. A multiple of this fills a CPU's tiles.
_ROW_MULTIPLE = 6
_FIELDS = 4


class EncoderRunner(Runner):
    def __init__(self, model: Encoder, rows: int) -> None:
        """`rows` is a step's budget, which its last input may overrun."""
        self.model = model
        self.kernels = kernels = model.scope.kernels
        sizes = model.context_length, model.embedding.vocab_size, model.embedding.hidden_size
        self.limits = Limits(model.cache_layout, 0, 0, *sizes, rows, draws=1, list_space=0)
        self.facts = ModelFacts(
            config_digest=model.config_digest,
            reproducible=kernels.reproducible,
            rotary=bool(model.rotaries),
            pooler=model.pooler,
            fingerprint=model.fingerprint,
            arithmetic=arithmetic(model),
            capabilities=model.capabilities,
            encoder=True,
        )
        self.overlaps = kernels.device.type == "cuda"
        most = self._padded(rows - 1 + model.context_length)
        self._inputs = Mirror(_FIELDS * (most + 1), kernels.device)
        self._states = torch.empty(most, self.limits.hidden_size, dtype=kernels.dtype, device=kernels.device)
        self._row_numbers = torch.arange(most, dtype=torch.int32, device=kernels.device)
        self._tables = {
            each: RotaryTable(each, model.context_length, kernels.device) for each in model.rotaries
        }
        self._flights: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()
        # Recordings point at this runner's buffers, and another runner may share the kernel set.
        self._key = object()

    def warm_up(self) -> None:
        """Compiles the kernels. On a GPU it also makes sure that a full step fits."""
        step = Step(self.limits, self.limits.rows if self.overlaps else 1)
        tokens = [0] * min(step.rows_left, self.limits.context_length)
        while step.rows_left:
            step.add_read(SumStates(step.add_whole_input(tokens, 1), 1))
        self.submit(step.plan)
        self.collect()

    def submit(self, plan: Plan) -> None:
        kernels, size = self.kernels, self._padded(len(plan.tokens))
        batch, rows = self._stage(plan, size), self._row_numbers[:size]
        kernels.replay(
            size, self._key, lambda: kernels.copy_rows(self._states, rows, self.model.encode(batch), rows)
        )
        pooled = [read_pooled(self._states, read) for read in plan.reads if isinstance(read, PooledRead)]
        reads, landed = torch.stack(pooled).to("cpu", non_blocking=True), None
        if kernels.device.type == "cuda":
            landed = torch.cuda.Event()
            landed.record()
        self._flights.append((reads, landed))

    def sample(self, draws: Draws) -> None:
        """There are none."""

    def collect(self) -> StepOutput:
        reads, landed = self._flights.popleft()
        if landed is not None:
            landed.synchronize()
        return StepOutput(np.empty(0, SAMPLE_RESULT), [], list(reads.numpy()))

    def recover(self, error: Exception) -> bool:
        self._flights.clear()
        return recover_device(self.kernels.device, error)

    def _padded(self, rows: int) -> int:
        return self.kernels.padded(rows + -rows % _ROW_MULTIPLE)

    def _stage(self, plan: Plan, size: int) -> EncoderBatch:
        """Padding rows have the first token, position and type."""
        used, lengths = _FIELDS * (size + 1), plan.passes[::3]
        host = self._inputs.next_host()[:used]
        host[:] = 0
        tokens, positions, types, starts = host.reshape(_FIELDS, -1)
        tokens[: len(plan.tokens)] = plan.tokens
        starts[1 : len(lengths) + 1] = lengths
        bounds = starts.cumsum(out=starts)[: len(lengths) + 1].tolist()
        for (first, end), second_segment in zip(pairwise(bounds), plan.second_segments, strict=True):
            positions[first:end] = self.model.positions_of(tokens[first:end])
            types[first + second_segment : end] = self.model.token_types > 1
        self._inputs.upload(0, used)
        for table in self._tables.values():
            table.reach(max(lengths))
        fields = self._inputs.device[:used].view(_FIELDS, -1)
        tables = {rotary: table.values for rotary, table in self._tables.items()}
        return EncoderBatch(fields[0, :size], fields[1, :size], fields[2, :size], fields[3], tables)
