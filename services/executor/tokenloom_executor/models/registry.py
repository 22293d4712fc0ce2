"""The families, by config.json's `model_type`."""

from tokenloom_executor.models import (
    gemma3,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    granitemoe,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
)
from tokenloom_executor.models.model import Model

FAMILIES: dict[str, type[Model]] = {
    "gemma3": gemma3.Gemma3,
    "gemma3_text": gemma3.Gemma3,
    "glm4_moe": glm4_moe.Glm4Moe,
    "gpt2": gpt2.Gpt2,
    "gpt_oss": gpt_oss.GptOss,
    "granite": granite.Granite,
    "granitemoe": granitemoe.GraniteMoe,
    "llama": llama.Llama,
    "mistral": mistral.Mistral,
    "mixtral": mixtral.Mixtral,
    "phi3": phi3.Phi3,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "qwen3_moe": qwen3_moe.Qwen3Moe,
}
