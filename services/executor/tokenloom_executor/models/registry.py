"""The families, by config.json's `model_type`."""

from tokenloom_executor.models import gemma3, gpt2, granite, llama, mistral, phi3, qwen2, qwen3
from tokenloom_executor.models.model import Model

FAMILIES: dict[str, type[Model]] = {
    "gemma3": gemma3.Gemma3,
    "gemma3_text": gemma3.Gemma3,
    "gpt2": gpt2.Gpt2,
    "granite": granite.Granite,
    "llama": llama.Llama,
    "mistral": mistral.Mistral,
    "phi3": phi3.Phi3,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
}
