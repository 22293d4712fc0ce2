"""Hands out adapters by name, and does all file work on threads of its own."""

import contextlib
import json
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import safetensors.torch
import structlog

from tokenloom.v1.admin_pb2 import DeriveAdapterRequest
from tokenloom.v1.common_pb2 import Adapter
from tokenloom_common.failures import RequestError, StartupError, bad_field
from tokenloom_common.field_checks import check_derivation
from tokenloom_executor.adapters.arena import AdapterMemory, Lease, lay_out
from tokenloom_executor.adapters.directory import CONFIG_FILE, WEIGHTS_FILE, AdapterDirectory, version_of
from tokenloom_executor.adapters.noise import perturbed
from tokenloom_executor.adapters.peft_folder import read_lora
from tokenloom_executor.models.model import Model
from tokenloom_executor.weights.checkpoint import is_finite

MAX_LOADED = 255
WAIT_SECONDS = 60.0


@dataclass(frozen=True)
class _Key:
    folder: Path
    version: Hashable
    # The seed and the scale.
    noise: tuple[int, float] | None


class AdapterStore:
    def __init__(self, folder: str, megabytes: int, model: Model) -> None:
        self._directory = AdapterDirectory(folder)
        self._sites, kernels = model.sites, model.scope.kernels
        dtype = kernels.narrow_dtype
        elements = megabytes * 2**20 // dtype.itemsize
        if elements >= 2**31:
            most = (2**31 - 1) * dtype.itemsize // 2**20
            raise StartupError(f"--adapter-megabytes can be at most {most}, since offsets into it are 32-bit")
        try:
            self._arena = AdapterMemory(MAX_LOADED + 1, len(self._sites), elements, dtype, kernels.device)
        except RuntimeError as error:
            raise StartupError(f"{kernels.device} has no room for --adapter-megabytes {megabytes}") from error
        self.table, self.memory = self._arena.table, self._arena.memory
        # Every member of a population reads the same version of the same files.
        self._read = lru_cache(1)(lambda folder, version: read_lora(folder, model, elements))
        # Two threads, so that a request for a loaded adapter never queues behind a load.
        self._finder = ThreadPoolExecutor(1, "adapter-finder")
        self._loader = ThreadPoolExecutor(1, "adapter-loader")
        self._closed = False

    def names(self) -> list[str]:
        return self._directory.names()

    def acquire(self, adapter: Adapter) -> Future[Lease]:
        """Fails with RequestError. The future can be cancelled at any time until it is done."""
        future: Future[Lease] = Future()
        future.add_done_callback(lambda _: self._arena.wake())
        deadline = time.monotonic() + WAIT_SECONDS
        name = adapter.name
        noise = (adapter.noise_seed, adapter.noise_scale) if adapter.HasField("noise_seed") else None

        def find() -> Lease | None:
            folder = self._directory.find(name, "adapter.name")
            key = _Key(folder, version_of(folder), noise)
            if (lease := self._arena.lease(key)) is None:
                self._loader.submit(self._settle, future, lambda: self._load(key, future, deadline))
            return lease

        self._finder.submit(self._settle, future, find)
        return future

    def derive(self, request: DeriveAdapterRequest) -> None:
        """Blocks while it computes and writes."""
        check_derivation(request)
        self._directory.check_name(request.name, "name")
        base = self._directory.find(request.base, "base")
        lora = perturbed(self._read(base, version_of(base)), request.seeds, request.weights)
        if not all(map(is_finite, lora.tensors.values())):
            raise bad_field("weights", "are so large that the result overflows")
        files = {
            CONFIG_FILE: json.dumps(lora.settings, indent=2).encode(),
            WEIGHTS_FILE: safetensors.torch.save(lora.tensors, {"format": "pt"}),
        }
        self._directory.publish(request.name, files)

    def close(self) -> None:
        """Cancels what is still waiting, which would otherwise hold up the process's exit."""
        self._closed = True
        self._arena.wake()
        self._finder.shutdown()
        self._loader.shutdown()

    def _load(self, key: _Key, future: Future[Lease], deadline: float) -> Lease:
        if lease := self._arena.lease(key):
            return lease
        name, lora = key.folder.name, self._read(key.folder, key.version)
        if key.noise:
            lora = perturbed(lora, key.noise[:1], key.noise[1:])
        packed = lay_out(lora, len(self._sites), self.memory.dtype, repr(key.noise).encode())
        if not is_finite(packed.memory):
            cause = "lora_alpha or noise_scale is too large" if key.noise else "lora_alpha is too large"
            raise RequestError("BAD_ADAPTER", f"adapter {name!r} overflows {self.memory.dtype}: {cause}")
        if len(packed.memory) > len(self.memory):
            raise RequestError("BAD_ADAPTER", f"adapter {name!r} needs more than --adapter-megabytes allows")
        seconds = deadline - time.monotonic()
        lease = self._arena.admit(key, packed, seconds, lambda: self._closed or future.done())
        if lease is None:
            raise RequestError("OVERLOADED", f"no room for {name!r}: others fill --adapter-megabytes")
        return lease

    def _settle(self, future: Future[Lease], work: Callable[[], Lease | None]) -> None:
        lease = None
        if self._closed:
            future.cancel()
        try:
            if not future.done() and (lease := work()):
                future.set_result(lease)
        except InvalidStateError:
            assert lease
            lease.release()
        except Exception as error:
            if not isinstance(error, RequestError):
                structlog.get_logger().exception("an adapter failed to load")
                error = RequestError("BAD_ADAPTER", f"the adapter failed to load: {type(error).__name__}")
            with contextlib.suppress(InvalidStateError):
                future.set_exception(error)
