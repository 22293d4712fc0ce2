"""The start-up check of the operations that only latent attention uses."""

import torch

from .comparison import Comparison
from .interface import Adapters


def check_latents(check: Comparison, rows: int = 37, plain: int = 24, latent: int = 136) -> None:
    """With three heads, whose rotary part has 16 elements and whose values have 8."""
    ours, theirs, heads, width, rank = check.kernels, check.reference, 3, plain + 8, 5
    queries = check.random(rows, heads, plain + 16)
    slots = torch.arange(rows, dtype=torch.int32, device=ours.device) % 2
    table = torch.tensor([[[0, 0]], [[16, rank]]], dtype=torch.int32, device=ours.device)
    adapters = Adapters(
        slots, table, check.random(16 + rank * (latent + heads * width), dtype=ours.narrow_dtype) / 4
    )
    for x, outputs in ((queries[..., :plain], latent), (check.random(rows, heads, latent), 8)):
        matrices = check.random(heads, outputs, x.shape[2], dtype=ours.narrow_dtype)
        y = ours.multiply_heads(x, ours.pack_heads(matrices))
        check.expect("multiply_heads", y, theirs.multiply_heads(x.float(), theirs.pack_heads(matrices)))
        expected = y.to(torch.float32, copy=True)
        ours.add_head_adapters(y, x, adapters, 0, width, outputs == latent)
        theirs.add_head_adapters(expected, x.float(), adapters, 0, width, outputs == latent)
        check.expect("add_head_adapters", y, expected)
    compressed = check.random(rows, latent + 16)
    parts = (
        queries[..., plain:],
        check.random(rows, heads * latent),
        compressed[:, latent:],
        compressed[:, :latent],
    )
    for interleaved in (False, True):
        got, expected = (each.join_latents(*parts, interleaved) for each in (ours, theirs))
        check.expect("join_latents", got, expected, exactly=True)
