"""Compares a kernel set with the reference, so that a wrong kernel stops the start and serves no one."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from .blocks import SCHEMES
from .comparison import Comparison
from .interface import Heads, Kernels, WeightFormat
from .self_check_bidirectional import check_bidirectional
from .self_check_experts import check_experts
from .self_check_latent import check_latents
from .self_check_products import check_products
from .self_check_recurrence import check_recurrence
from .synthetic import Draw, make_batch, scattered_passes


def check_kernels(
    kernels: Kernels, heads: Heads, formats: Iterable[WeightFormat] = (WeightFormat.Q8_0,)
) -> None:
    """Runs every operation, with the model's own heads and quantized formats. Raises KernelMismatch."""
    check = Comparison(kernels)
    check_common(check, formats)
    check_attention(check, heads)


def check_common(check: Comparison, formats: Iterable[WeightFormat]) -> None:
    """All but paged attention."""
    # A GPU needs a large product to reach its largest tile.
    outputs = 6152 if check.kernels.device.type == "cuda" else 136
    every_format = (None, *formats)
    for format in every_format:
        check.products((1, 70, 200), outputs, 768 if format and SCHEMES[format].size > 64 else 320, format)
    check.adapters(72, 136)
    check.norm(4120)
    check.activate(1048)
    check.add(1048)
    check.scale_logits(1003)
    check_experts(check)
    check_latents(check)
    check_recurrence(check)
    check_bidirectional(check, Heads(2, 1, 72, 0.125))
    check_sampler(check)
    # Last, so that a wrong norm or activation is named, and not the product that includes it.
    for format in every_format:
        check_products(check, format)


def check_attention(check: Comparison, heads: Heads) -> None:
    check.copies(heads)
    passes, pages = scattered_passes([(300, 1), (70, 45), (0, 1), (30, 2)])
    passes[1] = replace(passes[1], masks={3: [4, 66, 4], 44: [0, 100, 15]})
    batch = make_batch(passes, check.kernels.device, padding=3)
    check.rotate_and_store(batch, pages, heads, (heads.size - heads.latent) // 2, head_norms=True)
    for window in (None, 40):
        check.attend(batch, pages, replace(heads, window=window), sinks=window is not None)
    # A long context, which a GPU cuts into many parts.
    passes, pages = scattered_passes([(3000 if check.kernels.device.type == "cuda" else 200, 1), (5, 1)])
    check.attend(replace(make_batch(passes, check.kernels.device, padding=2), decoding=True), pages, heads)


def check_sampler(check: Comparison) -> None:
    penalties = {"repetition_penalty": 3, "frequency_penalty": 1, "presence_penalty": 1}
    draws = [
        Draw({"temperature": 0, "logprob_count": 6}),
        Draw({"temperature": 2, "top_p": 0.3}),
        Draw({"temperature": 3, "top_k": 12, "min_p": 0.1, "token_count": 4000}),
        Draw(penalties, bias={9: 4}, prompt=range(0, 60, 2), output=[3, 3, 9], allowed=range(50)),
    ]
    check.sample(check.random(4 * len(draws), 5003, dtype=torch.float32) * 3, 4 * draws)
