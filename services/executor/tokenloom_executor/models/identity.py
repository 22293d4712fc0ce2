"""A served model's two identities: which weights it has, and how it computes with them."""

import hashlib
import json

from tokenloom_common.model_files import ModelFiles
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.models.model import Model
from tokenloom_kernels.interface import ARITHMETIC_VERSION


def fingerprint(files: ModelFiles, model: Model, settings: ExecutorSettings) -> str:
    """Covers every tensor, the config and the number format, but not the name or the place of the files.

    Call it after loading, when `files` knows all that was read.
    """
    # LongRoPE chooses its frequencies by the served context, so one checkpoint can be two models.
    rotaries = {
        " ".join(f"{x:.4g}" for x in [*each.frequencies.tolist(), each.gain]) for each in model.rotaries
    }
    covered = [
        files.config_hash().hex(),
        files.content_hashes(),
        sorted(rotaries),
        settings.quantize,
        settings.random_weights,
    ]
    return "fp_" + hashlib.sha256(json.dumps(covered).encode()).hexdigest()[:24]


def arithmetic(model: Model) -> str:
    """Equal wherever equal weights give equal bits, as in `v1 cpu float32 kv=float16 ranks=1`."""
    kernels = model.scope.kernels
    parts = [
        f"v{ARITHMETIC_VERSION}",
        kernels.name,
        kernels.variant,
        str(kernels.dtype),
        f"kv={kernels.cache_dtype}",
        f"ranks={model.scope.shard.ranks}",
        "" if kernels.reproducible else "unreproducible",
    ]
    return " ".join(filter(None, parts)).replace("torch.", "")
