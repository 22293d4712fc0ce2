"""The reference for what latent attention does before and after it attends."""

import torch
from torch import Tensor

from .interface import Adapters, Weight


class ReferenceLatent:
    def multiply_heads(self, x: Tensor, weight: Weight) -> Tensor:
        return torch.einsum("rhi,hoi->rho", x, weight.data).flatten(1)

    def add_head_adapters(
        self, y: Tensor, x: Tensor, adapters: Adapters, site: int, width: int, transposed: bool
    ) -> None:
        _, heads, inputs = x.shape
        outputs = y.shape[1] // heads
        latent = outputs if transposed else inputs
        for slot in adapters.row_slots.unique().tolist():
            offset, rank = adapters.table[slot, site].tolist()
            pair = adapters.memory[offset : offset + rank * (latent + heads * width)].float()
            down, up = (
                pair[: rank * latent].view(rank, latent),
                pair[rank * latent :].view(rank, heads, width),
            )
            change = torch.einsum("rl,rhw->hwl", down, up)
            matrices = change[:, :inputs].mT if transposed else change[:, -outputs:]
            rows = adapters.row_slots == slot
            added = torch.einsum("rhi,hoi->rho", x[rows].float(), matrices).flatten(1)
            y[rows] = (y[rows].float() + added).to(y.dtype)

    def join_latents(
        self, turning: Tensor, absorbed: Tensor, key: Tensor, latent: Tensor, interleaved: bool
    ) -> Tensor:
        turning = torch.cat([turning, key[:, None]], 1)
        if interleaved:
            turning = torch.cat([turning[..., ::2], turning[..., 1::2]], -1)
        rest = torch.unflatten(torch.cat([absorbed, latent], 1), 1, (turning.shape[1], -1))
        return torch.cat([turning, rest], -1).flatten(1)
