"""How large the KV pool and a step may be."""

import torch

from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.cache.specs import pages_for
from tokenloom_executor.models.memory import free_host_bytes
from tokenloom_executor.models.model import Model
from tokenloom_executor.running.model_runner import ModelRunner
from tokenloom_executor.running.recurrent_states import (
    DRAFT_STATES,
    choose_state_count,
    recurrent_spec,
    state_bytes,
)
from tokenloom_executor.running.warm_up import run_dummy_step
from tokenloom_executor.scheduling.plan import Limits
from tokenloom_kernels.cuda.kernels import MAX_RECORDED_ROWS

# By kernel set.
DEFAULT_ROWS = {"cpu": 512, "cuda": 8192, "reference": 512}
# Draws bound a step's decoding streams, and its memory for logits. A GPU with room for them takes more.
USUAL_DRAWS, MAX_DRAWS = 256, 1024
LOGITS_SHARE = 1 / 64
# For sessions' embeddings.
SPARE_STATES = 8192
# A CPU host has other things to do with its memory. A GPU is ours, but for what graphs and libraries take.
CPU_SHARE = 0.1
CUDA_SHARE = 0.9
# Set aside for the driver's own copies of the graphs, which don't shrink with the free memory.
GRAPH_BYTES = 256 << 20
# Pool slots are numbered in 32 bits, and the scheduler keeps a few numbers for each block.
MAX_BLOCKS = 1 << 22


def choose_limits(settings: ExecutorSettings, model: Model, draft: Model | None = None) -> Limits:
    kernels = model.scope.kernels
    device, rows = kernels.device.type, settings.max_batch_tokens or DEFAULT_ROWS[kernels.name]
    models = [each for each in (model, draft) if each]
    page_bytes = sum(map(_page_bytes, models))
    free = _free_device_bytes(model, rows) if device == "cuda" else free_host_bytes()
    if model.tower_shape and device == "cuda":
        free -= model.tower_shape.memory_bytes
    share = CUDA_SHARE if device == "cuda" else CPU_SHARE
    # Recurrent states may take as much as pages do.
    states = choose_state_count(settings, model, page_bytes, int(free * share / (1 + share)), free)
    free -= states * state_bytes(model) + DRAFT_STATES * state_bytes(draft)
    # The rotary tables cover the longest context that a pool in this memory could hold.
    longest = model.cache_layout.longest_sequence(free // page_bytes, model.context_length)
    free -= longest * sum(4 * rotary.width for each in models for rotary in each.rotaries)
    most = min(max(0, free) // page_bytes, MAX_BLOCKS // max(each.cache_layout.groups for each in models))
    pages = settings.kv_pages or max(1, min(int(free * share) // page_bytes, most))
    if pages > most:
        raise StartupError(
            f"{pages} KV pages need {pages * page_bytes >> 20} MiB, and at most {most} fit on this {device}: "
            "lower --kv-pages"
        )
    return limits_for(model, pages, rows, recurrent_states=states)


def limits_for(
    model: Model,
    pages: int,
    rows: int,
    spare_states: int = SPARE_STATES,
    recurrent_states: int = DRAFT_STATES,
) -> Limits:
    layout = model.cache_layout
    vocab_size, hidden_size = model.embedding.vocab_size, model.embedding.hidden_size
    length = layout.longest_sequence(pages, model.context_length)
    # Any one row must fit: its block tables, its history, a bias for every id, and its mask.
    one_row = 4 * (model.context_length + vocab_size) + 2 * layout.groups * pages_for(length)
    list_space = max(1 << 22, one_row, 4 * rows * layout.groups)
    recurrent = recurrent_spec(model, recurrent_states, _page_bytes(model))
    device, draws = model.scope.kernels.device, USUAL_DRAWS
    if device.type == "cuda":
        draws = draws_within(torch.cuda.get_device_properties(device).total_memory, vocab_size)
    return Limits(
        layout,
        pages,
        spare_states,
        length,
        vocab_size,
        hidden_size,
        rows,
        draws,
        list_space,
        recurrent,
        model.tower_shape,
    )


def draws_within(memory: int, vocab_size: int) -> int:
    """A draw takes a float32 logit and an adjusted score for each id."""
    fitting = int(memory * LOGITS_SHARE) // (8 * vocab_size)
    return min(max(USUAL_DRAWS, fitting // USUAL_DRAWS * USUAL_DRAWS), MAX_DRAWS)


def _page_bytes(model: Model) -> int:
    layout, kernels = model.cache_layout, model.scope.kernels
    elements = layout.groups * layout.block_elements
    states = layout.groups * model.embedding.hidden_size
    return elements * kernels.cache_dtype.itemsize + states * kernels.dtype.itemsize


def _free_device_bytes(model: Model, rows: int) -> int:
    """What is left beside the largest step and the largest graph, measured by running them."""
    torch.cuda.empty_cache()
    try:
        runner = ModelRunner(model, limits_for(model, 1, rows, recurrent_states=1))
        # Graphs keep a pool of their own, which a step that isn't recorded can't use.
        for size in sorted({min(rows, MAX_RECORDED_ROWS), rows}):
            run_dummy_step(runner, size)
        del runner
    except torch.OutOfMemoryError as error:
        raise StartupError(f"a step of {rows} tokens overfills the GPU: lower --max-batch-tokens") from error
    # The allocator still holds the step's peak, so this figure leaves it out.
    free, _ = torch.cuda.mem_get_info()
    torch.cuda.empty_cache()
    return max(0, free - GRAPH_BYTES)
