"""ModernBERT: rotary positions, a gated MLP, and a window in two layers of three."""

from functools import partial
from typing import Literal

from pydantic import Field
from torch import Tensor

from tokenloom_executor.layers import LayerNorm, Mlp, Rotary, Scope, TokenEmbedding
from tokenloom_executor.layers.bidirectional import BidirectionalAttention
from tokenloom_executor.layers.classifier import Classifier
from tokenloom_executor.layers.mlp import ActivationName
from tokenloom_executor.layers.norm import CenteredNorm
from tokenloom_executor.layers.rotary import RopeConfig, parse_rope
from tokenloom_executor.models.config import Section
from tokenloom_executor.models.encoder import Encoder, EncoderBatch, EncoderConfig
from tokenloom_executor.pooling import Pooler, PoolingMode
from tokenloom_executor.weights.config import ConfigError, Count, Length, Positive

LayerType = Literal["sliding_attention", "full_attention"]


class ModernBertConfig(EncoderConfig):
    max_position_embeddings: Length = 8192
    hidden_activation: ActivationName = "gelu"
    norm_eps: Positive = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    # The whole width of the window.
    local_attention: Count = 128
    layer_types: list[LayerType] | None = None
    rope_parameters: dict[LayerType, Section] = Field(default_factory=dict)
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Literal["gelu", "silu", "tanh", "relu"] = "gelu"
    classifier_bias: bool = False
    # Older configs have these in place of `layer_types` and `rope_parameters`.
    global_attn_every_n_layers: Count = 3
    global_rope_theta: Positive = 160_000.0
    local_rope_theta: Positive | None = 10_000.0
    rope_scaling: Section = Field(default_factory=dict)

    def layer_type(self, layer: int) -> LayerType:
        if self.layer_types is None:
            return "sliding_attention" if layer % self.global_attn_every_n_layers else "full_attention"
        if len(self.layer_types) != self.num_hidden_layers:
            raise ConfigError(f"layer_types must be a list of {self.num_hidden_layers}, one for each layer")
        return self.layer_types[layer]

    def rope(self, kind: LayerType) -> RopeConfig:
        theta = (kind == "sliding_attention" and self.local_rope_theta) or self.global_rope_theta
        lengths = dict.fromkeys(
            ["max_position_embeddings", "original_max_position_embeddings"], self.context_length
        )
        values = {"rope_theta": theta, **lengths, **self.rope_parameters.get(kind, {}), **self.rope_scaling}
        return parse_rope(values.get("rope_type", "default"), values, f"rope_parameters.{kind}.")


class ModernBert(Encoder):
    config_class = ModernBertConfig
    unused_tensors = r"^decoder\."
    classifier_tensors = r"^(head|classifier)\."
    needs_bfloat16 = True

    def __init__(self, scope: Scope, config: ModernBertConfig) -> None:
        super().__init__(scope, config)
        self._config, hidden, tables = config, config.hidden_size, scope / "embeddings"
        norm = partial(LayerNorm if config.norm_bias else CenteredNorm, size=hidden, epsilon=config.norm_eps)
        attention = partial(BidirectionalAttention, qkv=["Wqkv"], output="Wo", bias=config.attention_bias)
        mlp = partial(Mlp, up=["Wi"], down="Wo", bias=config.mlp_bias)
        kinds = [config.layer_type(layer) for layer in range(config.num_hidden_layers)]
        windows = {"sliding_attention": config.local_attention // 2 + 1}
        self._rotaries = {kind: Rotary(config.rope(kind), config.heads().size) for kind in kinds}
        self.embedding = TokenEmbedding(tables / "tok_embeddings", config.vocab_size, hidden, tied=True)
        self.embedding_norm = norm(tables / "norm")
        self.blocks = [
            (
                # The first layer's input has just been normalized.
                norm(at / "attn_norm") if layer else None,
                attention(at / "attn", hidden, config.heads(windows.get(kinds[layer]))),
                self._rotaries[kinds[layer]],
                norm(at / "mlp_norm"),
                mlp(at / "mlp", hidden, config.intermediate_size, config.hidden_activation),
            )
            for layer, at in scope.numbered("layers", config.num_hidden_layers)
        ]
        self.norm = norm(scope / "final_norm")

    @property
    def rotaries(self) -> set[Rotary]:
        return set(self._rotaries.values())

    def encode(self, batch: EncoderBatch) -> Tensor:
        residual, update = self.embedding_norm(self.embedding(batch.tokens)), None
        for attention_norm, attention, rotary, mlp_norm, mlp in self.blocks:
            x = attention_norm(residual, update) if attention_norm else residual
            update = attention(x, batch.starts, batch.rotary_tables[rotary], batch.positions)
            update = mlp(mlp_norm(residual, update))
        return self.norm(residual, update)

    def classifier(self, labels: int, padding_id: int | None) -> Classifier:
        config = self._config
        return Classifier(
            self.scope,
            config.hidden_size,
            labels,
            Pooler((PoolingMode(config.classifier_pooling),)),
            dense="head.dense",
            activation=config.classifier_activation,
            norm="head.norm",
            epsilon=config.norm_eps,
            output="classifier",
            biases={"head.dense": config.classifier_bias, "head.norm": config.norm_bias},
        )
