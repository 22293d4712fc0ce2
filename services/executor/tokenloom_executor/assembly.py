"""From settings to a runner that is ready."""

from dataclasses import replace

import structlog
import torch

from tokenloom.internal.executor_settings import ExecutorSettings
from tokenloom.internal.startup import StartupError
from tokenloom_executor.adapters import AdapterStore
from tokenloom_executor.models import checkpoint_dtype, load_model
from tokenloom_executor.models.interface import Model
from tokenloom_executor.models.sharding import Shard
from tokenloom_executor.running.model_runner import ModelRunner
from tokenloom_executor.running.sizing import choose_limits
from tokenloom_executor.running.warm_up import warm_up
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.layout import PAGE_SIZE
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_kernels.self_check import KernelMismatch, check_kernels

log = structlog.get_logger()


def load_runner(settings: ExecutorSettings, kernels: Kernels | None = None) -> ModelRunner:
    kernels = kernels or choose_kernels(settings)
    try:
        model = load_checked(settings, kernels)
        adapters = None
        if settings.adapter_dir is not None:
            adapters = AdapterStore(settings.adapter_dir, settings.adapter_megabytes, model, kernels)
        draft = _load_draft(settings, kernels, model)
        runner = ModelRunner(model, kernels, choose_limits(settings, model, kernels, draft), adapters)
        warm_up(runner)
        if draft is not None:
            runner.draft = _draft_runner(draft, runner)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(f"model {settings.model!r} doesn't fit in {kernels.device.type} memory") from error
    return runner


def load_checked(settings: ExecutorSettings, kernels: Kernels, shard: Shard | None = None) -> Model:
    """On a GPU, also makes sure that the kernels give the reference's results at this model's head shape."""
    caps = [settings.context_length, settings.kv_pages and settings.kv_pages * PAGE_SIZE]
    model = load_model(settings, kernels, min(filter(None, caps), default=None), shard)
    if kernels.name == "cuda" and kernels.device.type == "cuda":
        try:
            check_kernels(kernels, model.shape.heads)
        except (KernelMismatch, ValueError) as error:
            raise StartupError(f"{error}; --kernels reference serves without these kernels") from error
    log.info("model loaded", model=settings.model, kernels=kernels.name, device=str(kernels.device))
    return model


def uses_cuda(settings: ExecutorSettings) -> bool:
    return settings.device != "cpu" and not _cuda_obstacle(settings)


def choose_kernels(settings: ExecutorSettings) -> Kernels:
    obstacle = None if settings.device == "cpu" else _cuda_obstacle(settings)
    if settings.device == "cuda" and obstacle:
        raise StartupError(f"--device cuda can't be used: {obstacle}")
    if obstacle and torch.cuda.is_available():
        log.warning("serving on the CPU although there is a GPU", cause=obstacle)
    on_cuda = uses_cuda(settings)
    dtype = torch.float32
    if on_cuda:
        dtype = torch.float16 if checkpoint_dtype(settings) == torch.float16 else torch.bfloat16

    if settings.kernels == "reference":
        if settings.reproducible:
            raise StartupError("--reproducible can't be combined with --kernels reference")
        if settings.threads:
            torch.set_num_threads(settings.threads)
        return ReferenceKernels("cuda" if on_cuda else "cpu", dtype)
    # torch does only odd jobs from here on, and its idle threads would spin on the kernels' cores.
    torch.set_num_threads(1)
    if on_cuda:
        from tokenloom_kernels.cuda import CudaKernels

        return CudaKernels(dtype, settings.reproducible)
    from tokenloom_kernels.cpu import CpuKernels

    return CpuKernels(settings.threads)


def _cuda_obstacle(settings: ExecutorSettings) -> str | None:
    if not torch.cuda.is_available():
        return "torch finds no GPU" if torch.version.cuda else "this build of torch has no CUDA support"
    if settings.kernels == "reference":
        return None
    if torch.cuda.get_device_capability() < (8, 0):
        return "the kernels need compute capability 8.0 or later; --kernels reference doesn't"
    try:
        import cupy  # noqa: F401
    except ImportError:
        return "CuPy isn't installed: install the `cuda` extra"
    return None


def _load_draft(settings: ExecutorSettings, kernels: Kernels, model: Model) -> Model | None:
    if settings.speculate in (None, "ngram"):
        return None
    draft = load_checked(replace(settings, model=str(settings.speculate)), kernels)
    # Models with one tokenizer may still pad their output layers differently.
    if abs(draft.shape.vocab_size - model.shape.vocab_size) > model.shape.vocab_size // 100:
        raise StartupError(
            f"--speculate {settings.speculate!r} has a vocabulary of {draft.shape.vocab_size}, and the model "
            f"one of {model.shape.vocab_size}: a draft model must have the same tokenizer"
        )
    return draft


def _draft_runner(draft: Model, main: ModelRunner) -> ModelRunner:
    limits = replace(
        main.limits,
        spare_states=0,
        context_length=draft.shape.context_length,
        vocab_size=draft.shape.vocab_size,
        hidden_size=draft.shape.hidden_size,
    )
    runner = ModelRunner(draft, main.kernels, limits)
    warm_up(runner)
    return runner
