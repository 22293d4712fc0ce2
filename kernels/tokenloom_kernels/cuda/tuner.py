"""Chooses between variants of an operation by timing them on this GPU, and remembers the choice."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..comparison import KernelMismatch
from .gpu import Gpu

log = logging.getLogger(__name__)

# A variant must beat the default by this factor, so that noise doesn't choose.
_MARGIN = 0.97
_SAMPLES = 5
# Several times any GPU's L2 cache.
_FLUSH_BYTES = 256 << 20
# About half a millisecond, in which Python queues the work.
_HEAD_START_CYCLES = 1_000_000

Timer = Callable[[Callable[[], object]], float]


@dataclass(frozen=True)
class Variant:
    name: str
    # Gives the same result at each call.
    run: Callable[[], Tensor]
    # Compares a result with the reference's, and raises KernelMismatch.
    check: Callable[[Tensor], None]
    # Whether it does the same arithmetic as every other variant that says so, in any batch.
    same_bits: bool = False


class Tuner:
    """`tune` is for the start, before any graph is recorded. `chosen` is for each launch.

    Without a `file`, choices last as long as the process.
    """

    def __init__(self, reproducible: bool, timer: Timer, file: Path | None = None) -> None:
        self._reproducible, self._timer, self._file = reproducible, timer, file
        self._saved = self._load()
        self._chosen: dict[str, str] = {}

    @classmethod
    def of(cls, gpu: Gpu, dtype: torch.dtype, reproducible: bool) -> "Tuner":
        file = _cache_file(gpu, dtype, reproducible) if gpu.device.type == "cuda" else None
        return cls(reproducible, gpu_seconds, file)

    def chosen(self, key: str) -> str | None:
        """None if `key` hasn't been tuned. The caller then takes its default."""
        return self._chosen.get(key)

    def tune(self, key: str, variants: Sequence[Variant]) -> str:
        """The name of the fastest variant that is right. The first is the default, and must be right.

        `key` names the operation and all that its speed depends on, as in "linear Q4_0 4096x4096 rows=64".
        """
        if key in self._chosen:
            return self._chosen[key]
        default, *others = (each for each in variants if each.same_bits or not self._reproducible)
        result = default.run()
        default.check(result)
        # An earlier start's choice isn't timed again, but it is checked: the driver may have changed.
        best = next((each for each in (default, *others) if each.name == self._saved.get(key)), None)
        if best is None or not (best is default or self._admits(key, best, result)):
            best = self._fastest(default, [each for each in others if self._admits(key, each, result)])
            self._save(key, best.name)
        self._chosen[key] = best.name
        return best.name

    def _fastest(self, default: Variant, others: list[Variant]) -> Variant:
        if not others:
            return default
        times = [self._timer(default.run) * _MARGIN, *(self._timer(each.run) for each in others)]
        return [default, *others][times.index(min(times))]

    def _admits(self, key: str, variant: Variant, defaults_result: Tensor) -> bool:
        try:
            result = variant.run()
            variant.check(result)
            if self._reproducible and not torch.equal(result, defaults_result):
                raise KernelMismatch("its bits aren't the default's")
        # torch raises the last two for a shape or a GPU that it has no kernel for, and for lack of memory.
        except (KernelMismatch, RuntimeError, ValueError) as error:
            log.warning("%s won't use the variant %s: %s", key, variant.name, error)
            return False
        return True

    def _load(self) -> dict[str, str]:
        try:
            saved = json.loads(self._file.read_bytes()) if self._file else {}
        except (OSError, ValueError):
            return {}
        return saved if isinstance(saved, dict) else {}

    def _save(self, key: str, name: str) -> None:
        if self._file is None:
            return
        # Other executors and ranks write the same file.
        draft = self._file.with_suffix(f".{os.urandom(8).hex()}")
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(self._load() | {key: name}, indent=1, sort_keys=True))
            draft.replace(self._file)
        except OSError as error:
            log.warning("the next start will tune again, since the choices can't be saved: %s", error)
            self._file = None


def gpu_seconds(work: Callable[[], object]) -> float:
    """The GPU's median time for `work` as in a graph: with no wait for Python, and nothing in the cache."""
    filler = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    pairs = [[torch.Event("cuda", enable_timing=True) for _ in range(2)] for _ in range(_SAMPLES)]
    for start, end in pairs:
        # Read and not written, or the work would pay for writing the cache back.
        filler.max()
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return sorted(start.elapsed_time(end) for start, end in pairs)[_SAMPLES // 2] / 1000


def _cache_file(gpu: Gpu, dtype: torch.dtype, reproducible: bool) -> Path:
    """Beside CuPy's compiled kernels, under a name that covers all that the choices depend on."""
    setting = torch.cuda.get_device_name(gpu.device), gpu.processors, torch.__version__, dtype, reproducible
    digest = hashlib.sha256(repr(setting).encode())
    for source in sorted(Path(__file__).parent.rglob("*")):
        if source.suffix in (".py", ".cu", ".cuh"):
            digest.update(source.read_bytes())
    folder = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    return folder / f"tokenloom-tuning-{digest.hexdigest()[:16]}.json"
