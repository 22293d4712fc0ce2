"""How large the KV pool and a step may be."""

from dataclasses import replace
from pathlib import Path

import psutil
import torch

from tokenloom.internal.executor_settings import ExecutorSettings
from tokenloom.internal.startup import StartupError
from tokenloom_executor.models.interface import Model, Shape
from tokenloom_executor.running.model_runner import ModelRunner
from tokenloom_executor.running.warm_up import run_dummy_step
from tokenloom_executor.scheduling.plan import Limits
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.layout import PAGE_SIZE

# By kernel set.
DEFAULT_ROWS = {"cpu": 512, "cuda": 8192, "reference": 512}
# Bounds the memory for logits.
MAX_DRAWS = 256
# For sessions' embeddings.
SPARE_STATES = 8192
# A CPU host has other things to do with its memory. A GPU is ours, but for what graphs and libraries take.
CPU_SHARE = 0.1
CUDA_SHARE = 0.9
# Pool slots are numbered in 32 bits, and the scheduler keeps a few words for each page.
MAX_PAGES = 1 << 22


def choose_limits(
    settings: ExecutorSettings, model: Model, kernels: Kernels, draft: Model | None = None
) -> Limits:
    shape, device = model.shape, kernels.device.type
    rows = settings.max_batch_tokens or DEFAULT_ROWS[kernels.name]
    limits = Limits(
        pages=1,
        spare_states=SPARE_STATES,
        context_length=shape.context_length,
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        rows=rows,
        draws=MAX_DRAWS,
        # Any one draw must fit: its history, a bias for every id, and its mask.
        words=max(1 << 22, 4 * (shape.context_length + shape.vocab_size), 4 * rows),
    )
    page_bytes = sum(_page_bytes(each.shape, kernels) for each in (model, draft) if each is not None)
    free = _free_device_bytes(model, kernels, limits) if device == "cuda" else _free_host_bytes()
    share = CUDA_SHARE if device == "cuda" else CPU_SHARE
    pages = settings.kv_pages or min(max(1, int(free * share) // page_bytes), MAX_PAGES)
    if pages > min(free // page_bytes, MAX_PAGES):
        raise StartupError(
            f"{pages} KV pages need {pages * page_bytes >> 20} MiB, and at most "
            f"{min(max(0, free) // page_bytes, MAX_PAGES)} fit on this {device}: lower --kv-pages"
        )
    return replace(limits, pages=pages, context_length=min(shape.context_length, pages * PAGE_SIZE))


def _page_bytes(shape: Shape, kernels: Kernels) -> int:
    elements = shape.layers * 2 * shape.heads.keys * PAGE_SIZE * shape.heads.size
    return elements * kernels.cache_dtype.itemsize + shape.hidden_size * kernels.dtype.itemsize


def _free_device_bytes(model: Model, kernels: Kernels, limits: Limits) -> int:
    """What is left beside the largest step, measured by running one."""
    torch.cuda.empty_cache()
    try:
        run_dummy_step(ModelRunner(model, kernels, limits), limits.rows)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"a step of {limits.rows} tokens doesn't fit on the GPU: lower --max-batch-tokens"
        ) from error
    # The allocator still holds the step's peak, so this figure leaves it out.
    free, _ = torch.cuda.mem_get_info()
    torch.cuda.empty_cache()
    return free


def _free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    for name in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        path = Path(name)
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return int(free)
