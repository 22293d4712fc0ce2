"""Whether a model's weights can fit, known from the checkpoint's headers before any is read."""

import math
from collections.abc import Sequence

import psutil
import torch

from tokenloom_common.failures import StartupError
from tokenloom_executor.weights.checkpoint import TensorSpec
from tokenloom_executor.weights.loader import WeightLoader
from tokenloom_kernels.blocks import SCHEMES
from tokenloom_kernels.cgroups import memory_limit


def free_host_bytes() -> int:
    return int(min(psutil.virtual_memory().available, memory_limit() - psutil.Process().memory_info().rss))


def weight_bytes(specs: Sequence[TensorSpec], loader: WeightLoader) -> int:
    """What one rank will hold. It errs low, so that no model that fits is refused."""
    kernels, elements = loader.kernels, sum(math.prod(spec.shape) for spec in specs)
    held = widened = elements * kernels.dtype.itemsize
    # The reference widens every matrix, and the other sets none.
    if kernels.name != "reference":
        held = min(widened, loader.checkpoint.stored_bytes(specs))
        if loader.format:
            held = min(held, elements * SCHEMES[loader.format].block_bytes // SCHEMES[loader.format].size)
    return held // loader.shard.ranks


def require_room(name: str, specs: Sequence[TensorSpec], loader: WeightLoader) -> None:
    device, needed = loader.kernels.device, weight_bytes(specs, loader)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_host_bytes()
    if needed > free:
        raise StartupError(
            f"model {name!r} needs {needed / 2**30:,.2f} GiB for its weights, and {free / 2**30:,.2f} GiB of "
            f"{device.type} memory is free: try --quantize, a smaller file or more devices"
        )
