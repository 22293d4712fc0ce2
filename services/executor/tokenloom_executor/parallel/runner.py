"""A runner on one rank's shard."""

import atexit
import os
from dataclasses import replace
from typing import NoReturn

from tokenloom_executor.models.model import Model
from tokenloom_executor.parallel.group import RankGroup
from tokenloom_executor.parallel.pool_memory import ShardCopy, ShardMemory
from tokenloom_executor.running.model_runner import ModelRunner
from tokenloom_executor.scheduling.plan import Draws, Limits, Plan


class ShardRunner(ModelRunner):
    """Only rank 0 samples and reads. The others just keep their part of the KV cache in step."""

    def __init__(self, model: Model, limits: Limits, group: RankGroup) -> None:
        super().__init__(model, limits)
        self._group = group
        # Until this is set, every rank makes the same plans for itself.
        self.leading = False

    def pool_memory(self) -> ShardMemory:
        return ShardMemory(*self._pool_tensors(), self._group)

    def submit(self, plan: Plan) -> None:
        if self.leading:
            self._group.share(replace(plan, reads=[]))
        if plan.awaited:
            self._group.share_tensor(self._result_rows)
        super().submit(plan)

    def recover(self, error: Exception) -> bool:
        """The ranks may have stopped at different points of the step, and can't find each other again."""
        raise error

    def close(self) -> None:
        self._group.dismiss()
        if self.kernels.device.type == "cuda":
            # NCCL's own teardown hangs while graphs that hold its operations are alive.
            atexit._run_exitfuncs()
            os._exit(0)

    def follow(self) -> NoReturn:
        memory = self.pool_memory()
        while True:
            if isinstance(order := self._group.share(), ShardCopy):
                memory.take_part(order)
                continue
            self.submit(order)
            self.sample(Draws())
            # One step behind, as rank 0 is, so that the device always has the next one.
            if len(self._flights) > 1:
                self.collect()
