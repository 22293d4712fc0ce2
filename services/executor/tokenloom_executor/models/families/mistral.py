"""Mistral: Llama with one window on every layer."""

from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.models.blueprint import Blueprint
from tokenloom_executor.models.families import llama
from tokenloom_executor.models.windows import listed_or, with_windows


def describe(config: Config, context_limit: int | None) -> Blueprint:
    config = config.with_defaults(max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096)
    return with_windows(llama.describe(config, context_limit), config, listed_or(config, lambda _: True))
