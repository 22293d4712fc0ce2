"""Times long prefill on our kernel and through cuDNN, at a model's own heads."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..comparison import Comparison
from ..interface import Heads, LongPass
from ..synthetic import make_batch, scattered_passes
from . import long_prefill
from .kernels import CudaKernels
from .tuner import Variant


def tune_prefill(kernels: CudaKernels, heads: Heads) -> None:
    """On four tiles that follow a cached one, which also checks each shape that cuDNN will get."""
    if kernels.reproducible or not long_prefill.suits(heads):
        return
    check, tile = Comparison(kernels), kernels.prefill_tile
    (whole,), pages = scattered_passes([(tile, 4 * tile)])
    batch = replace(make_batch([whole], kernels.device), long_passes=[LongPass(0, tile, whole.rows)])
    ours, theirs = (cache[0] for cache in check.caches(pages, heads))
    # As wide as a layer's rows, since cuDNN compiles for the strides too.
    queries = check.random(whole.rows, heads.columns)[:, : heads.query_columns]
    # The reference holds every score at once, so it gets only a row from each tile.
    rows = [0, 2 * tile - 1, 2 * tile + tile // 3, 4 * tile - 1]
    singles = make_batch([replace(whole, cached=tile + row, rows=1) for row in rows], kernels.device)
    expected = check.reference.attend(queries[rows].float(), theirs, singles, heads)

    def compare(result: Tensor) -> None:
        for row, wanted in zip(rows, expected, strict=True):
            check.expect("attend", result[row], wanted)
        check.expect("attend", result * 0, torch.zeros_like(result), exactly=True)

    run = partial(kernels.attend_with, queries, ours, batch, heads, None)
    variants = [
        Variant("paged", partial(run, cudnn=False), compare, same_bits=True),
        Variant(long_prefill.CUDNN, partial(run, cudnn=True), compare),
    ]
    kernels.tuner.tune(long_prefill.tuning_key(heads, kernels.cache_dtype), variants)
