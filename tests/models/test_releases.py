"""Each release's config.json as it is spelled, with its own head size, but fewer heads, layers and tokens."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.direct_model import TOLERANCE, DirectModel, expected_logprobs, gap
from tests.support.tiny_models import VOCAB_SIZE, load_reference, soften_scores
from tokenloom_kernels.cpu import CpuKernels


def release(family, head_size, queries, keys, context, **settings):
    return {
        "model_type": family,
        "hidden_size": head_size * queries,
        "intermediate_size": 64,
        "num_attention_heads": queries,
        "num_key_value_heads": keys,
        "num_hidden_layers": 1,
        "max_position_embeddings": context,
        "vocab_size": VOCAB_SIZE + 3,
        "pad_token_id": 0,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        **settings,
    }


def longrope(kind, **settings):
    factors = {"short_factor": [1 + i / 30 for i in range(48)], "long_factor": [1 + i for i in range(48)]}
    return {"original_max_position_embeddings": 4096, "rope_scaling": {"type": kind, **factors}, **settings}


LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
QWEN = {"rope_theta": 1e6, "use_sliding_window": False, "max_window_layers": 0, "rope_scaling": None}
# Six, to reach the first layer without a window.
GEMMA = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 6, "model_type": "gemma3_text"}
RELEASES = {
    "Llama 2": release("llama", 128, 2, 2, 4096, pretraining_tp=1, rope_scaling=None),
    "TinyLlama": release("llama", 64, 8, 1, 2048, attention_bias=False, rope_theta=10000.0),
    "Llama 3.1": release("llama", 128, 4, 1, 131072, rope_theta=5e5, rope_scaling=LLAMA3 | {"factor": 8.0}),
    "Llama 3.2": release("llama", 64, 4, 1, 131072, rope_theta=5e5, rope_scaling=LLAMA3 | {"factor": 32.0})
    | {"head_dim": 64, "tie_word_embeddings": True},
    "Mistral 0.1": release("mistral", 128, 4, 1, 32768, sliding_window=4096, rope_theta=10000.0),
    "Mistral 0.3": release("mistral", 128, 4, 1, 32768, sliding_window=None, rope_theta=1e6, head_dim=None),
    "Mistral Nemo": release("mistral", 160, 4, 1, 1024000, sliding_window=None, rope_theta=1e6, head_dim=128),
    "Qwen2.5": release("qwen2", 64, 7, 1, 32768, sliding_window=32768, use_mrope=False, **QWEN),
    "Qwen3": release("qwen3", 64, 2, 1, 40960, sliding_window=None, head_dim=128, **QWEN),
    "Qwen3 with YaRN": release("qwen3", 64, 2, 1, 40960, head_dim=128, **QWEN)
    | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}},
    "Phi-3 4k": release("phi3", 96, 2, 2, 4096, sliding_window=2047, original_max_position_embeddings=4096),
    "Phi-3.5": release("phi3", 96, 2, 2, 131072, **longrope("longrope", sliding_window=262144)),
    "Phi-4-mini": release("phi3", 128, 3, 1, 131072, **longrope("longrope", partial_rotary_factor=0.75))
    | {"tie_word_embeddings": True, "lm_head_bias": False, "full_attn_mod": 1, "interpolate_factor": 1},
    "Gemma 3 1B": release("gemma3_text", 256, 4, 1, 32768, head_dim=256, tie_word_embeddings=True)
    | {"sliding_window": 512, "sliding_window_pattern": 6, "attn_logit_softcapping": None, **GEMMA}
    | {"rope_local_base_freq": 10000, "rope_theta": 1000000, "rope_scaling": None},
    # It gives only what differs from the defaults.
    "Gemma 3 4B": {
        "model_type": "gemma3",
        "text_config": GEMMA
        | {"vocab_size": VOCAB_SIZE, "sliding_window": 1024}
        | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        "vision_config": {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1},
    },
}
RELEASES["DeepSeek-V3"] = release(
    "deepseek_v3", 56, 2, 2, 163_840, rope_theta=10_000, first_k_dense_replace=1, num_nextn_predict_layers=1,
    q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    rope_scaling={"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
)  # fmt: skip
RELEASES["Gemma 4 E2B"] = release(
    "gemma4_text", 64, 2, 1, 131_072, head_dim=256, global_head_dim=512, num_global_key_value_heads=None,
    num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, num_kv_shared_layers=2,
    use_double_wide_mlp=True, vocab_size_per_layer_input=VOCAB_SIZE + 3, final_logit_softcapping=30.0,
    enable_moe_block=False, num_experts=None, top_k_experts=None, use_bidirectional_attention=None,
)  # fmt: skip
RELEASES["GLM-4.5-Air"] = release(
    "glm4_moe", 32, 4, 1, 131_072, head_dim=128, attention_bias=True, partial_rotary_factor=0.5,
    rope_scaling=None, rope_theta=1_000_000, first_k_dense_replace=0, n_group=1, topk_group=1,
    n_routed_experts=8, num_experts_per_tok=8, moe_intermediate_size=32, num_nextn_predict_layers=1,
)  # fmt: skip
RELEASES["gpt-oss"] = release(
    "gpt_oss", 48, 8, 1, 131_072, head_dim=64, initial_context_length=4096, layer_types=["sliding_attention"],
    num_local_experts=4, experts_per_token=4, num_experts_per_tok=4, sliding_window=128, rope_theta=150_000,
    rope_scaling={"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
)  # fmt: skip


@pytest.mark.parametrize("name", RELEASES)
def test_a_release_matches_transformers_on_the_cpu_kernels(name, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(RELEASES[name]))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * min(0.2, parameter.shape[-1] ** -0.5)
    soften_scores(model)
    model.save_pretrained(tmp_path)
    config.write_text(json.dumps(RELEASES[name]))

    reference, direct = load_reference(tmp_path), DirectModel(tmp_path, CpuKernels(), context_limit=4096)
    assert gap(direct.logprobs(), expected_logprobs(reference)) < TOLERANCE
    # Scaling changes the slow pairs, which a short prompt hardly turns.
    rotary = reference.get_decoder().rotary_emb
    expected = rotary.full_attention_inv_freq if "Gemma" in name else rotary.inv_freq
    torch.testing.assert_close(direct.key_frequencies()[-1].float(), expected, atol=0, rtol=1e-5)
