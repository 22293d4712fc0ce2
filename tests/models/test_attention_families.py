"""What is particular to latent attention, Gemma 4, SmolLM3 and Granite, beyond the checks of every family."""

import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoConfig, Gemma4ForConditionalGeneration

from tests.support.cpu_kernels import cpu
from tests.support.direct_model import TOLERANCE, DirectModel, expected_logprobs, gap
from tests.support.families import FEATURES, edited, rope, write_family
from tests.support.gguf_weights import EXPRESSIBLE, as_type, write_gguf
from tests.support.quantized_checkpoints import fp8_blocks
from tests.support.tiny_models import load_reference
from tokenloom_common.failures import StartupError
from tokenloom_executor.cache.specs import AttentionSpec, CacheLayout, LatentSpec, WindowSpec
from tokenloom_kernels.layout import PAGE_SIZE

EXACT = 1e-3
DENSE_GEMMA = {"enable_moe_block": False, "num_experts": None, "top_k_experts": None}
VARIANTS = {
    "uncompressed queries, paired by halves": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False},
    ),
    "two yarn scales": ("deepseek_v3", rope("deepseek_v3", mscale=1.5)),
    "a small gemma": ("gemma4_text", DENSE_GEMMA | {"attention_k_eq_v": False, "num_key_value_heads": 1}),
    "a large gemma": (
        "gemma4_text",
        DENSE_GEMMA | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
    ),
    "windows without rotary": ("smollm3", {"use_sliding_window": True, "sliding_window": 8}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_matches_transformers(variant, tmp_path):
    family, changes = VARIANTS[variant]
    expected = expected_logprobs(load_reference(write_family(tmp_path, family, **changes)))
    assert gap(DirectModel(tmp_path).logprobs(), expected) < EXACT
    assert gap(DirectModel(tmp_path, cpu()).logprobs(), expected) < TOLERANCE


def test_the_cache_holds_one_compressed_vector_a_token(family_folder):
    layout = DirectModel(family_folder("deepseek_v3")).model.cache_layout
    assert layout.specs == (LatentSpec(1, 32 + 16),)
    assert layout.block_elements == 2 * PAGE_SIZE * (32 + 16)


def test_layers_that_share_keys_take_no_pages(family_folder):
    layout = DirectModel(family_folder("gemma4_text")).model.cache_layout
    assert sorted(layer for group in layout.layers for layer in group) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("local", "whole", "counts"),
    [((1, 256), (1, 512), (12, 3)), ((2, 256), (2, 512), (20, 4)), ((16, 256), (4, 512), (50, 10))],
    ids=["E2B", "E4B", "31B"],
)
def test_gemmas_two_page_sizes_lie_apart_and_waste_little(local, whole, counts):
    specs = [WindowSpec(*local, 512)] * counts[0] + [AttentionSpec(*whole)] * counts[1]
    layout = CacheLayout.of(specs)
    for group, (spec, layers) in enumerate(zip(layout.specs, layout.layers, strict=True)):
        places = [layout.place(group, index) for index in range(len(layers))]
        starts = [number * layout.slice_width * PAGE_SIZE + start for number, start in places]
        ends = [start + spec.width * PAGE_SIZE for start in starts]
        assert all(
            end <= start for end, start in zip(ends, [*starts[1:], layout.block_elements], strict=True)
        )
    assert layout.groups * layout.block_elements <= 1.1 * PAGE_SIZE * sum(spec.width for spec in specs)


def test_gemma_loads_as_published_inside_a_multimodal_checkpoint(family_folder, tmp_path):
    """With the older keys for global layers, and with unread weights for the layers that share keys."""
    text = load_reference(family_folder("gemma4_text"))
    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = tower | {"intermediate_size": 16, "num_key_value_heads": 2, "position_embedding_size": 8}
    config = AutoConfig.for_model("gemma4", text_config=text.config, vision_config=vision, audio_config=tower)
    whole = Gemma4ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "saved")
    published = {key: value for key, value in text.config.to_dict().items() if key != "per_layer_config"}
    published |= {
        key: FEATURES["gemma4_text"][key] for key in ("global_head_dim", "num_global_key_value_heads")
    }
    unread = {"model.language_model.layers.4.self_attn.k_proj.weight": torch.ones(64, 64)}
    published["use_bidirectional_attention"] = "vision"
    folder = edited(tmp_path / "saved", tmp_path / "m", tensors=lambda w: w | unread, text_config=published)
    assert gap(DirectModel(folder).logprobs(), expected_logprobs(text)) < EXACT


def test_latent_attention_takes_quantized_weights(tmp_path):
    twin = write_family(
        tmp_path / "twin", "deepseek_v3", **EXPRESSIBLE["deepseek_v3"], first_k_dense_replace=2
    )
    from_gguf = DirectModel(write_gguf(twin, tmp_path / "model.gguf", as_type(GgmlType.Q8_0)))
    exact = DirectModel(twin).logprobs()
    assert (
        EXACT
        < gap(from_gguf.logprobs(), exact)
        < 3 * gap(DirectModel(twin, quantize="q8_0").logprobs(), exact)
    )


def test_deepseek_loads_as_published_in_fp8_with_part_filled_blocks(tmp_path):
    sizes = ("hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank")
    source = write_family(tmp_path / "source", "deepseek_v3", **dict.fromkeys(sizes, 128), v_head_dim=32)
    (settings, write), stored, floats = fp8_blocks(128, 128), {}, {}
    for name, matrix in load_file(source / "model.safetensors").items():
        if "_proj" in name and matrix.ndim == 2:
            pieces, rounded = write(functional.pad(matrix, (0, 0, 0, -len(matrix) % 128)))
            stored |= {name: pieces["weight"][: len(matrix)], f"{name}_scale_inv": pieces["weight_scale_inv"]}
            floats[name] = rounded[: len(matrix)]
    published = edited(source, tmp_path / "fp8", tensors=lambda w: w | stored, quantization_config=settings)
    twin = edited(source, tmp_path / "twin", tensors=lambda w: w | floats)
    assert gap(DirectModel(published).logprobs(), expected_logprobs(load_reference(twin))) < EXACT


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("deepseek_v3", {"index_topk": 2048}, "index_topk isn't supported"),
        ("deepseek_v3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor isn't supported"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax' isn't supported"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all' isn't"),
        ("gemma4_text", {"num_kv_shared_layers": 6}, "num_kv_shared_layers leaves layer 0"),
        (
            "gemma4_text",
            {"per_layer_config": {"1": {"sliding_window": 3}}},
            "per_layer_config.1.sliding_window",
        ),
        ("gemma4_text", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input must be"),
        ("gemma4_text", {"top_k_experts": None}, "top_k_experts is missing"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must have"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, changes, cause, family_folder, tmp_path):
    with pytest.raises(StartupError, match=cause):
        DirectModel(edited(family_folder(family), tmp_path / "m", **changes))
