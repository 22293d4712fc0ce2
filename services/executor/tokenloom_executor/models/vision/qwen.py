"""The tower of Qwen3-VL and Qwen3.5: any grid of patches, with rotary positions on both of its axes."""

import math
from functools import lru_cache, partial
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import AliasChoices, AliasPath, Field
from torch import Tensor

from tokenloom_executor.layers import LayerNorm, Mlp, Scope, StepContext
from tokenloom_executor.layers.bidirectional import BidirectionalAttention
from tokenloom_executor.layers.linear import Linear
from tokenloom_executor.layers.mlp import ActivationName
from tokenloom_executor.layers.patches import GridEmbedding, PatchEmbedding
from tokenloom_executor.models.config import Section
from tokenloom_executor.models.vision.tower import PixelScaling, TowerBlock, VisionTower, equal_heads
from tokenloom_executor.weights.config import Config, ConfigError, Count, Index, LayerCount, Positive
from tokenloom_kernels.interface import Activation

_EPSILON = 1e-6
_SECTIONS = (AliasPath("text_config", key, "mrope_section") for key in ("rope_scaling", "rope_parameters"))


class QwenVisionConfig(Config):
    depth: LayerCount = 27
    hidden_size: Count = 1152
    intermediate_size: Count = 4304
    num_heads: Count = 16
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    patch_size: Count = 16
    temporal_patch_size: Count = 2
    spatial_merge_size: Count = 2
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: list[Index] = [8, 16, 24]  # noqa: RUF012
    rope_theta: Positive = Field(10_000.0, validation_alias=AliasPath("rope_parameters", "rope_theta"))


class _QwenOuterConfig(Config):
    vision_config: Section = {}  # noqa: RUF012
    sections: Annotated[list[Index], Field(min_length=3, max_length=3)] | None = Field(
        None, validation_alias=AliasChoices(*_SECTIONS)
    )


class _Merger:
    """Makes a token of its patches, side by side. Its norm takes each by itself, or else all together."""

    def __init__(self, scope: Scope, norm_size: int, joined: int, text_size: int) -> None:
        self._kernels, self._norm_size, self._joined = scope.kernels, norm_size, joined
        self._norm = LayerNorm(scope / "norm", norm_size, _EPSILON)
        self._first = Linear(scope, {"linear_fc1": [joined]}, joined, True, False)
        self._second = Linear(scope, {"linear_fc2": [text_size]}, joined, True, False)

    def __call__(self, x: Tensor, step: StepContext | None) -> Tensor:
        x = self._first(self._norm(x.view(-1, self._norm_size)).view(-1, self._joined), step)
        return self._second(self._kernels.activate(x, Activation.GELU, gated=False), step)


class Qwen3VlTower(VisionTower):
    own_tensors = r"^visual\."
    default_sections: ClassVar[list[int]] = [24, 20, 20]
    # Whether some blocks' outputs also go to the language model's first layers.
    deep_stack: ClassVar[bool] = True

    def __init__(self, scope: Scope, config: dict[str, Any], pixels: PixelScaling, text_size: int) -> None:
        super().__init__(scope, config, pixels, text_size)
        outer = _QwenOuterConfig.parse(config)
        vision, scope = QwenVisionConfig.parse(outer.vision_config, "vision_config."), scope / "visual"
        hidden, patch, self.merge = vision.hidden_size, vision.patch_size, vision.spatial_merge_size
        self.patch_size, self.rotary_sections = patch, outer.sections or self.default_sections
        heads, joined = equal_heads(hidden, vision.num_heads), hidden * self.merge**2
        taps = sorted(set(vision.deepstack_visual_indexes)) if self.deep_stack else []
        if heads.size % 4 or any(tap >= vision.depth for tap in taps):
            raise ConfigError(
                "vision_config needs heads of a multiple of 4, and deepstack indexes below depth"
            )
        self._frequencies = [vision.rope_theta ** (-4 * n / heads.size) for n in range(heads.size // 4)]
        self._angles = lru_cache(4)(self._make_angles)

        norm = partial(LayerNorm, size=hidden, epsilon=_EPSILON)
        mlp = partial(Mlp, gated=False, up=["linear_fc1"], down="linear_fc2", bias=True)
        kernel = vision.temporal_patch_size, patch, patch
        self.patches = PatchEmbedding(scope / "patch_embed.proj", hidden, kernel, *pixels.scales_and_shifts())
        self.positions = GridEmbedding(
            scope / "pos_embed", math.isqrt(vision.num_position_embeddings), hidden
        )
        self.blocks = [
            TowerBlock(
                norm(at / "norm1"),
                BidirectionalAttention(at / "attn", hidden, heads, qkv=["qkv"], output="proj"),
                norm(at / "norm2"),
                mlp(at / "mlp", hidden, vision.intermediate_size, vision.hidden_act),
            )
            for _, at in scope.numbered("blocks", vision.depth)
        ]
        # For each output: the block that it comes from, and its merger.
        self.mergers = [(vision.depth - 1, _Merger(scope / "merger", hidden, joined, text_size))]
        for tap in taps:
            at = scope / f"deepstack_merger_list.{vision.deepstack_visual_indexes.index(tap)}"
            self.mergers.append((tap, _Merger(at, joined, joined, text_size)))
        self.outputs = len(self.mergers)

    def embed(self, patches: Tensor, places: Tensor, grid: tuple[int, int]) -> Tensor:
        # The learned grid is stretched over the crop, corner to corner.
        axes = [places[:, n] * (self.positions.side - 1) / max(1, grid[n] - 1) for n in range(2)]
        return self.patches(patches) + self.positions.between(torch.stack(axes, 1))

    def rotary_table(self, places: Tensor, grid: tuple[int, int]) -> Tensor:
        """Half of a head's pairs turn with the patch's row, and half with its column."""
        return self._angles(max(grid))[places].transpose(1, 2).flatten(1)

    def project(self, block: int, x: Tensor, features: Tensor, step: StepContext | None) -> None:
        for output, (source, merger) in zip(features, self.mergers, strict=True):
            if source == block:
                output.copy_(merger(x, step))

    def _make_angles(self, places: int) -> Tensor:
        """[places, cosines then sines, pairs]."""
        angles = torch.arange(places)[:, None] * torch.tensor(self._frequencies, dtype=torch.float64)
        return torch.stack([angles.cos(), angles.sin()], 1).float().to(self.kernels.device)


class Qwen35Tower(Qwen3VlTower):
    default_sections: ClassVar[list[int]] = [11, 11, 10]
    deep_stack = False
