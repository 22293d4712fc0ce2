"""What all towers share: a stack of blocks over a crop's patches, which can be run a piece at a time.

Patches are ordered token by token: first those of the square that becomes the first token. So any band of
whole tokens can go through a block, or through the projection, by itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from tokenloom_executor.layers import LayerNorm, Mlp, Scope, StepContext
from tokenloom_executor.layers.bidirectional import BidirectionalAttention
from tokenloom_executor.scheduling.plan import TowerShape
from tokenloom_executor.weights.config import Config, ConfigError, Positive
from tokenloom_kernels.interface import Heads

# By device. A band is enough work to hide its Python, and little enough that nobody waits long for it.
_BAND_PATCHES = {"cpu": 512, "cuda": 4096}

_for_each_channel = BeforeValidator(lambda value: value if isinstance(value, list) else [value] * 3)


class PixelScaling(Config):
    """The image processor's settings that say what numbers a pixel becomes."""

    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: Annotated[list[float], Field(min_length=3, max_length=3), _for_each_channel] = [0.5] * 3
    image_std: Annotated[list[Positive], Field(min_length=3, max_length=3), _for_each_channel] = [0.5] * 3

    def scales_and_shifts(self) -> tuple[Tensor, Tensor]:
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else ([0.0] * 3, [1.0] * 3)
        factor = self.rescale_factor if self.do_rescale else 1.0
        return factor / torch.tensor(std), -torch.tensor(mean) / torch.tensor(std)


class TowerBlock(NamedTuple):
    attention_norm: LayerNorm
    attention: BidirectionalAttention
    mlp_norm: LayerNorm
    mlp: Mlp


