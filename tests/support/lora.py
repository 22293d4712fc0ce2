"""Random LoRA adapters, written and read back by PEFT."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.tiny_models import load_reference

PATTERNS = {"rank_pattern": {"layers.1.self_attn.v_proj": 3}, "alpha_pattern": {"up_proj": 24}}


def write_adapter(model, folder, seed=0, spread=0.03, **config):
    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", **config}
    base = load_reference(model)
    torch.manual_seed(seed)
    adapted = get_peft_model(base, LoraConfig(fan_in_fan_out=base.config.model_type == "gpt2", **settings))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, spread)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder


def load_adapted(model, adapter):
    return PeftModel.from_pretrained(load_reference(model), adapter).eval()
