"""Converts a transformers checkpoint's settings and weights to GGUF, as llama.cpp's converter does."""

import json
import math
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType

from tests.support import gguf_attention, gguf_hybrids
from tests.support.gguf_experts import add_expert_settings, converted_tensors
from tests.support.tiny_models import SPECIAL_TOKENS, load_reference

# What GGUF has no key for is set to what llama.cpp assumes.
EXPRESSIBLE = {
    "qwen2": {"use_sliding_window": False},
    "gemma3_text": {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32},
    "qwen3_moe": {
        "num_hidden_layers": 2,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
    },
    "deepseek_v3": {"attention_bias": False},
    "qwen3_5_text": {"attention_bias": False},
    "lfm2": {"conv_bias": False},
    "gpt_oss": {"swiglu_limit": 7.0},
}
GGUF_FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma3_text", "gpt2"]
GGUF_FAMILIES += ["mixtral", "qwen3_moe", "granitemoe", "glm4_moe", "gpt_oss"]
GGUF_FAMILIES += ["granite", "smollm3", "deepseek_v3", "gemma4_text"]
GGUF_FAMILIES += gguf_hybrids.SETTINGS
ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "mixtral": "llama", "gpt_oss": "gpt-oss"}
ARCHITECTURES |= {"deepseek_v3": "deepseek2", "gemma4_text": "gemma4", **gguf_hybrids.ARCHITECTURES}
# Written out, so that the product's own lookup of names is put to the test.
NAMES = (
    gguf_attention.NAMES
    | gguf_hybrids.NAMES
    | {
        "model.embed_tokens": "token_embd",
        "model.norm": "output_norm",
        "lm_head": "output",
        "model.layers": "blk",
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.qkv_proj": "attn_qkv",
        "self_attn.o_proj": "attn_output",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "ffn_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.gate_up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.ln_f": "output_norm",
        "transformer.h": "blk",
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }
)


def write_gguf(folder, path, encode=None, metadata=None):
    """`encode(name, float32 matrix)` gives a GgmlType and its bytes. `metadata` adds or replaces keys."""
    model = load_reference(folder)
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type.replace("_", ""))
    out = gguf.GGUFWriter(path, architecture)
    _add_settings(out, model)
    add_expert_settings(out, config)
    add_tokenizer(out, folder)
    for key, value in (metadata or {}).items():
        out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    keeps_name = architecture in ("gemma3", "gemma4", "glm4moe", "gpt-oss", "qwen35", "qwen35moe")
    names = NAMES | ({"post_attention_layernorm": "post_attention_norm"} if keeps_name else {})
    for name, parameter in gguf_attention.with_attention_tensors(model, converted_tensors(model)):
        weight = gguf_hybrids.converted(config, name, parameter.detach())
        if architecture in ("llama", "granite", "granitemoe", "smollm3") and (
            ".q_proj" in name or ".k_proj" in name
        ):
            heads = config.num_attention_heads if ".q_proj" in name else config.num_key_value_heads
            weight = weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            weight = weight + 1
        if name.startswith("transformer.h.") and weight.ndim == 2:
            weight = weight.T
        for theirs, ours in names.items():
            name = name.replace(theirs, ours)
        array = weight.contiguous().numpy()
        is_matrix = (
            array.ndim >= 2
            and name.endswith(".weight")
            and not re.search(r"gate_inp|conv(1d)?\.weight", name)
        )
        kind, data = encode(name, array) if encode and is_matrix else (GgmlType.F32, array)
        out.add_tensor(name, data, raw_dtype=kind)
    save(out)
    return path


def save(out):
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def as_type(kind):
    return lambda _, matrix: (kind, gguf.quantize(matrix, kind))


def rounded_to_q8_0(model, wanted):
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and wanted(name):
            blocks = gguf.quantize(parameter.detach().numpy(), GgmlType.Q8_0)
            parameter.data = torch.from_numpy(gguf.dequantize(blocks, GgmlType.Q8_0))
    return model


def _add_settings(out, model):
    config = model.config
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_block_count(config.num_hidden_layers)
    out.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        out.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
        out.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    if config.model_type in gguf_hybrids.SETTINGS:
        gguf_hybrids.SETTINGS[config.model_type](out, config)
        return
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type in gguf_attention.SETTINGS:
        gguf_attention.SETTINGS[config.model_type](out, config)
        return
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_key_length(head_size)
    out.add_value_length(head_size)
    if getattr(config, "sliding_window", None):
        out.add_sliding_window(config.sliding_window)
    if hasattr(config, "residual_multiplier"):
        out.add_embedding_scale(config.embedding_multiplier)
        out.add_attention_scale(config.attention_multiplier)
        out.add_residual_scale(config.residual_multiplier)
        out.add_logit_scale(config.logits_scaling)
    rope = config.rope_parameters
    if config.model_type == "gemma3_text":
        out.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    width = int(head_size * rope.get("partial_rotary_factor", 1))
    out.add_rope_dimension_count(width)
    out.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        out.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        out.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        out.add_rope_scaling_orig_ctx_len(trained := rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        out.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq).numpy())
    if rope["rope_type"] == "longrope":
        out.add_rope_scaling_attn_factors(
            math.sqrt(1 + math.log(config.max_position_embeddings / trained, trained))
        )
        for length in ("long", "short"):
            out.add_tensor(f"rope_factors_{length}.weight", np.array(rope[f"{length}_factor"], np.float32))


def add_tokenizer(out, folder):
    """Of the byte-level kind that `tiny_models` writes."""
    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list(tokens)
    out.add_token_types(
        [gguf.TokenType.CONTROL if t in SPECIAL_TOKENS else gguf.TokenType.NORMAL for t in tokens]
    )
    out.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    out.add_bos_token_id(1)
    out.add_eos_token_id(tokens.index(settings["eos_token"]))
    out.add_add_bos_token(False)
    out.add_chat_template(settings["chat_template"])
