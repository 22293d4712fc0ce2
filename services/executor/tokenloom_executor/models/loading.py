"""From the executor's settings to a Model. Every failure is a StartupError of one line."""

import contextlib
import ctypes
import math
import re
import time
from dataclasses import replace
from typing import Any

import structlog
import torch
from rich.console import Console
from rich.progress import Progress

from tokenloom.v1.inference_pb2 import CAPABILITY_GENERATE
from tokenloom_common.failures import StartupError
from tokenloom_common.logs import PROGRESS_SECONDS
from tokenloom_common.model_files import ModelFiles
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.cache.specs import CacheLayout
from tokenloom_executor.layers import Scope
from tokenloom_executor.layers.base import Layer
from tokenloom_executor.models.config import ModelConfig
from tokenloom_executor.models.encoder import Encoder
from tokenloom_executor.models.identity import fingerprint
from tokenloom_executor.models.memory import require_room
from tokenloom_executor.models.model import Model
from tokenloom_executor.models.purpose import Purpose
from tokenloom_executor.models.registry import FAMILIES
from tokenloom_executor.models.tower_loading import add_tower
from tokenloom_executor.models.vision.tower import VisionTower
from tokenloom_executor.weights.checkpoint import Checkpoint, TensorSpec
from tokenloom_executor.weights.config import choose, reading
from tokenloom_executor.weights.gguf_config import gguf_config
from tokenloom_executor.weights.gguf_tensors import GgufCheckpoint
from tokenloom_executor.weights.loader import WeightLoader
from tokenloom_executor.weights.quantization import QUANTIZED_AS
from tokenloom_executor.weights.quantization_config import packings_of
from tokenloom_executor.weights.random_weights import RandomCheckpoint
from tokenloom_executor.weights.safetensors_files import SafetensorsCheckpoint
from tokenloom_executor.weights.sharding import Shard
from tokenloom_kernels.interface import Kernels, WeightFormat

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
# In weights.
_LARGE_LAYER = 1 << 23
# Heads that predict further tokens, and the value head that reinforcement learning leaves.
_EXTRA_HEADS = r"^(mtp|mtp_layers|medusa_head|v_head)\."


class _TopLevel(ModelConfig):
    text_config: dict[str, Any] | None = None


class ModelSource:
    """A model's files and its parsed config. Reads no weights."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.files = files = ModelFiles(name, revision)
        self.path = files.gguf.path if files.gguf else files.require("config.json")
        with reading(self.path):
            values = files.read_json("config.json") or {}
            if files.gguf:
                dialects = {each.gguf.architecture: each.gguf for each in FAMILIES.values() if each.gguf}
                values, self._dialect = gguf_config(files.gguf, dialects)
            self.family = choose(FAMILIES, "model_type", values.get("model_type"))
            top, self._packings = _TopLevel.parse(values), packings_of(values)
            nested = self.family.multimodal and top.text_config
            if nested and values.get("tie_word_embeddings"):
                # The head belongs to the outer model.
                nested = {**nested, "tie_word_embeddings": True}
            self.config = self.family.config_class.parse(nested or values, "text_config." if nested else "")
            self.purpose = Purpose(files, values, self.family)
        self._values = values
        saved_as = _DTYPES.get(str(values.get("dtype") or values.get("torch_dtype")), torch.float32)
        self.dtype = torch.bfloat16 if self.family.needs_bfloat16 else saved_as

    def open_checkpoint(self, tower: VisionTower | None = None) -> Checkpoint:
        if self.files.gguf:
            return (self._dialect.reader or GgufCheckpoint)(self.files.gguf, self._dialect, self._values)
        layers = (rf"^layers\.{index}\." for index in self.config.extra_layers)
        unused_here = (tower or self.family).unused_tensors, self.purpose.unused_tensors
        unused = "|".join(filter(None, [_EXTRA_HEADS, *unused_here, *layers]))
        return SafetensorsCheckpoint(self.files, unused, self._packings)


def load_model(settings: ExecutorSettings, kernels: Kernels, shard: Shard | None = None) -> Model:
    source, scope = ModelSource(settings.model, settings.revision), Scope(kernels, shard or Shard())
    with reading(source.path):
        model = source.family(scope, source.config)
        source.purpose.prepare(model, settings)
        length = min(source.config.context_length, settings.context_length or 1 << 32)
        model.cache_layout = CacheLayout.of([each.cache_spec(length) for each in model.attention_layers])
        if settings.kv_pages and not isinstance(model, Encoder):
            length = model.cache_layout.longest_sequence(settings.kv_pages, length)
        model.context_length = length
        for rotary in model.rotaries:
            rotary.set_context(length)
    model.config_digest = source.files.config_digest()

    random = settings.random_weights
    checkpoint = RandomCheckpoint(kernels.device, source.dtype) if random else source.open_checkpoint()
    model.capabilities = source.purpose.capabilities(model, checkpoint)
    specs = _checked_specs(scope, checkpoint)
    tower_layers: list[Layer] = []
    if CAPABILITY_GENERATE in model.capabilities and not settings.text_only:
        tower_layers = add_tower(
            model,
            source.files,
            checkpoint.skipped,
            settings.image_cache_megabytes,
            check=lambda tower: _checked_specs(scope, source.open_checkpoint(tower)),
        )
    if tower_layers:
        specs = _checked_specs(scope, checkpoint := source.open_checkpoint(model.tower))
    if skipped := checkpoint.skipped:
        parts = sorted({re.sub(r"^((layers|blk)\.\d+|[^.]*).*", r"\1", name) for name in skipped})
        structlog.get_logger().info("skipping unused tensors", count=len(skipped), parts=parts)
    loader = WeightLoader(checkpoint, kernels, scope.shard, QUANTIZED_AS.get(settings.quantize))
    require_room(settings.model, specs, loader)
    try:
        _load_layers(scope, loader, set(tower_layers))
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            problem = f"doesn't fit in the memory of {kernels.device}: try --quantize"
            raise StartupError(f"model {settings.model!r} {problem}") from error
        raise
    model.pooler = source.purpose.pooler
    # Only rank 0 is asked.
    model.fingerprint = "" if scope.shard.rank else fingerprint(source.files, model, settings)
    _return_freed_memory()
    return model


def _checked_specs(scope: Scope, checkpoint: Checkpoint) -> list[TensorSpec]:
    specs = [spec for layer in scope.layers for spec in layer.tensors(checkpoint)]
    checkpoint.check(specs)
    return specs


def _return_freed_memory() -> None:
    """glibc would keep what the conversions used, in holes between the small tensors that stay."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _load_layers(scope: Scope, loader: WeightLoader, tower_layers: set[Layer]) -> None:
    """Shows a bar on a terminal, and logs a line now and then elsewhere."""
    sizes = [sum(math.prod(spec.shape) for spec in each.tensors(loader.checkpoint)) for each in scope.layers]
    # A tower is never held in four bits, which would save little.
    tower_loader = replace(loader, shard=Shard(), format=loader.format and WeightFormat.Q8_0)
    console, last_line = Console(stderr=True), time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Loading weights", total=sum(sizes))
        # The embedding comes first, while there is still room for the copies that packing it makes.
        for layer, size in zip(scope.layers, sizes, strict=True):
            layer.load(tower_loader if layer in tower_layers else loader)
            if size > _LARGE_LAYER:
                _return_freed_memory()
            bar.advance(task, size)
            if bar.disable and time.monotonic() - last_line > PROGRESS_SECONDS:
                last_line = time.monotonic()
                structlog.get_logger().info("loading weights", percent=int(bar.tasks[0].percentage))
