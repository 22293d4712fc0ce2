"""Llama 2 and 3, and the base that the other rotary families change."""

from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.models.blueprint import (
    MAX_LAYERS,
    Blueprint,
    LayerPlan,
    Matrix,
    NormStyle,
    read_activation,
    within,
)
from tokenloom_executor.models.rotary import read_rotary, rope_settings, stretched_length
from tokenloom_kernels.interface import Heads


def describe(config: Config, context_limit: int | None) -> Blueprint:
    config = config.with_defaults(max_position_embeddings=2048)
    hidden, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    queries = config.integer("num_attention_heads")
    keys = config.integer("num_key_value_heads", queries)
    if queries % keys:
        raise config.error(
            "num_key_value_heads", f"is {keys}, which doesn't divide {queries} attention heads"
        )
    size = config.integer("head_dim", hidden // queries, most=4096)
    rope = rope_settings(config)
    context_length = within(stretched_length(rope), context_limit)
    rotary = read_rotary(rope, size, context_length)
    attention_bias, mlp_bias = config.flag("attention_bias"), config.flag("mlp_bias")

    def layer(at: str) -> LayerPlan:
        return LayerPlan(
            heads=Heads(queries, keys, size, size**-0.5),
            rotary=rotary,
            attention_norm=f"{at}.input_layernorm",
            qkv=tuple(
                Matrix(f"{at}.self_attn.{name}_proj", count * size, hidden, attention_bias)
                for name, count in (("q", queries), ("k", keys), ("v", keys))
            ),
            attention_out=Matrix(f"{at}.self_attn.o_proj", hidden, queries * size, attention_bias),
            mlp_norm=f"{at}.post_attention_layernorm",
            mlp_in=tuple(Matrix(f"{at}.mlp.{name}_proj", inner, hidden, mlp_bias) for name in ("gate", "up")),
            mlp_out=Matrix(f"{at}.mlp.down_proj", hidden, inner, mlp_bias),
        )

    layers = config.integer("num_hidden_layers", most=MAX_LAYERS)
    return Blueprint(
        context_length=context_length,
        embedding=Matrix("embed_tokens", config.integer("vocab_size"), hidden),
        tied=config.flag("tie_word_embeddings"),
        layers=tuple(layer(f"layers.{index}") for index in range(layers)),
        final_norm="norm",
        norms=NormStyle(config.number("rms_norm_eps", 1e-6)),
        activation=read_activation(config, "hidden_act", "silu"),
    )
