"""Qwen3-VL: Qwen3, whose first layers each get further features of an image from inside the tower."""

from torch import Tensor

from tokenloom_executor.layers import StepContext
from tokenloom_executor.models.qwen3 import Qwen3, Qwen3Config
from tokenloom_executor.models.vision.qwen import Qwen3VlTower
from tokenloom_executor.weights.config import Length, Positive


class Qwen3VlTextConfig(Qwen3Config):
    max_position_embeddings: Length = 128_000
    rope_theta: Positive | None = 500_000.0


class Qwen3Vl(Qwen3):
    config_class = Qwen3VlTextConfig
    multimodal = True
    tower_class = Qwen3VlTower
    unused_tensors = Qwen3VlTower.own_tensors

    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        update = None
        for index, (attention_norm, attention, mlp_norm, mlp) in enumerate(self.blocks):
            update = attention(attention_norm(residual, update), step)
            update = mlp(mlp_norm(residual, update), step)
            if index < len(step.deep_features):
                self.scope.kernels.add(update, step.deep_features[index])
        return self.norm(residual, update)
