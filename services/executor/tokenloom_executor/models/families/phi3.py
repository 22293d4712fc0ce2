"""Phi-3: Mistral whose checkpoint has already joined q, k and v, and gate and up."""

from dataclasses import replace

from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.models.blueprint import Blueprint, LayerPlan, Matrix
from tokenloom_executor.models.families import mistral
from tokenloom_executor.models.rotary import rope_settings


def describe(config: Config, context_limit: int | None) -> Blueprint:
    config = config.with_defaults(
        max_position_embeddings=4096, num_key_value_heads=None, rms_norm_eps=1e-5, sliding_window=None
    )
    rope = rope_settings(config)
    # Early releases gave LongRoPE these names.
    if rope.values["rope_type"] in ("su", "yarn"):
        config = config.with_values(rope_scaling={**rope.values, "rope_type": "longrope"})
    return mistral.describe(config, context_limit).with_layers(_join)


def _join(index: int, layer: LayerPlan) -> LayerPlan:
    def joined(name: str, parts: tuple[Matrix, ...]) -> tuple[Matrix]:
        return (Matrix(f"layers.{index}.{name}", sum(part.outputs for part in parts), parts[0].inputs),)

    return replace(
        layer, qkv=joined("self_attn.qkv_proj", layer.qkv), mlp_in=joined("mlp.gate_up_proj", layer.mlp_in)
    )
