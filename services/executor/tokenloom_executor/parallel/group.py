"""The ranks' ways of talking to each other."""

import os
import threading
from datetime import timedelta
from typing import Any, TypeVar

import structlog
import torch
from torch import Tensor, distributed

from tokenloom_common.failures import StartupError
from tokenloom_kernels.interface import Kernels

JOIN_TIME = timedelta(minutes=10)
# A follower waits this long for a plan. A stuck step is the watchdog's to catch.
FOREVER = timedelta(days=3650)

T = TypeVar("T")
log = structlog.get_logger()


class RankGroup:
    """Activations go over NCCL on GPUs and Gloo on CPUs. Plans always go over Gloo, from host to host."""

    def __init__(self, rank: int, ranks: int, rendezvous: str, kernels: Kernels) -> None:
        self.rank, self.ranks = rank, ranks
        self._in_fixed_order = kernels.reproducible and ranks > 2
        self._leaving = False
        try:
            # `env://` or a path. torch would misread a file's URL with a space or a # in it.
            store = None if rendezvous == "env://" else distributed.FileStore(rendezvous, ranks)  # type: ignore[attr-defined]
            if store:
                store.set_timeout(JOIN_TIME)
            distributed.init_process_group("gloo", None, JOIN_TIME, ranks, rank, store)
        except (RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise StartupError(f"rank {rank} can't join the other ranks: {cause}") from error
        self._control = distributed.new_group(timeout=FOREVER, backend="gloo")
        self._lifeline = distributed.new_group(timeout=FOREVER, backend="gloo")
        backend = "nccl" if kernels.device.type == "cuda" else "gloo"
        self._data = distributed.new_group(timeout=FOREVER, backend=backend)
        self._watchers: list[threading.Thread] = []

    def all_reduce(self, tensor: Tensor) -> None:
        if not self._in_fixed_order:
            distributed.all_reduce(tensor, group=self._data)
            return
        # A ring adds each part of a tensor in another order, which would tie a row's bits to its batch.
        parts = [torch.empty_like(tensor) for _ in range(self.ranks)]
        distributed.all_gather(parts, tensor, group=self._data)
        tensor.copy_(sum(parts[1:], parts[0]))

    def gather_tensors(self, parts: Tensor, own: Tensor) -> None:
        """Fills rank 0's [ranks, ...]."""
        distributed.gather(own, list(parts) if self.rank == 0 else None, 0, group=self._data)

    def share_tensor(self, tensor: Tensor) -> None:
        distributed.broadcast(tensor, 0, group=self._data)

    def share(self, value: Any = None) -> Any:
        """Rank 0's value."""
        box = [value]
        distributed.broadcast_object_list(box, 0, group=self._control)
        return box[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.ranks
        distributed.all_gather_object(values, value, group=self._control)
        return values

    def watch(self) -> None:
        """From now on this process ends as soon as a rank that it depends on does, even when idle."""
        for peer in range(1, self.ranks) if self.rank == 0 else [0]:
            self._watchers.append(threading.Thread(target=self._watch, args=[peer], daemon=True))
            self._watchers[-1].start()

    def dismiss(self) -> None:
        """On rank 0: lets the others exit in good order."""
        self._leaving = True
        for peer in range(1, self.ranks):
            distributed.send(torch.zeros(1), peer, group=self._lifeline)
        for watcher in self._watchers:
            watcher.join()

    def _watch(self, peer: int) -> None:
        try:
            # Nothing comes but a dismissal, and a connection that closes raises.
            distributed.recv(torch.zeros(1), peer, group=self._lifeline)
        except RuntimeError:
            if self._leaving:
                return
            log.error("a rank is gone", rank=peer)
            os._exit(1)
        os._exit(0)