def equal_heads(hidden_size: int, count: int) -> Heads:
    if hidden_size % count:
        raise ConfigError(f"vision_config has {count} heads, which don't divide its width of {hidden_size}")
    return Heads(count, count, hidden_size // count, (hidden_size // count) ** -0.5)


class VisionTower(ABC):
    """A constructor makes its layers in the given scope, and sets the attributes that have no default."""

    # A pattern for its tensors, and for those of them that have no part in the features.
    own_tensors: ClassVar[str]
    unused_tensors: ClassVar[str | None] = None
    # Whether a crop's tokens attend to each other in the language model, in both directions.
    two_way: ClassVar[bool] = False

    blocks: list[TowerBlock]
    # A patch's side in pixels, and a token's in patches.
    patch_size: int
    merge: int
    # The side of every crop in patches, if it is fixed.
    grid_side: int | None = None
    # How many vectors a token has. After the first, each is added to the output of one of the first layers.
    outputs: int = 1
    # With several axes of positions: how many of the language model's rotary pairs follow each.
    rotary_sections: Sequence[int] = ()

    def __init__(self, scope: Scope, config: dict[str, Any], pixels: PixelScaling, text_size: int) -> None:
        """`config` is all of config.json, and `text_size` the language model's hidden size."""
        self.kernels, self.text_size = scope.kernels, text_size

    @abstractmethod
    def embed(self, patches: Tensor, places: Tensor, grid: tuple[int, int]) -> Tensor:
        """`places` has each patch's row and column in the crop's `grid`."""

    def rotary_table(self, places: Tensor, grid: tuple[int, int]) -> Tensor | None:
        return None

    @abstractmethod
    def project(self, block: int, x: Tensor, features: Tensor, step: StepContext | None) -> None:
        """Writes whichever of [outputs, tokens, text size] come from this block's output, `x`."""

    def shape(self, text_weights: int, memory_bytes: int) -> TowerShape:
        """`text_weights` is how many the language model multiplies a row by."""
        width, per_token = self.blocks[0].attention.heads.query_columns, self.merge**2
        item_bytes, band = self.kernels.dtype.itemsize, _BAND_PATCHES[self.kernels.device.type]
        fixed_tokens = self.grid_side and (self.grid_side // self.merge) ** 2
        return TowerShape(
            token_side=self.patch_size * self.merge,
            fixed_tokens=fixed_tokens,
            two_way_tokens=(fixed_tokens or 0) * self.two_way,
            multi_axis=bool(self.rotary_sections),
            stages=len(self.blocks) + 1,
            band_tokens=max(1, band // per_token),
            # A block's matrices have about 12 squares of its width, and attention takes two products.
            token_rows=12 * width**2 * per_token / text_weights,
            pair_rows=2 * width * per_token**2 / text_weights,
            feature_bytes=self.outputs * self.text_size * item_bytes,
            work_bytes=7 * width * per_token * item_bytes,
            memory_bytes=memory_bytes,
        )


class CropRun:
    """One crop on its way through the tower. Its bands depend on nothing but its size, nor do its bits.

    A piece finishes one block for one band, and computes that band's queries, keys and values for the next.
    """

    def __init__(self, tower: VisionTower, shape: TowerShape, pixels: Tensor) -> None:
        """Takes uint8 [height, width, channels], on the device."""
        self._tower, self._per_token = tower, tower.merge**2
        patch, merge, device = tower.patch_size, tower.merge, pixels.device
        rows, columns = (each // (patch * merge) for each in pixels.shape[:2])
        self._grid, count = (rows * merge, columns * merge), rows * columns * self._per_token
        used = pixels[: self._grid[0] * patch, : self._grid[1] * patch]
        self._squares = used.unflatten(0, (-1, patch)).unflatten(2, (-1, patch)).permute(0, 2, 4, 1, 3)
        token, within = (numbers := torch.arange(count, device=device)) // merge**2, numbers % merge**2
        corners = torch.stack([token // columns, token % columns], 1) * merge
        self._places = corners + torch.stack([within // merge, within % merge], 1)
        self._rows = numbers.int()
        self._starts = torch.arange(2, dtype=torch.int32, device=device) * count

        width, dtype = tower.blocks[0].attention.heads.query_columns, tower.kernels.dtype
        self.features = torch.empty(
            tower.outputs, rows * columns, tower.text_size, dtype=dtype, device=device
        )
        self._residual = self.features.new_empty(count, width)
        # One block's are still read while the next one's are written.
        self._qkv = self.features.new_empty(2, count, 3 * width)
        band = shape.band(rows * columns) * self._per_token
        self._bands = [range(first, min(first + band, count)) for first in range(0, count, band)]
        self._done = 0

    @property
    def finished(self) -> bool:
        return self._done == len(self._bands) * (len(self._tower.blocks) + 1)

    @property
    def next_band(self) -> range:
        return self._bands[self._done % len(self._bands)]

    def advance(self, step: StepContext | None) -> None:
        """Runs the next piece. `step` has the adapters for its patches, if any."""
        tower, stage, band = self._tower, self._done // len(self._bands), self.next_band
        own = slice(band.start, band.stop)
        x, places = self._residual[own], self._places[own]
        if stage == 0:
            x.copy_(tower.embed(self._squares[places[:, 0], places[:, 1]].flatten(2), places, self._grid))
        else:
            block = tower.blocks[stage - 1]
            update = block.attention.attend(self._qkv[(stage - 1) % 2], self._starts, band, step)
            tower.kernels.add(x, block.mlp(block.mlp_norm(x, update), step))
            tokens = slice(band.start // self._per_token, band.stop // self._per_token)
            tower.project(stage - 1, x, self.features[:, tokens], step)
        if stage < len(tower.blocks):
            block, rotary = tower.blocks[stage], tower.rotary_table(places, self._grid)
            qkv = block.attention.project(block.attention_norm(x), rotary, step=step)
            # torch's own copy would use one thread.
            tower.kernels.copy_rows(self._qkv[stage % 2], self._rows[own], qkv, self._rows[: len(band)])
        self._done += 1
