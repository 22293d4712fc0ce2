"""What llama.cpp's converter does with recurrent layers."""

import torch
from transformers.models.lfm2.modeling_lfm2 import Lfm2MLP

ARCHITECTURES = {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
NAMES = {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "conv.conv": "shortconv.conv",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
}


def _add_lfm2(out, config):
    out.add_layer_norm_rms_eps(config.norm_eps)
    out.add_feed_forward_length(Lfm2MLP(config).w1.out_features)
    out.add_head_count_kv([config.num_key_value_heads * (kind != "conv") for kind in config.layer_types])
    out.add_rope_freq_base(config.rope_parameters["rope_theta"])
    out.add_shortconv_l_cache(config.conv_L_cache)


def add_qwen3_5(out, config):
    rope = config.rope_parameters
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type == "qwen3_5_text":
        out.add_feed_forward_length(config.intermediate_size)
    else:
        out.add_expert_count(config.num_experts)
        out.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_key_length(config.head_dim)
    out.add_value_length(config.head_dim)
    out.add_rope_freq_base(rope["rope_theta"])
    out.add_rope_dimension_count(int(config.head_dim * rope["partial_rotary_factor"]))
    out.add_rope_dimension_sections([*rope["mrope_section"], 0])
    out.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    out.add_ssm_state_size(config.linear_key_head_dim)
    out.add_ssm_group_count(config.linear_num_key_heads)
    out.add_ssm_time_step_rank(config.linear_num_value_heads)
    out.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    out.add_full_attention_interval(config.layer_types.index("full_attention") + 1)


SETTINGS = {"lfm2": _add_lfm2, "qwen3_5_text": add_qwen3_5, "qwen3_5_moe_text": add_qwen3_5}


def converted(config, name, weight):
    if "conv" in name or "shared_expert_gate" in name:
        weight = weight.squeeze()
    if config.model_type not in ARCHITECTURES:
        return weight
    if "linear_attn" not in name:
        return weight + name.endswith("norm.weight")
    if name.endswith("norm.weight"):
        return weight
    weight = -weight.exp() if name.endswith("A_log") else weight
    axis, keys = int("out_proj" in name), config.linear_num_key_heads
    skipped = 2 * keys * config.linear_key_head_dim if "qkv" in name or "conv1d" in name else 0
    head, values = weight.tensor_split([skipped], axis)
    values = values.unflatten(axis, (keys, config.linear_num_value_heads // keys, -1))
    return torch.cat([head, values.transpose(axis, axis + 1).flatten(axis, axis + 2)], axis)
