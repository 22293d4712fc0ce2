"""BERT and the RoBERTas: learned positions and token types, and a layer norm after each residual sum."""

from functools import partial
from typing import Literal

import numpy as np
import numpy.typing as npt
from torch import Tensor

from tokenloom_executor.layers import LayerNorm, Mlp, Scope, TokenEmbedding
from tokenloom_executor.layers.bidirectional import BidirectionalAttention
from tokenloom_executor.layers.classifier import Classifier
from tokenloom_executor.layers.embedding import PositionEmbedding
from tokenloom_executor.layers.mlp import ActivationName
from tokenloom_executor.models.encoder import Encoder, EncoderBatch, EncoderConfig
from tokenloom_executor.pooling import Pooler, PoolingMode
from tokenloom_executor.weights.config import ConfigError, Count, Index, Length, Positive


class BertConfig(EncoderConfig):
    max_position_embeddings: Length = 512
    position_embedding_type: Literal["absolute"] = "absolute"
    type_vocab_size: Count = 2
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Positive = 1e-12


class Bert(Encoder):
    config_class = BertConfig
    # The heads of pretraining, and buffers that older releases of transformers saved.
    unused_tensors = r"^(cls|lm_head)\.|^embeddings\.(position|token_type)_ids$"
    classifier_tensors = r"^(pooler|classifier)\."

    def __init__(self, scope: Scope, config: BertConfig) -> None:
        super().__init__(scope, config)
        hidden, tables = config.hidden_size, scope / "embeddings"
        norm = partial(LayerNorm, size=hidden, epsilon=config.layer_norm_eps)
        qkv = [f"self.{name}" for name in ("query", "key", "value")]
        attention = partial(BidirectionalAttention, qkv=qkv, output="output.dense")
        mlp = partial(Mlp, gated=False, up=["intermediate.dense"], down="output.dense", bias=True)
        self.embedding = TokenEmbedding(tables / "word_embeddings", config.vocab_size, hidden, tied=True)
        self.positions = PositionEmbedding(
            tables / "position_embeddings", config.max_position_embeddings, hidden
        )
        self.types = PositionEmbedding(tables / "token_type_embeddings", config.type_vocab_size, hidden)
        self.token_types = config.type_vocab_size
        self.norm = norm(tables / "LayerNorm")
        self.blocks = [
            (
                attention(at / "attention", hidden, config.heads()),
                norm(at / "attention.output.LayerNorm"),
                mlp(at, hidden, config.intermediate_size, config.hidden_act),
                norm(at / "output.LayerNorm"),
            )
            for _, at in scope.numbered("encoder.layer", config.num_hidden_layers)
        ]

    def encode(self, batch: EncoderBatch) -> Tensor:
        x = self.embedding(batch.tokens)
        self.scope.kernels.add(x, self.types(batch.token_types))
        x = self.norm(x, self.positions(batch.positions))
        for attention, attention_norm, mlp, mlp_norm in self.blocks:
            x = attention_norm(x, attention(x, batch.starts))
            x = mlp_norm(x, mlp(x))
        return x

    def classifier(self, labels: int, padding_id: int | None) -> Classifier:
        size, first = self.embedding.hidden_size, Pooler((PoolingMode.FIRST,))
        return Classifier(self.scope, size, labels, first, dense="pooler.dense", output="classifier")


class RobertaConfig(BertConfig):
    pad_token_id: Index = 1

    @property
    def context_length(self) -> int:
        if (length := self.max_position_embeddings - self.pad_token_id - 1) < 2:
            raise ConfigError(f"pad_token_id is {self.pad_token_id}, which leaves no positions after it")
        return length


class Roberta(Bert):
    config_class = RobertaConfig

    def __init__(self, scope: Scope, config: RobertaConfig) -> None:
        super().__init__(scope, config)
        self._padding_id = config.pad_token_id

    def positions_of(self, tokens: npt.NDArray[np.int32]) -> npt.NDArray[np.integer]:
        """They count on from the padding token's id, and skip any such token."""
        counted = tokens != self._padding_id
        return np.where(counted, counted.cumsum(), 0) + self._padding_id

    def classifier(self, labels: int, padding_id: int | None) -> Classifier:
        size, first = self.embedding.hidden_size, Pooler((PoolingMode.FIRST,))
        return Classifier(
            self.scope, size, labels, first, dense="classifier.dense", output="classifier.out_proj"
        )
