"""All that the kernel set asks of CuPy and of the CUDA driver."""

import gc
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch

from .obstacles import obstacle
from .program import COMPILER_OPTIONS, Program, read_source

Grid = tuple[int, ...]
Launch = Callable[[Grid, Sequence[np.generic]], None]
Work = Callable[[], None]

# No graph is ever destroyed, even one whose capture failed. torch would free its stream's cuBLAS workspace
# with it, which the other graphs of that stream still write to.
_GRAPHS: list[torch.cuda.CUDAGraph] = []


class Gpu(Protocol):
    device: torch.device
    processors: int
    capability: tuple[int, int]

    def read(self, file: str) -> str:
        """A source file's text."""

    def compile(self, program: Program, text: str) -> Launch:
        """The result launches on torch's current stream, and passes each argument's bytes unchecked."""

    def run_and_record(self, work: Work) -> Work:
        """Does the work once, and returns what does it again with no Python."""


class NvidiaGpu:
    """torch's current device."""

    def __init__(self) -> None:
        if problem := obstacle():
            raise ValueError(f"the CUDA kernels can't run: {problem}")
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.processors: int = torch.cuda.get_device_properties(self.device).multi_processor_count
        self.capability = torch.cuda.get_device_capability(self.device)
        self._cupy = importlib.import_module("cupy")
        self._streams: dict[int, Any] = {}
        self._capture_stream = torch.cuda.Stream()
        # Graphs can share their memory and run in any order, since none leaves a result in it.
        self._pool = torch.cuda.graph_pool_handle()
        # Otherwise cuBLAS may add up the parts of a split product in 16 bits.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def read(self, file: str) -> str:
        return read_source(file)

    def compile(self, program: Program, text: str) -> Launch:
        kernel = self._cupy.RawKernel(text, program.name, options=COMPILER_OPTIONS)
        try:
            kernel.compile()
        except OSError:
            # CuPy's cache folder is full or read-only. It reads this variable at each compilation.
            os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
            kernel.compile()
        if program.shared_bytes:
            kernel.max_dynamic_shared_size_bytes = program.shared_bytes

        def launch(grid: Grid, arguments: Sequence[np.generic]) -> None:
            with self._current_stream():
                kernel(grid, (program.threads,), tuple(arguments), shared_mem=program.shared_bytes)

        return launch

    def run_and_record(self, work: Work) -> Work:
        # The real run is on the stream of the capture, so that what can't be recorded is done by then:
        # compiling, loading modules, and setting up cuBLAS for that stream.
        caller, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        _GRAPHS.append(graph)
        self._capture_stream.wait_stream(caller)
        with torch.cuda.stream(self._capture_stream), _no_collection():
            try:
                work()
            finally:
                caller.wait_stream(self._capture_stream)
            # `torch.cuda.graph` would also wait for the GPU and empty the allocator's cache, in mid-service.
            # The mode lets other threads go on using the GPU, as they do to load an adapter.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    def _current_stream(self) -> Any:
        """torch's current stream as one of CuPy's, which has a current stream of its own."""
        stream = torch.cuda.current_stream(self.device)
        if stream.cuda_stream not in self._streams:
            self._streams[stream.cuda_stream] = self._cupy.cuda.Stream.from_external(stream)
        return self._streams[stream.cuda_stream]


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old module or event during a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
