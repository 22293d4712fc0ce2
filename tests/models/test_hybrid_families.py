"""What is particular to Qwen3.5 and LFM2, beyond the checks of every family."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.direct_model import TOLERANCE, DirectModel, expected_logprobs, gap
from tests.support.families import edited, filled, write_family
from tests.support.gguf_weights import EXPRESSIBLE, as_type, save, write_gguf
from tests.support.tiny_models import load_reference
from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.running.sizing import choose_limits

EXACT = 1e-3
QWEN, MOE = "qwen3_5_text", "qwen3_5_moe_text"


@pytest.mark.parametrize(
    ("family", "ending", "value"),
    [
        (QWEN, "A_log", 0),
        (QWEN, "dt_bias", 0),
        (QWEN, "in_proj_a.weight", 0),
        (QWEN, "in_proj_b.weight", 0),
        (QWEN, "linear_attn.norm.weight", 1),
        (QWEN, "q_norm.weight", 0),
        (MOE, "shared_expert_gate.weight", 0),
        ("lfm2", "conv.conv.bias", 0),
        ("lfm2", "in_proj.bias", 0),
        ("lfm2", "k_layernorm.weight", 1),
    ],
)
def test_leaving_one_tensor_out_breaks_the_tolerance(family, ending, value, family_folder, tmp_path):
    without = DirectModel(edited(family_folder(family), tmp_path / "off", **filled(ending, value)))
    assert gap(without.logprobs(), DirectModel(family_folder(family)).logprobs()) > TOLERANCE


@pytest.mark.parametrize("family", [QWEN, MOE])
def test_the_text_model_is_served_from_a_checkpoint_with_a_vision_tower_and_an_extra_head(
    family, family_folder, tmp_path
):
    text = load_reference(family_folder(family))
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    # Only the outer config says whether the head is tied.
    tied, inner = text.config.tie_word_embeddings, text.config.to_dict() | {"tie_word_embeddings": False}
    config = AutoConfig.for_model(
        family.removesuffix("_text"), text_config=inner, vision_config=vision, tie_word_embeddings=tied
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    save_file(load_file(weights) | {"mtp.fc.weight": torch.zeros(4, 4)}, weights)
    with capture_logs() as lines:
        served = DirectModel(tmp_path)
    assert gap(served.logprobs(), expected_logprobs(text)) < EXACT
    assert [line["parts"] for line in lines if "parts" in line] == [["mtp", "visual"]]


@pytest.mark.parametrize(
    ("family", "drop", "changes"),
    [
        (
            QWEN,
            ["layer_types"],
            {"full_attention_interval": 2, "attn_output_gate": True, "mlp_only_layers": []},
        ),
        (
            "lfm2",
            ["layer_types", "intermediate_size", "tie_word_embeddings", "rope_parameters"],
            {"full_attn_idxs": [1], "block_ff_dim": 112, "tie_embedding": True, "rope_theta": 1e6},
        ),
    ],
)
def test_the_makers_spelling_of_a_config_gives_the_same_model(family, drop, changes, family_folder, tmp_path):
    respelled = DirectModel(edited(family_folder(family), tmp_path / "m", drop, **changes))
    assert torch.equal(respelled.logprobs(), DirectModel(family_folder(family)).logprobs())


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        (QWEN, {"hidden_act": "gelu_new"}, "hidden_act 'gelu_new' isn't supported, only 'silu'"),
        (QWEN, {"attn_output_gate": False}, "attn_output_gate False isn't supported"),
        (QWEN, {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid' isn't supported"),
        (QWEN, {"layer_types": ["linear_attention"] * 3}, "no full_attention layer"),
        (QWEN, {"layer_types": ["full_attention"]}, "layer_types must be a list of 3"),
        (QWEN, {"linear_num_key_heads": 3}, "linear_num_key_heads is 3, which doesn't divide 8"),
        (MOE, {"mlp_only_layers": [0]}, "mlp_only_layers isn't supported"),
        (MOE, {"norm_topk_prob": False}, "norm_topk_prob False isn't supported"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "only 'conv' or 'full_attention'"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache must be greater"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu False isn't supported"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, changes, cause, family_folder, tmp_path):
    with pytest.raises(StartupError, match=cause):
        DirectModel(edited(family_folder(family), tmp_path / "m", **changes))


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("twin"), QWEN, **EXPRESSIBLE[QWEN])


def test_reordering_the_heads_of_a_quantized_gguf_loses_nothing(twin, tmp_path):
    path = write_gguf(twin, tmp_path / "model.gguf", as_type(GgmlType.Q8_0))
    assert gap(DirectModel(path).logprobs(), DirectModel(twin, quantize="q8_0").logprobs()) < EXACT


def test_a_gguf_that_joins_the_projections_gives_the_same_model(twin, tmp_path):
    apart = gguf.GGUFReader(path := write_gguf(twin, tmp_path / "apart.gguf"))
    out = gguf.GGUFWriter(tmp_path / "joined.gguf", "qwen35")
    for key, field in apart.fields.items():
        if key.startswith("qwen35."):
            out.add_key_value(key, field.contents(), *field.types)
    tensors = {each.name: each.data for each in apart.tensors}
    for layer in (0, 2):
        for kind, first, second in [("attn", "qkv", "gate"), ("ssm", "beta", "alpha")]:
            parts = [tensors.pop(f"blk.{layer}.{kind}_{part}.weight") for part in (first, second)]
            tensors[f"blk.{layer}.{kind}_{first}_{second}.weight"] = np.concatenate(parts)
    for name, data in tensors.items():
        out.add_tensor(name, data)
    save(out)
    assert torch.equal(DirectModel(tmp_path / "joined.gguf").logprobs(), DirectModel(path).logprobs())


def test_random_weights_fit_a_hybrids_config(twin):
    assert DirectModel(twin, random_weights=True).logprobs().isfinite().all()


def test_more_states_than_fit_are_refused_with_both_sizes(twin):
    settings = ExecutorSettings(model=str(twin), recurrent_states=1 << 30)
    with pytest.raises(
        StartupError, match=r"states need \d+ MiB, and \d+ MiB are free: lower --recurrent-states"
    ):
        choose_limits(settings, DirectModel(twin).model)
