"""Each family turns a config, and any limit on the context, into a Blueprint."""

from collections.abc import Callable

from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.models.blueprint import Blueprint
from tokenloom_executor.models.families import gemma3, gpt2, llama, mistral, phi3, qwen2, qwen3

# By config.json's `model_type`.
FAMILIES: dict[str, Callable[[Config, int | None], Blueprint]] = {
    "gemma3": gemma3.describe_text_part,
    "gemma3_text": gemma3.describe,
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
}
