"""From the executor's settings to a Model. Every failure is a StartupError of one line."""

import contextlib
import ctypes

import torch

from tokenloom.internal.executor_settings import ExecutorSettings
from tokenloom.internal.model_files import ModelFiles
from tokenloom.internal.startup import StartupError
from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.checkpoints.gguf_config import gguf_config
from tokenloom_executor.checkpoints.gguf_tensors import GgufCheckpoint
from tokenloom_executor.checkpoints.interface import Checkpoint
from tokenloom_executor.checkpoints.random_weights import RandomCheckpoint
from tokenloom_executor.checkpoints.safetensors_files import SafetensorsCheckpoint
from tokenloom_executor.models.decoder import Decoder
from tokenloom_executor.models.families import FAMILIES
from tokenloom_executor.models.interface import Model
from tokenloom_executor.models.packing import Packer, vocabulary_tables
from tokenloom_executor.models.pooling import pools_by_mean
from tokenloom_executor.models.progress import loading_progress
from tokenloom_executor.models.sharding import Shard, ShardedCheckpoint
from tokenloom_kernels.interface import Kernels, WeightFormat

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def checkpoint_dtype(settings: ExecutorSettings) -> torch.dtype:
    """The float type that the config calls for, else float32. Reads no weights."""
    return _dtype(_read_config(ModelFiles(settings.model)))


def load_model(
    settings: ExecutorSettings, kernels: Kernels, context_limit: int | None, shard: Shard | None = None
) -> Model:
    files = ModelFiles(settings.model)
    config = _read_config(files)
    architecture = config.choice("model_type", FAMILIES)
    config.refuse("quantization_config", "use_bidirectional_attention")
    if not config.flag("is_causal", True):
        raise config.error("is_causal", "is false, and bidirectional attention isn't supported")
    blueprint = FAMILIES[architecture](config, context_limit)
    by_mean = pools_by_mean(files, config)

    checkpoint: Checkpoint
    if settings.random_weights:
        checkpoint = RandomCheckpoint(kernels.device, _dtype(config))
    else:
        checkpoint = GgufCheckpoint(files.gguf, config) if files.gguf else SafetensorsCheckpoint(files)
    if shard is not None:
        checkpoint = ShardedCheckpoint(checkpoint, blueprint, shard)
        blueprint = checkpoint.blueprint
    entries = [
        *(table.weight for table in vocabulary_tables(blueprint, checkpoint)),
        *blueprint.inner_entries(),
    ]
    checkpoint.check(entries)

    quantize_to = None if settings.quantize == "none" else WeightFormat(settings.quantize)
    try:
        with loading_progress(entries) as advance:
            model = Decoder(blueprint, Packer(checkpoint, kernels, quantize_to, advance), kernels, shard)
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(
            error
        ):
            raise
        problem = (
            f"doesn't fit in the memory of {kernels.device}: try --quantize, or a lower --context-length"
        )
        raise StartupError(f"model {settings.model!r} {problem}") from error
    # glibc would keep what the conversions used: 85 MB after quantizing a model of 270.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    model.architecture = architecture
    model.config_digest = files.config_digest()
    model.pools_by_mean = by_mean
    return model


def _read_config(files: ModelFiles) -> Config:
    if files.gguf:
        return gguf_config(files.gguf)
    return Config(str(files.require("config.json")), files.read_json("config.json") or {})


def _dtype(config: Config) -> torch.dtype:
    if str(config.values.get("model_type")).startswith("gemma3"):
        # Its activations overflow float16, whatever type the weights were saved in.
        return torch.bfloat16
    return _DTYPES.get(str(config.values.get("dtype") or config.values.get("torch_dtype")), torch.float32)
