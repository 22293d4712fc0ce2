"""GPT-2: learned positions, layer norms, biases throughout and an MLP with no gate."""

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
from tokenloom_kernels.interface import Heads

# transformers takes either name, and prefers the general one.
_OWN_NAMES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def describe(config: Config, context_limit: int | None) -> Blueprint:
    config.refuse("add_cross_attention", "scale_attn_by_inverse_layer_idx")
    config = config.with_values(
        **{own: config.values[key] for key, own in _OWN_NAMES.items() if config.has(key)}
    )
    hidden, heads = config.integer("n_embd"), config.integer("n_head")
    if hidden % heads:
        raise config.error("n_head", f"is {heads}, which doesn't divide n_embd, {hidden}")
    size, inner = hidden // heads, config.integer("n_inner", 4 * hidden)
    scale = size**-0.5 if config.flag("scale_attn_weights", True) else 1.0

    def layer(at: str) -> LayerPlan:
        def matrix(name: str, outputs: int, inputs: int) -> Matrix:
            return Matrix(f"{at}.{name}", outputs, inputs, has_bias=True, transposed=True)

        return LayerPlan(
            heads=Heads(heads, heads, size, scale),
            rotary=None,
            attention_norm=f"{at}.ln_1",
            qkv=(matrix("attn.c_attn", 3 * hidden, hidden),),
            attention_out=matrix("attn.c_proj", hidden, hidden),
            mlp_norm=f"{at}.ln_2",
            mlp_in=(matrix("mlp.c_fc", inner, hidden),),
            mlp_out=matrix("mlp.c_proj", hidden, inner),
        )

    return Blueprint(
        context_length=within(config.integer("n_positions", least=2), context_limit),
        embedding=Matrix("wte", config.integer("vocab_size"), hidden),
        positions=Matrix("wpe", config.integer("n_positions"), hidden),
        tied=config.flag("tie_word_embeddings", True),
        layers=tuple(layer(f"h.{index}") for index in range(config.integer("n_layer", most=MAX_LAYERS))),
        final_norm="ln_f",
        norms=NormStyle(config.number("layer_norm_epsilon", 1e-5), centered=True),
        activation=read_activation(config, "activation_function", "gelu_new"),
    )
