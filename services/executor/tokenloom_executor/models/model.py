"""What a family must provide, and what the runner gets from it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from tokenloom.v1.inference_pb2 import Capability
from tokenloom_executor.cache.specs import CacheLayout
from tokenloom_executor.layers import Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.layers.attention import PagedAttention
from tokenloom_executor.layers.classifier import Classifier
from tokenloom_executor.layers.linear import Linear, Site
from tokenloom_executor.layers.recurrent import RecurrentLayer
from tokenloom_executor.models.config import ModelConfig
from tokenloom_executor.models.vision.tower import VisionTower
from tokenloom_executor.pooling import Pooler
from tokenloom_executor.scheduling.plan import TowerShape
from tokenloom_executor.weights.gguf_tensors import GgufDialect


class Model(ABC):
    """A family's constructor makes its layers in the given scope, and sets `embedding`."""

    config_class: ClassVar[type[ModelConfig]]
    # How llama.cpp stores the family, if it does.
    gguf: ClassVar[GgufDialect | None] = None
    # A pattern for tensors that checkpoints hold, and that have no part in a text's forward pass. A
    # constructor may add to it, for adapters.
    unused_tensors: str | None = None
    # A pattern for the tensors of `classifier`, which are unused unless the model reranks.
    classifier_tensors: ClassVar[str | None] = None
    # Set if some checkpoints keep the text model's settings under `text_config`.
    multimodal: ClassVar[bool] = False
    # If the family reads images. `unused_tensors` covers the tower's, for when it isn't loaded.
    tower_class: ClassVar[type[VisionTower] | None] = None
    # Set if activations can overflow float16. CUDA then computes in bfloat16 whatever the weights' type.
    needs_bfloat16: ClassVar[bool] = False

    embedding: TokenEmbedding
    # The loader sets the rest. The context is the model's own, or less if the settings ask for less.
    context_length: int
    cache_layout: CacheLayout
    config_digest: bytes
    fingerprint: str
    tower: VisionTower | None = None
    tower_shape: TowerShape | None = None
    # How Embed pools when a request doesn't say, or how Rerank gets its logit.
    pooler: Pooler
    capabilities: tuple[Capability, ...]

    def __init__(self, scope: Scope, config: Any) -> None:
        self.scope = scope

    @abstractmethod
    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        """From embeddings, which it overwrites, to the hidden states after the last norm."""

    def classifier(self, labels: int, padding_id: int | None) -> Classifier:
        """The head that the family's class for sequence classification adds."""
        size, last = self.embedding.hidden_size, Pooler(padding_id=padding_id)
        return Classifier(self.scope, size, labels, last, output="score", biases={"score": False})

    @property
    def attention_layers(self) -> list[PagedAttention]:
        return [layer for layer in self.scope.layers if isinstance(layer, PagedAttention)]

    @property
    def recurrent_layers(self) -> list[RecurrentLayer]:
        return [layer for layer in self.scope.layers if isinstance(layer, RecurrentLayer)]

    @property
    def rotaries(self) -> set[Rotary]:
        return {layer.rotary for layer in self.attention_layers if layer.rotary}

    @property
    def sites(self) -> dict[str, Site]:
        """The matrices that an adapter can change, by names such as `layers.0.mlp.up_proj`."""
        linears = [layer for layer in self.scope.layers if isinstance(layer, Linear)]
        return {name: site for layer in linears for name, site in layer.sites.items()}
