"""Mistral: Llama's layers and forward pass, with a sliding window in the config."""

from tokenloom_executor.models.config import WindowedConfig
from tokenloom_executor.models.llama import Llama
from tokenloom_executor.weights.config import Count, Length


class MistralConfig(WindowedConfig):
    max_position_embeddings: Length = 131_072
    num_key_value_heads: Count | None = 8


class Mistral(Llama):
    config_class = MistralConfig
