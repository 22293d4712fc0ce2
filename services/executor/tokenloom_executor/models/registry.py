"""The families, by config.json's `model_type`."""

from tokenloom_executor.models import (
    deepseek_v3,
    gemma3,
    gemma4,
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
    smollm3,
)
from tokenloom_executor.models.model import Model

FAMILIES: dict[str, type[Model]] = {
    "deepseek_v3": deepseek_v3.DeepseekV3,
    "gemma3": gemma3.Gemma3,
    "gemma3_text": gemma3.Gemma3,
    "gemma4": gemma4.Gemma4,
    "gemma4_text": gemma4.Gemma4,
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
    "smollm3": smollm3.SmolLm3,
}
