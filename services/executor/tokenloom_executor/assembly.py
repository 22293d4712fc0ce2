"""From settings to a runner that is ready."""

from dataclasses import replace

import structlog
import torch

from tokenloom_common.failures import StartupError
from tokenloom_common.logs import progress_lines
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.adapters.store import AdapterStore
from tokenloom_executor.models.encoder import Encoder
from tokenloom_executor.models.loading import ModelSource, load_model
from tokenloom_executor.models.model import Model
from tokenloom_executor.running.encoder_runner import EncoderRunner
from tokenloom_executor.running.model_runner import ModelRunner
from tokenloom_executor.running.sizing import DEFAULT_ROWS, choose_limits, limits_for
from tokenloom_executor.running.warm_up import warm_up
from tokenloom_executor.start_check import check_model, tune_model
from tokenloom_executor.weights.sharding import Shard
from tokenloom_kernels.comparison import KernelMismatch
from tokenloom_kernels.cuda import CudaKernels, obstacles
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.reference import ReferenceKernels

log = structlog.get_logger()


def load_runner(settings: ExecutorSettings, kernels: Kernels | None = None) -> ModelRunner | EncoderRunner:
    kernels = kernels or choose_kernels(settings)
    try:
        model = load_checked(settings, kernels)
        if isinstance(model, Encoder):
            encoder = EncoderRunner(model, settings.max_batch_tokens or DEFAULT_ROWS[kernels.name])
            with progress_lines("warming up"):
                encoder.warm_up()
            return encoder
        adapters = None
        if settings.adapter_dir is not None:
            adapters = AdapterStore(settings.adapter_dir, settings.adapter_megabytes, model)
        draft = _load_draft(settings, kernels, model)
        runner = ModelRunner(model, choose_limits(settings, model, draft), adapters)
        with progress_lines("warming up"):
            warm_up(runner)
        if draft is not None:
            limits = limits_for(draft, runner.limits.pages, runner.limits.rows, spare_states=0)
            runner.draft = ModelRunner(draft, replace(limits, draws=runner.limits.draws))
            warm_up(runner.draft)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(f"model {settings.model!r} doesn't fit in {kernels.device.type} memory") from error
    return runner


def load_checked(settings: ExecutorSettings, kernels: Kernels, shard: Shard | None = None) -> Model:
    """On a GPU, also makes sure that the kernels give the reference's results at this model's shapes."""
    model = load_model(settings, kernels, shard)
    if isinstance(kernels, CudaKernels) and kernels.device.type == "cuda":
        try:
            with progress_lines("checking and tuning kernels"):
                check_model(kernels, model)
                tune_model(kernels, model)
        except (KernelMismatch, ValueError) as error:
            raise StartupError(f"{error}; --kernels reference serves without these kernels") from error
    log.info("model loaded", model=settings.model, kernels=kernels.name, device=str(kernels.device))
    return model


def uses_cuda(settings: ExecutorSettings) -> bool:
    return settings.device != "cpu" and not obstacles.obstacle(settings.kernels != "reference")


def choose_kernels(settings: ExecutorSettings) -> Kernels:
    obstacle = None if settings.device == "cpu" else obstacles.obstacle(settings.kernels != "reference")
    if settings.device == "cuda" and obstacle:
        raise StartupError(f"--device cuda can't be used: {obstacle}")
    if obstacle and obstacles.driver_cuda():
        log.warning("serving on the CPU although there is an NVIDIA driver", cause=obstacle)
    on_cuda = uses_cuda(settings)
    dtype = torch.float32
    if on_cuda:
        source = ModelSource(settings.model, settings.revision)
        dtype = torch.float16 if source.dtype == torch.float16 else torch.bfloat16

    if settings.kernels == "reference":
        if settings.reproducible:
            raise StartupError("--reproducible can't be combined with --kernels reference")
        if settings.threads:
            torch.set_num_threads(settings.threads)
        return ReferenceKernels("cuda" if on_cuda else "cpu", dtype, settings.fp8_kv_cache)
    # torch does only odd jobs from here on, and its idle threads would spin on the kernels' cores.
    torch.set_num_threads(1)
    if on_cuda:
        return CudaKernels(
            dtype,
            settings.reproducible,
            fp8_cache=settings.fp8_kv_cache,
            fast_products=settings.fast_products,
        )
    if settings.fp8_kv_cache:
        raise StartupError("--fp8-kv-cache needs a GPU, and this executor would run on the CPU: leave it out")
    from tokenloom_kernels.cpu import CpuKernels

    with progress_lines("compiling kernels"):
        return CpuKernels(settings.threads, settings.fast_products)


def _load_draft(settings: ExecutorSettings, kernels: Kernels, model: Model) -> Model | None:
    if settings.speculate in (None, "ngram"):
        return None
    draft = load_checked(
        replace(settings, model=str(settings.speculate), revision=None, text_only=True), kernels
    )
    ours, theirs = model.embedding.vocab_size, draft.embedding.vocab_size
    # Models with one tokenizer may still pad their output layers differently.
    if abs(theirs - ours) > ours // 100:
        raise StartupError(
            f"--speculate {settings.speculate!r} has a vocabulary of {theirs}, and the model "
            f"one of {ours}: a draft model must have the same tokenizer"
        )
    return draft
