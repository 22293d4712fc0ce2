"""SigLIP's tower over squares of one size, with Idefics 3's projection or Gemma 3's."""

import math
from functools import partial, reduce
from typing import Any, Literal

import torch
from torch import Tensor

from tokenloom_executor.layers import LayerNorm, Mlp, RmsNorm, Scope, StepContext
from tokenloom_executor.layers.bidirectional import BidirectionalAttention
from tokenloom_executor.layers.linear import Linear
from tokenloom_executor.layers.mlp import ActivationName
from tokenloom_executor.layers.patches import BareMatrix, GridEmbedding, PatchEmbedding
from tokenloom_executor.models.config import Section
from tokenloom_executor.models.vision.tower import PixelScaling, TowerBlock, VisionTower, equal_heads
from tokenloom_executor.weights.config import Config, ConfigError, Count, LayerCount, Positive


class SiglipConfig(Config):
    # The published configs leave out whatever equals these.
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Count = 12
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Count = 16
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6


class _Idefics3VisionConfig(SiglipConfig):
    hidden_size: Count = 1152
    num_attention_heads: Count = 16
    patch_size: Count = 32


class _OuterConfig(Config):
    vision_config: Section = {}  # noqa: RUF012
    # Idefics 3's and Gemma 3's ways of saying how many patches make a token.
    scale_factor: Count = 2
    mm_tokens_per_image: Count = 256


class _Siglip(VisionTower):
    def build(self, scope: Scope, config: SiglipConfig, pixels: PixelScaling, merge: int) -> None:
        hidden, patch, side = config.hidden_size, config.patch_size, config.image_size // config.patch_size
        if not merge or side % merge:
            raise ConfigError(f"vision_config has {side} patches a side, which don't make whole tokens")
        self.patch_size, self.merge, self.grid_side = patch, merge, side
        heads = equal_heads(hidden, config.num_attention_heads)
        norm = partial(LayerNorm, size=hidden, epsilon=config.layer_norm_eps)
        mlp = partial(Mlp, gated=False, up=["fc1"], down="fc2", bias=True)
        at = scope / "embeddings"
        self.patches = PatchEmbedding(
            at / "patch_embedding", hidden, (patch, patch), *pixels.scales_and_shifts()
        )
        self.positions = GridEmbedding(at / "position_embedding", side, hidden)
        self.blocks = [
            TowerBlock(
                norm(at / "layer_norm1"),
                BidirectionalAttention(at / "self_attn", hidden, heads, output="out_proj"),
                norm(at / "layer_norm2"),
                mlp(at / "mlp", hidden, config.intermediate_size, config.hidden_act),
            )
            for _, at in scope.numbered("encoder.layers", config.num_hidden_layers)
        ]
        self.norm = norm(scope / "post_layernorm")

    def embed(self, patches: Tensor, places: Tensor, grid: tuple[int, int]) -> Tensor:
        return self.patches(patches) + self.positions.at(places)


class Idefics3Tower(_Siglip):
    """A token is a projection of its patches, side by side."""

    own_tensors = r"^(vision_model|connector)\."

    def __init__(self, scope: Scope, config: dict[str, Any], pixels: PixelScaling, text_size: int) -> None:
        super().__init__(scope, config, pixels, text_size)
        outer = _OuterConfig.parse(config)
        vision = _Idefics3VisionConfig.parse(outer.vision_config, "vision_config.")
        self.build(scope / "vision_model", vision, pixels, outer.scale_factor)
        self._joined = vision.hidden_size * self.merge**2
        at = scope / "connector.modality_projection"
        self.projection = Linear(at, {"proj": [text_size]}, self._joined, False, False)

    def project(self, block: int, x: Tensor, features: Tensor, step: StepContext | None) -> None:
        if block == len(self.blocks) - 1:
            features[0] = self.projection(self.norm(x).view(-1, self._joined), step)


class Gemma3Tower(_Siglip):
    """A token is a projection of its patches' mean."""

    own_tensors = r"^(vision_tower|multi_modal_projector)\."
    unused_tensors = r"^vision_tower\.head\."
    two_way = True

    def __init__(self, scope: Scope, config: dict[str, Any], pixels: PixelScaling, text_size: int) -> None:
        super().__init__(scope, config, pixels, text_size)
        outer = _OuterConfig.parse(config)
        vision = SiglipConfig.parse(outer.vision_config, "vision_config.")
        merge = vision.image_size // vision.patch_size // math.isqrt(outer.mm_tokens_per_image)
        self.build(scope / "vision_tower", vision, pixels, merge)
        at, hidden = scope / "multi_modal_projector", vision.hidden_size
        self.mean_norm = RmsNorm(at / "mm_soft_emb_norm", hidden, vision.layer_norm_eps, offset=1.0)
        self.projection = BareMatrix(at / "mm_input_projection_weight", hidden, text_size)

    def project(self, block: int, x: Tensor, features: Tensor, step: StepContext | None) -> None:
        if block == len(self.blocks) - 1:
            by_token = self.norm(x).float().view(-1, self.merge**2, x.shape[1])
            # torch's own mean adds in an order that depends on the processor.
            mean = reduce(torch.add, by_token.unbind(1)) / self.merge**2
            features[0] = self.projection(self.mean_norm(mean.to(x.dtype)))
