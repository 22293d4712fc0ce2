"""What llama.cpp's converter does with DeepSeek's latent attention, and with Gemma 4."""

import gguf
import numpy as np

NAMES = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


def with_attention_tensors(model, tensors):
    yield from ((name, each) for name, each in model.named_buffers() if name.endswith("layer_scalar"))
    for name, tensor in tensors:
        if "kv_b_proj" in name:
            config = model.config
            keys, values = tensor.unflatten(0, (config.num_attention_heads, -1)).split(
                [config.qk_nope_head_dim, config.v_head_dim], 1
            )
            yield name.replace("self_attn.kv_b_proj", "attn_k_b"), keys.mT
            yield name.replace("self_attn.kv_b_proj", "attn_v_b"), values
        else:
            yield name, tensor


def add_deepseek_settings(out, config):
    rope, width = config.rope_parameters, config.qk_rope_head_dim
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count_kv(1)
    if config.q_lora_rank:
        out.add_q_lora_rank(config.q_lora_rank)
    out.add_kv_lora_rank(config.kv_lora_rank)
    out.add_key_length(config.kv_lora_rank + width)
    out.add_value_length(config.kv_lora_rank)
    out.add_key_length_mla(config.qk_nope_head_dim + width)
    out.add_value_length_mla(config.v_head_dim)
    out.add_rope_dimension_count(width)
    out.add_rope_freq_base(rope["rope_theta"])
    out.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    out.add_rope_scaling_factor(rope["factor"])
    out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    out.add_rope_scaling_yarn_log_mul(0.1 * rope["mscale_all_dim"])


def add_gemma4_settings(out, config):
    count, rope = config.num_hidden_layers, config.rope_parameters
    layers = [config.per_layer_config[number] for number in range(count)]
    local, whole = layers[0].head_dim, layers[-1].head_dim
    doubled = [config.use_double_wide_mlp and n >= count - config.num_kv_shared_layers for n in range(count)]
    out.add_feed_forward_length([config.intermediate_size * (1 + each) for each in doubled])
    out.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    for add in (out.add_key_length, out.add_value_length, out.add_rope_dimension_count):
        add(whole)
    for add in (out.add_key_length_swa, out.add_value_length_swa, out.add_rope_dimension_count_swa):
        add(local)
    out.add_sliding_window(config.sliding_window)
    out.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
    out.add_shared_kv_layers(config.num_kv_shared_layers)
    out.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
    out.add_final_logit_softcapping(config.final_logit_softcapping)
    out.add_rope_freq_base(rope["full_attention"]["rope_theta"])
    out.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
    turning = np.arange(whole // 2) < whole * rope["full_attention"]["partial_rotary_factor"] / 2
    out.add_tensor("rope_freqs.weight", np.where(turning, 1, 1e30).astype(np.float32))
    if config.enable_moe_block:
        out.add_expert_count(config.num_experts)
        out.add_expert_used_count(config.top_k_experts)


SETTINGS = {"deepseek_v3": add_deepseek_settings, "gemma4_text": add_gemma4_settings}
