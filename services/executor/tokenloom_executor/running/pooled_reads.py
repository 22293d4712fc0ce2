"""The reads that pool a run of hidden states, on the device."""

import torch
from torch import Tensor

from tokenloom_executor.scheduling.plan import LargestStates, PooledRead, SumStates, WeighStates


def read_pooled(states: Tensor, read: PooledRead) -> Tensor:
    rows = states[read.first : read.first + read.count]
    match read:
        case SumStates():
            return rows.sum(0, dtype=torch.float64)
        case LargestStates():
            return rows.amax(0).double()
        case WeighStates(_, count, weight):
            weights = torch.arange(weight, weight + count, dtype=torch.float64, device=states.device)
            return (rows * weights[:, None]).sum(0)
