"""An adapter is applied as PEFT applies it, or refused."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.direct_model import TOLERANCE, expected_logprobs, gap
from tests.support.families import FEATURES, write_family
from tests.support.gguf_weights import write_gguf
from tests.support.lora import PATTERNS, load_adapted, write_adapter
from tests.support.tiny_models import write_model
from tokenloom_common.failures import RequestError

EXACT = 1e-3


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_refused(shelf, name, cause):
    with pytest.raises(RequestError) as caught:
        shelf.lease(name)
    assert caught.value.reason == "BAD_ADAPTER"
    assert caught.value.message.startswith(f"{name}/adapter_")
    assert cause in caught.value.message


@pytest.mark.parametrize("family", FEATURES)
def test_an_adapter_on_every_projection_matches_peft(family, shelf_for, tmp_path):
    shelf = shelf_for(write_family(tmp_path / "model", family))
    expected = expected_logprobs(load_adapted(shelf.model, shelf.write("a")))
    assert gap(shelf.logprobs(shelf.lease("a")), expected) < EXACT
    assert gap(shelf.direct.logprobs(store=shelf.store, slot=0), expected) > TOLERANCE


def test_keys_of_a_layer_that_shares_anothers_are_left_out(shelf_for, tmp_path):
    shelf = shelf_for(write_family(tmp_path / "model", "gemma4_text"))
    expected = expected_logprobs(load_adapted(shelf.model, folder := shelf.write("a")))
    tensors = load_file(path := folder / "adapter_model.safetensors")
    unread = {
        k.replace("layers.0.", "layers.4."): v.clone() for k, v in tensors.items() if ".0.self_attn.k_" in k
    }
    save_file(unread | tensors, path)
    assert len(load_file(path)) == len(tensors) + 2
    assert gap(shelf.logprobs(shelf.lease("a")), expected) < EXACT


@pytest.mark.parametrize(
    ("config", "ignoring"),
    [
        ({"r": 16, "lora_alpha": 16, "use_rslora": True}, {"use_rslora": False}),
        (PATTERNS, {"alpha_pattern": {}}),
        ({"alpha_pattern": {r"^model\.layers\.0\..*o_proj": 40}}, {"alpha_pattern": {}}),
        ({"target_modules": ["k_proj"], "layers_to_transform": [1], "r": 1}, {"lora_alpha": 1}),
        ({"target_modules": r".*\.0\.mlp\.(gate|down)_proj", "r": 5}, {"lora_alpha": 5}),
    ],
)
def test_ranks_and_scales_match_peft(config, ignoring, shelf):
    expected = expected_logprobs(load_adapted(shelf.model, folder := shelf.write("a", **config)))
    assert gap(shelf.logprobs(shelf.lease("a")), expected) < EXACT
    edit_config(folder, **ignoring)
    assert gap(shelf.logprobs(shelf.lease("a")), expected) > TOLERANCE


def test_the_part_of_an_adapter_that_is_for_a_vision_tower_is_left_out(shelf_for, tmp_path):
    shelf = shelf_for(write_family(tmp_path / "model", "gemma3_text"))
    expected = expected_logprobs(load_adapted(shelf.model, folder := shelf.write("a")))
    tower = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
    vision = {f"{tower}.lora_A.weight": torch.ones(8, 16), f"{tower}.lora_B.weight": torch.ones(16, 8)}
    path = folder / "adapter_model.safetensors"
    save_file(load_file(path) | vision, path)
    assert gap(shelf.logprobs(shelf.lease("a")), expected) < EXACT


def test_an_adapter_fits_the_gguf_of_its_model(shelf_for, tiny_model, tmp_path):
    shelf = shelf_for(write_gguf(tiny_model, tmp_path / "model.gguf"))
    expected = expected_logprobs(load_adapted(tiny_model, write_adapter(tiny_model, shelf.folder / "a")))
    assert gap(shelf.logprobs(shelf.lease("a")), expected) < EXACT


@pytest.mark.parametrize(
    "config",
    [{"bias": "all"}, {"bias": "lora_only"}, {"init_lora_weights": "mica"}, {"init_lora_weights": "nora"}],
)
def test_a_setting_that_leaves_a_plain_adapter_is_served(config, shelf):
    expected = expected_logprobs(load_adapted(shelf.model, shelf.write("a", **config)))
    assert gap(shelf.logprobs(shelf.lease("a")), expected) < EXACT


@pytest.mark.parametrize("fused", [True, False])
def test_an_adapter_on_experts_is_refused(fused, shelf_for, tmp_path):
    shelf = shelf_for(write_family(tmp_path / "model", "glm4_moe"))
    path = (
        shelf.write("a", target_modules="all-linear" if fused else ["q_proj"]) / "adapter_model.safetensors"
    )
    if not fused:
        expert = "base_model.model.model.layers.1.mlp.experts.0.up_proj.lora_A.weight"
        save_file(load_file(path) | {expert: torch.ones(8, 64)}, path)
    assert_refused(shelf, "a", "LoRA on experts and routers isn't supported")


def test_trained_biases_are_refused(shelf_for, tmp_path):
    shelf = shelf_for(write_family(tmp_path / "model", "qwen2"))
    for bias in ("all", "lora_only"):
        shelf.write(bias, bias=bias)
        assert_refused(shelf, bias, ".bias'")


def test_a_config_from_early_peft_gives_the_same_adapter(shelf):
    path = shelf.write("a", target_modules=["q_proj", "v_proj"]) / "adapter_config.json"
    current = shelf.lease("a")
    early = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]}
    path.write_text(
        json.dumps(early | {"enable_lora": None, "merge_weights": False, "modules_to_save": None})
    )
    assert shelf.lease("a").digest == current.digest


def test_a_config_saved_on_windows_gives_the_same_adapter(shelf):
    path = shelf.write("a") / "adapter_config.json"
    clean = shelf.lease("a")
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert shelf.lease("a").digest == clean.digest


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"use_dora": True}, "use_dora"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.lora_A"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
        ({"init_lora_weights": "pissa"}, "'pissa'"),
        ({"r": 257, "target_modules": ["q_proj"]}, "r must be"),
        ({"r": 256}, "--adapter-megabytes"),
    ],
)
def test_what_cannot_be_applied_in_full_is_refused(config, cause, shelf):
    shelf.write("a", **config)
    assert_refused(shelf, "a", cause)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"hidden_size": 32}, "has shape"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"num_hidden_layers": 1}, "has nothing for layers.1"),
        ({"family": "gpt2"}, "c_attn"),
    ],
)
def test_an_adapter_for_another_model_is_refused(other, cause, shelf, tmp_path):
    targets = ["q_proj", "c_attn"]
    write_adapter(write_model(tmp_path / "other", **other), shelf.folder / "a", target_modules=targets)
    assert_refused(shelf, "a", cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: {}, "no LoRA matrices"),
        (lambda tensors: dict(list(tensors.items())[1:]), "has no tensor"),
        (lambda tensors: {k: torch.full_like(v, math.inf) for k, v in tensors.items()}, "infinity"),
    ],
)
def test_wrong_tensors_are_refused(change, cause, shelf):
    path = shelf.write("a") / "adapter_model.safetensors"
    save_file(change({k: v.clone() for k, v in load_file(path).items()}), path)
    assert_refused(shelf, "a", cause)


def test_damaged_files_are_refused_and_a_mended_one_loads(shelf):
    weights = shelf.write("a") / "adapter_model.safetensors"
    sound = weights.read_bytes()
    weights.write_bytes(sound[:-9])
    assert_refused(shelf, "a", "truncated")
    weights.rename(weights.with_suffix(".bin"))
    assert_refused(shelf, "a", "pickled")
    weights.write_bytes(sound)
    assert shelf.lease("a").slot > 0
    edit_config(weights.parent, rank_pattern={"(": 8})
    assert_refused(shelf, "a", "regular expression")
    edit_config(weights.parent, rank_pattern={}, peft_type="IA3")
    assert_refused(shelf, "a", "'IA3'")
