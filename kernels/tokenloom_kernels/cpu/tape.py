"""Runs operations at once, or records a step's worth so that one call replays them without the GIL."""

import struct
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableTorchDispatch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .build import function_of
from .memory import Pool
from .native import Operation, encode
from .threads import Threads

HEADER = struct.Struct("3q")
# A tape for 30 layers is about 40 KB.
KEPT_TAPES = 512
# A task should outlast the cost of handing it to another core. In elements that it reads.
SMALLEST_TASK = 8192
_REFUSAL = "can't be recorded: a step may only call kernels and take views"


class _OnlyViews(TorchDispatchMode):
    """A torch operation would run once, on results that don't exist yet, and never be replayed."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler on the first call, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise RuntimeError(f"{func} {_REFUSAL}")
        return func(*args, **kwargs or {})


class _NoReads(TorchFunctionMode):
    """These two read values without an operation, and a replay would repeat what was decided from them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy):
            raise RuntimeError(f"{func.__name__} {_REFUSAL}")
        return func(*args, **kwargs or {})


class Recorder:
    """Its own calls to torch skip the two checks above, which would make a recording four times as slow."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._players = Threads(threads)
        self._pool = Pool()
        self._tapes: OrderedDict[Hashable, npt.NDArray[np.int64]] = OrderedDict()
        self._lock = threading.RLock()
        self._recording: list[bytes] | None = None

    def empty(self, rows: int, width: int) -> Tensor:
        """Room for a float32 result."""
        with self._lock:
            if self._recording is None:
                return torch.empty(rows, width, dtype=torch.float32)
            with DisableTorchFunction(), _DisableTorchDispatch():
                return self._pool.take(rows, width)

    def row_tasks(self, rows: int, width: int) -> int:
        """How many tasks to cut some light work on each of `rows` into."""
        return min(rows, 4 * self.threads, max(1, rows * width // SMALLEST_TASK))

    def run(self, operation: Operation, tasks: int, job: tuple[Any, ...]) -> None:
        if tasks == 0:
            return
        with DisableTorchFunction():
            args = encode(job)
        entry = HEADER.pack(function_of(operation).address, tasks, HEADER.size + len(args)) + args
        with self._lock:
            if self._recording is None:
                self._players.play(_join([entry]))
            else:
                self._recording.append(entry)

    def replay(self, rows: int, key: Hashable, work: Callable[[], None]) -> None:
        key = rows, key
        with self._lock:
            if key not in self._tapes:
                self._tapes[key] = self._record(work)
                if len(self._tapes) > KEPT_TAPES:
                    self._tapes.popitem(last=False)
            self._tapes.move_to_end(key)
            self._players.play(self._tapes[key])

    def _record(self, work: Callable[[], None]) -> npt.NDArray[np.int64]:
        self._recording = []
        try:
            with _OnlyViews(), _NoReads():  # type: ignore[no-untyped-call]
                work()
            return _join(self._recording)
        finally:
            self._recording = None


def _join(entries: list[bytes]) -> npt.NDArray[np.int64]:
    return np.frombuffer(b"".join([*entries, HEADER.pack(0, 0, 0)]), np.int64)
