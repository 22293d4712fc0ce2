"""GPT-2: learned positions, layer norms, biases throughout and an MLP with no gate."""

from functools import partial

from pydantic import AliasChoices, Field
from torch import Tensor

from tokenloom_executor.layers import Attention, LayerNorm, Mlp, Scope, StepContext, TokenEmbedding
from tokenloom_executor.layers.embedding import PositionEmbedding
from tokenloom_executor.layers.mlp import ActivationName
from tokenloom_executor.models.config import ModelConfig
from tokenloom_executor.models.model import Model
from tokenloom_executor.weights.config import ConfigError, Count, LayerCount, Length, Positive
from tokenloom_executor.weights.gguf_tensors import GgufDialect
from tokenloom_kernels.interface import Heads


class Gpt2Config(ModelConfig):
    unsupported = ("add_cross_attention", "scale_attn_by_inverse_layer_idx")
    vocab_size: Count
    # transformers takes either name, and prefers the general one.
    n_embd: Count = Field(validation_alias=AliasChoices("hidden_size", "n_embd"))
    n_head: Count = Field(validation_alias=AliasChoices("num_attention_heads", "n_head"))
    n_layer: LayerCount = Field(validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    max_position_embeddings: Length = Field(
        validation_alias=AliasChoices("max_position_embeddings", "n_positions")
    )
    n_inner: Count | None = None
    activation_function: ActivationName = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    tie_word_embeddings: bool = True

    def heads(self) -> Heads:
        size, rest = divmod(self.n_embd, self.n_head)
        if rest:
            raise ConfigError(f"n_head is {self.n_head}, which doesn't divide n_embd, {self.n_embd}")
        return Heads(self.n_head, self.n_head, size, size**-0.5 if self.scale_attn_weights else 1.0)


class Gpt2(Model):
    config_class = Gpt2Config
    gguf = GgufDialect(
        "gpt2",
        epsilon_key="attention.layer_norm_epsilon",
        adjust=lambda v: {"layer_norm_epsilon": v["rms_norm_eps"], "n_inner": v["intermediate_size"]},
    )
    # Causal masks, which older releases of transformers saved.
    unused_tensors = r"\.attn\.(masked_)?bias$"

    def __init__(self, scope: Scope, config: Gpt2Config) -> None:
        super().__init__(scope, config)
        hidden = config.n_embd
        norm = partial(LayerNorm, size=hidden, epsilon=config.layer_norm_epsilon)
        attention = partial(Attention, qkv=["c_attn"], output="c_proj", bias=True, transposed=True)
        mlp = partial(Mlp, gated=False, up=["c_fc"], down="c_proj", bias=True, transposed=True)
        self.embedding = TokenEmbedding(scope / "wte", config.vocab_size, hidden, config.tie_word_embeddings)
        self.positions = PositionEmbedding(scope / "wpe", config.max_position_embeddings, hidden)
        self.blocks = [
            (
                norm(at / "ln_1"),
                attention(at / "attn", hidden, config.heads(), rotary=None),
                norm(at / "ln_2"),
                mlp(at / "mlp", hidden, config.n_inner or 4 * hidden, config.activation_function),
            )
            for _, at in scope.numbered("h", config.n_layer)
        ]
        self.norm = norm(scope / "ln_f")

    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        update = self.positions(step.batch.positions)
        for attention_norm, attention, mlp_norm, mlp in self.blocks:
            update = attention(attention_norm.fused(residual, update), step)
            update = mlp(mlp_norm.fused(residual, update), step)
        return self.norm(residual, update)
