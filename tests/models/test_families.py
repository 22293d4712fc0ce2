"""Each family against transformers, and proof that the comparison would notice a dropped feature."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModel, Gemma3ForConditionalGeneration

from tests.support.direct_model import PROMPT, TOLERANCE, DirectModel, expected_logprobs, gap
from tests.support.families import (
    FEATURES,
    LINEAR,
    LLAMA3,
    LONGROPE,
    TRAINED,
    YARN,
    edited,
    filled,
    modules_json,
    rope,
    write_family,
)
from tests.support.tiny_models import load_reference

# Both sides are float32 here.
EXACT = 1e-3


def gap_to_transformers(folder, tokens=PROMPT, **settings):
    expected = expected_logprobs(load_reference(folder), tokens)
    return gap(DirectModel(folder, **settings).logprobs(tokens), expected)


@pytest.mark.parametrize("family", FEATURES)
def test_a_family_matches_transformers(family, family_folder):
    assert gap_to_transformers(family_folder(family)) < EXACT


TURNED_OFF = {
    "llama3 scaling": ("llama", rope("llama", rope_type="default")),
    "llama3 smoothing": ("llama", rope("llama", high_freq_factor=1.001)),
    "rotary base": ("llama", rope("llama", rope_theta=10_000.0)),
    "norm epsilon": ("llama", {"rms_norm_eps": 1e-6}),
    "activation": ("llama", {"hidden_act": "gelu_new"}),
    "output bias": ("llama", filled("o_proj.bias", 0)),
    "mlp bias": ("llama", filled("gate_proj.bias", 0)),
    "norm weight": ("llama", filled("input_layernorm.weight", 1)),
    "untied head": (
        "llama",
        {"tie_word_embeddings": True, "tensors": lambda w: {k: w[k] for k in w if "lm_head" not in k}},
    ),
    "window": ("mistral", {"sliding_window": None}),
    "window's last slot": ("mistral", {"sliding_window": 9}),
    "linear scaling": ("mistral", rope("mistral", rope_type="default")),
    "optional window": ("qwen2", {"use_sliding_window": False}),
    "window by layer": ("qwen2", {"layer_types": ["sliding_attention"] * 2}),
    "query bias": ("qwen2", filled("q_proj.bias", 0)),
    "key bias": ("qwen2", filled("k_proj.bias", 0)),
    "value bias": ("qwen2", filled("v_proj.bias", 0)),
    "yarn ramp": ("qwen2", rope("qwen2", factor=1.0, attention_factor=1.208)),
    "yarn gain": ("qwen2", rope("qwen2", attention_factor=1.0)),
    "query norm": ("qwen3", filled("q_norm.weight", 1)),
    "key norm": ("qwen3", filled("k_norm.weight", 1)),
    "long factors": ("phi3", rope("phi3", long_factor=LONGROPE["short_factor"])),
    "longrope gain": ("phi3", rope("phi3", attention_factor=1.0)),
    "partial rotary": (
        "phi3",
        rope("phi3", partial_rotary_factor=1.0, long_factor=[*LONGROPE["long_factor"], 8, 8]),
    ),
    "phi's window": ("phi3", {"sliding_window": None}),
    "local layers": ("gemma3_text", {"sliding_window": 512}),
    "local rotary base": ("gemma3_text", rope("gemma3_text", sliding_attention={"rope_theta": 50_000.0})),
    "global scaling": ("gemma3_text", rope("gemma3_text", full_attention={"rope_theta": 50_000.0})),
    "query scale": ("gemma3_text", {"query_pre_attn_scalar": 32}),
    "gemma's key norm": ("gemma3_text", filled("k_norm.weight", 0)),
    "norm after attention": ("gemma3_text", filled("post_attention_layernorm.weight", 0)),
    "norm after mlp": ("gemma3_text", filled("post_feedforward_layernorm.weight", 0)),
    "experts for each token": ("mixtral", {"num_experts_per_tok": 3}),
    "unnormalized experts": ("qwen3_moe", {"norm_topk_prob": True}),
    "groups of experts": ("glm4_moe", {"topk_group": 4}),
    "correction bias": ("glm4_moe", filled("e_score_correction_bias", 0)),
    "routed scale": ("glm4_moe", {"routed_scaling_factor": 1.0}),
    "shared experts": ("glm4_moe", filled("shared_experts.down_proj.weight", 0)),
    "router bias": ("gpt_oss", filled("router.bias", 0)),
    "experts' first bias": ("gpt_oss", filled("gate_up_proj_bias", 0)),
    "experts' second bias": ("gpt_oss", filled("down_proj_bias", 0)),
    "clamped activation": ("gpt_oss", {"swiglu_limit": 7.0}),
    "activation's slope": ("gpt_oss", {"swiglu_alpha": 1.0}),
    "sinks": ("gpt_oss", filled("sinks", -100)),
    "alternating windows": ("gpt_oss", {"layer_types": ["sliding_attention"] * 2}),
    "learned positions": ("gpt2", filled("wpe.weight", 0)),
    "norm bias": ("gpt2", filled("ln_2.bias", 0)),
    "attention scale": ("gpt2", {"scale_attn_weights": False}),
    "embedding multiplier": ("granite", {"embedding_multiplier": 1.0}),
    "attention multiplier": ("granite", {"attention_multiplier": 0.25}),
    "residual multiplier": ("granite", {"residual_multiplier": 1.0}),
    "logit multiplier": ("granite", {"logits_scaling": 1.0}),
    "layers without rotary": ("smollm3", {"no_rope_layers": [1] * 4}),
    "interleaved rotary": ("deepseek_v3", {"rope_interleave": False}),
    "yarn's gain on scores": ("deepseek_v3", rope("deepseek_v3", mscale_all_dim=0, attention_factor=1.0)),
    "latent norm": ("deepseek_v3", filled("kv_a_layernorm.weight", 1)),
    "compressed queries' norm": ("deepseek_v3", filled("q_a_layernorm.weight", 1)),
    "latent bias": ("deepseek_v3", filled("kv_a_proj_with_mqa.bias", 0)),
    "soft cap": ("gemma4_text", {"final_logit_softcapping": None}),
    "layer scalars": ("gemma4_text", filled("layer_scalar", 1)),
    "per-layer table": ("gemma4_text", filled("embed_tokens_per_layer.weight", 0)),
    "per-layer projection's norm": ("gemma4_text", filled("per_layer_projection_norm.weight", 1)),
    "router's norm": ("gemma4_text", filled("router.scale", 1)),
    "experts' scales": ("gemma4_text", filled("per_expert_scale", 1)),
    "still pairs": ("gemma4_text", rope("gemma4_text", full_attention={"rope_theta": 5000.0})),
}


@pytest.mark.parametrize("feature", TURNED_OFF)
def test_turning_off_one_feature_breaks_the_tolerance(feature, family_folder, tmp_path):
    family, changes = TURNED_OFF[feature]
    without = DirectModel(edited(family_folder(family), tmp_path / "off", **changes))
    assert gap(without.logprobs(), expected_logprobs(load_reference(family_folder(family)))) > TOLERANCE


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
@pytest.mark.parametrize(
    "scaling",
    [
        LINEAR,
        LLAMA3,
        YARN,
        {**YARN, "beta_fast": 4, "beta_slow": 0.5, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_older_spellings_of_rotary_settings_match(scaling, type_key, family_folder, tmp_path):
    older = {type_key if key == "rope_type" else key: value for key, value in scaling.items()}
    source = family_folder("llama")
    folder = edited(source, tmp_path / "old", ["rope_parameters"], rope_scaling=older, rope_theta=700.0)
    newer = edited(source, tmp_path / "new", rope_parameters={**scaling, "rope_theta": 700.0})
    assert gap_to_transformers(folder) < EXACT
    assert torch.equal(DirectModel(folder).logprobs(), DirectModel(newer).logprobs())


OLDER_CONFIGS = {
    "qwen2": (["layer_types"], {"attention_bias": True}),
    "qwen3_moe": (["num_local_experts", "num_experts"], {"num_experts": 6}),
    "gpt_oss": (
        ["layer_types", "rope_parameters"],
        {"rope_scaling": {**YARN, "truncate": False}, "rope_theta": 1000},
    ),
    "phi3": (
        ["rope_parameters"],
        {
            "rope_scaling": {"type": "su", **{k: v for k, v in LONGROPE.items() if k != "rope_type"}},
            "partial_rotary_factor": 0.75,
            **TRAINED,
        },
    ),
    "gemma3_text": (
        ["rope_parameters", "layer_types"],
        {"sliding_window_pattern": 2, "rope_scaling": LINEAR, "rope_theta": 5e4, "rope_local_base_freq": 300},
    ),
}


@pytest.mark.parametrize("family", OLDER_CONFIGS)
def test_an_older_config_gives_the_same_model(family, family_folder, tmp_path):
    drop, changes = OLDER_CONFIGS[family]
    older = DirectModel(edited(family_folder(family), tmp_path / "old", drop, **changes))
    assert torch.equal(older.logprobs(), DirectModel(family_folder(family)).logprobs())


def test_a_window_that_is_switched_off_hides_nothing(family_folder, tmp_path):
    folder = edited(family_folder("qwen2"), tmp_path / "off", ["layer_types"], use_sliding_window=False)
    assert gap_to_transformers(folder) < EXACT


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("llama", {"text_config": {"model_type": "llama"}}),
        ("llama", {"rope_scaling": False}),
        ("qwen3", {"sliding_window": -1}),
        ("mistral", rope("mistral", original_max_position_embeddings=0)),
        ("gemma3_text", rope("gemma3_text", rope_type="default", rope_theta=None)),
    ],
)
def test_a_setting_that_the_model_does_not_use_is_not_checked(family, extra, family_folder, tmp_path):
    folder = edited(family_folder(family), tmp_path / "m", **extra)
    assert torch.equal(DirectModel(folder).logprobs(), DirectModel(family_folder(family)).logprobs())


def test_yarn_added_to_a_config_lengthens_the_context(family_folder, tmp_path):
    folder = edited(family_folder("qwen2"), tmp_path / "short", max_position_embeddings=64)
    assert DirectModel(folder).model.context_length == 8 * 64
    assert gap_to_transformers(folder) < EXACT


def test_scaling_added_in_the_older_spelling_keeps_the_newer_spellings_base(family_folder, tmp_path):
    folder, unscaled = family_folder("qwen2"), {"rope_type": "default", "rope_theta": 1000.0}
    mixed = edited(folder, tmp_path / "mixed", rope_parameters=unscaled, rope_scaling=YARN)
    assert torch.equal(DirectModel(mixed).logprobs(), DirectModel(folder).logprobs())


def test_longrope_follows_the_served_context_and_not_the_prompt(family_folder):
    folder, short = family_folder("phi3"), PROMPT[:50]
    assert gap_to_transformers(folder, short, context_limit=64) < EXACT
    model = DirectModel(folder, context_limit=65)
    assert gap(model.logprobs(short), expected_logprobs(load_reference(folder))[:50]) < EXACT


def test_an_explicit_head_size_shapes_pages_and_rotary_tables(family_folder):
    direct = DirectModel(family_folder("llama"))
    heads = direct.model.attention_layers[0].heads
    expected = load_reference(family_folder("llama")).model.rotary_emb.inv_freq
    assert (direct.model.embedding.hidden_size, heads.queries, heads.size) == (64, 4, 32)
    assert [spec.head_size for spec in direct.model.cache_layout.specs] == [32]
    torch.testing.assert_close(torch.stack(direct.key_frequencies()).float(), expected.expand(2, 16))


def test_gemma_is_served_from_a_checkpoint_with_a_vision_tower(family_folder, tmp_path):
    text = load_reference(family_folder("gemma3_text"))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    whole = Gemma3ForConditionalGeneration(
        AutoConfig.for_model("gemma3", text_config=text.config, vision_config=vision)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    assert gap(DirectModel(tmp_path).logprobs(), expected_logprobs(text)) < EXACT


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_of_a_narrow_type_match(dtype, tmp_path):
    load_reference(write_family(tmp_path / "whole", "llama"), dtype).save_pretrained(
        tmp_path, max_shard_size="40KB"
    )
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert gap_to_transformers(tmp_path) < EXACT


@pytest.mark.parametrize("saved", ["embedding", "head", "both", "both, differing"])
def test_a_tied_checkpoint_loads_however_it_was_saved(saved, family_folder, tmp_path):
    def resave(weights):
        embedding = weights.pop(name := "model.embed_tokens.weight")
        head = embedding.flip(0) if "differing" in saved else embedding
        tables = {name: embedding, "lm_head.weight": head}
        tables.pop({"embedding": "lm_head.weight", "head": name}.get(saved), None)
        return weights | tables

    assert gap_to_transformers(edited(family_folder("qwen2"), tmp_path / "tied", tensors=resave)) < EXACT


@pytest.mark.parametrize(
    ("pooling", "by_mean"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}, True),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, False),
        ({"pooling_mode": "mean"}, True),
    ],
)
def test_an_embedding_model_loads_with_its_pooling(pooling, by_mean, family_folder, tmp_path):
    AutoModel.from_pretrained(family_folder("qwen2")).save_pretrained(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (tmp_path / "modules.json").write_text(modules_json("Normalize"))
    direct = DirectModel(tmp_path)
    assert [mode.value for mode in direct.model.pooler.modes] == ["mean" if by_mean else "lasttoken"]
    assert torch.equal(direct.logprobs(), DirectModel(family_folder("qwen2")).logprobs())
