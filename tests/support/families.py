"""One tiny checkpoint of each family, with every feature that the family has turned on."""

import copy
import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import write_model

TRAINED = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
YARN = {"rope_type": "yarn", "factor": 8.0, **TRAINED}
LINEAR = {"rope_type": "linear", "factor": 4.0}
# Three quarters of a head of 16 make six pairs.
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.3, 1.5, 1.7, 2.0],
    "long_factor": [1.2, 2.0, 3.0, 5.0, 7.0, 8.0],
}
FEATURES = {
    "llama": {
        "head_dim": 32,
        "attention_bias": True,
        "mlp_bias": True,
        "rms_norm_eps": 1e-3,
        "rope_parameters": {**LLAMA3, "rope_theta": 500.0},
    },
    "mistral": {"sliding_window": 8, "rope_parameters": {**LINEAR, "rope_theta": 2000.0}},
    "qwen2": {
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 8,
        "max_window_layers": 1,
        "rope_parameters": {**YARN, "rope_theta": 1000.0},
    },
    "qwen3": {"head_dim": 32, "attention_bias": True},
    "phi3": {"sliding_window": 40, "rope_parameters": {**LONGROPE, "partial_rotary_factor": 0.75}, **TRAINED},
    "gemma3_text": {
        "num_hidden_layers": 3,
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": {**LINEAR, "rope_theta": 50_000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "gpt2": {"n_inner": 96},
    "granite": {
        "attention_bias": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
}
# A near tie in a router may fall either way. With few experts, these have none on the tests' prompts.
FEATURES |= {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 40},
    "qwen3_moe": {
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [1],
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": False,
    },
    "granitemoe": {**FEATURES["granite"], "num_local_experts": 4, "num_experts_per_tok": 3},
    "glm4_moe": {
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 32,
        "n_shared_experts": 2,
        "routed_scaling_factor": 2.5,
    },
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "swiglu_limit": 1.0,
        "rope_parameters": {**YARN, "truncate": False, "rope_theta": 1000.0},
    },
}
FEATURES |= {
    "smollm3": {"num_hidden_layers": 4, "rope_parameters": {"rope_type": "default", "rope_theta": 700.0}},
    "deepseek_v3": {
        **{key: value for key, value in FEATURES["glm4_moe"].items() if key != "use_qk_norm"},
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 24,
        "rope_parameters": {**YARN, "mscale": 0.8, "mscale_all_dim": 0.8, "rope_theta": 1000.0},
    },
    # The last two layers share keys. A global layer's page is half as large as a local one's.
    "gemma4_text": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "sliding_window": 8,
        "head_dim": 16,
        "num_key_value_heads": 4,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "vocab_size_per_layer_input": 320,
        "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 3.0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
        "rope_parameters": {
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.25,
                "rope_theta": 5000.0,
            },
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
FEATURES |= {
    "qwen3_5_text": {**DELTA_NET, "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {
        **DELTA_NET,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True},
}
HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "lfm2"]


def write_family(folder, family, **changes):
    return write_model(folder, family, **copy.deepcopy({**FEATURES[family], **changes}))


def without_choices(family):
    """Changes that have each row use every expert. In 16 bits, some near tie always falls the other way."""
    features = FEATURES[family]
    counts = [
        features[key] for key in ("num_local_experts", "num_experts", "n_routed_experts") if key in features
    ]
    changes = {key: counts[0] for key in ("num_experts_per_tok", "top_k_experts") if key in features}
    return changes | ({"topk_group": features["n_group"]} if "n_group" in features else {})


def edited(source, folder, drop=(), tensors=None, **config):
    """A copy with keys of config.json dropped or set, and with `tensors` applied to its dict of weights."""
    shutil.copytree(source, folder)
    values = json.loads((folder / "config.json").read_text())
    values = {key: value for key, value in values.items() if key not in drop} | config
    (folder / "config.json").write_text(json.dumps(values))
    if tensors:
        weights = tensors(load_file(source / "model.safetensors"))
        save_file({k: v.clone() for k, v in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def filled(ending, value):
    def fill(weights):
        assert any(name.endswith(ending) for name in weights)
        return {k: torch.full_like(v, value) if k.endswith(ending) else v for k, v in weights.items()}

    return {"tensors": fill}


def rope(family, **changes):
    return {"rope_parameters": FEATURES[family]["rope_parameters"] | changes}


def modules_json(last):
    """As sentence-transformers saves it."""
    kinds = ("Transformer", "Pooling", last)
    return json.dumps([{"idx": i, "type": f"sentence_transformers.models.{k}"} for i, k in enumerate(kinds)])
