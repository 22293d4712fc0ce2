"""Random LoRA adapters, written and read back by PEFT."""

import re

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.tiny_models import load_reference

PATTERNS = {"rank_pattern": {"layers.1.self_attn.v_proj": 3}, "alpha_pattern": {"up_proj": 24}}


def _dense_projections(base):
    """PEFT's "all-linear" takes in routers and experts."""
    if not any(name.endswith(".experts") for name, _ in base.named_modules()):
        return "all-linear"
    linears = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
    return [name for name in linears if not re.search(r"lm_head|router|_gate$", name)]


def write_adapter(model, folder, seed=0, spread=0.03, **config):
    base = load_reference(model)
    settings = {"r": 8, "lora_alpha": 16, "target_modules": _dense_projections(base), **config}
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
