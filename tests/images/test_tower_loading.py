"""Which checkpoints and adapters get a tower, and what becomes of the others."""

import shutil

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from tests.support.direct_model import TOLERANCE
from tests.support.families import edited
from tests.support.image_rig import LARGE, SMALL, ImageRig, expected, gap
from tests.support.vision_models import VisionReference


def save_adapter(model, targets, folder):
    adapted = get_peft_model(model, LoraConfig(r=4, target_modules=targets))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)


def ended(rig, part, adapter):
    sequence = rig.ask(part, "a fox", adapter={"name": adapter})
    while sequence not in rig.endings:
        rig.turn()
    return sequence


def test_an_adapter_changes_the_tower_as_in_peft(vision_folder, tmp_path):
    reference = VisionReference(folder := vision_folder("gemma3"))
    save_adapter(reference.model, ["q_proj", "v_proj", "fc2"], tmp_path / "both")
    path = shutil.copytree(tmp_path / "both", tmp_path / "text") / "adapter_model.safetensors"
    save_file(without("vision")(load_file(path)), path)
    rig = ImageRig(folder, adapter_dir=str(tmp_path))
    rig.answer(SMALL, "a fox")

    def adapted_gap(name):
        outcome = rig.outcome(ended(rig, SMALL, name))
        return gap(outcome, expected(reference, outcome, SMALL, "a fox"))

    assert adapted_gap("both") < TOLERANCE < adapted_gap("text")
    rig.runner.close()


def test_an_adapter_of_the_patch_embedding_serves_text_and_refuses_images(vision_folder, tmp_path):
    """Release 0.1.0 ignored an adapter's tensors for the tower."""
    reference = VisionReference(folder := vision_folder("gemma3"))
    save_adapter(reference.model, ["q_proj", "patch_embedding"], tmp_path / "patches")
    rig = ImageRig(folder, adapter_dir=str(tmp_path))
    refused, text = (ended(rig, part, "patches") for part in (SMALL, "a fox"))
    error = rig.endings[refused]
    assert error.reason == "BAD_ADAPTER" and "patch_embedding" in error.message
    released = ImageRig(folder, adapter_dir=str(tmp_path), text_only=True)
    assert rig.outcome(text) == released.outcome(ended(released, "a fox", "patches")) != rig.answer("a fox")
    rig.runner.close()
    released.runner.close()


def without(words):
    return lambda weights: {name: each for name, each in weights.items() if words not in name}


@pytest.mark.parametrize(
    ("edits", "processor", "cause"),
    [
        ({"tensors": without("vision_tower")}, "{}", "has no tensor 'vision_tower."),
        ({"tensors": without("multi_modal_projector")}, "{}", "has no tensor 'multi_modal_projector."),
        ({"drop": ["vision_config"]}, "{}", "has shape"),
        ({"vision_config": {"hidden_act": "quick_gelu"}}, "{}", "vision_config.hidden_act"),
        ({}, None, "has no preprocessor_config.json"),
        ({}, "{", "isn't valid JSON"),
        ({}, '{"image_std": 0}', "image_std"),
    ],
)
def test_a_checkpoint_whose_tower_cant_be_used_serves_text(edits, processor, cause, vision_folder, tmp_path):
    """Release 0.1.0 served all of these."""
    whole = ImageRig(vision_folder("gemma3"))
    path = edited(vision_folder("gemma3"), tmp_path / "model", **edits) / "preprocessor_config.json"
    path.unlink() if processor is None else path.write_text(processor)
    with capture_logs() as lines:
        rig = ImageRig(path.parent)
    assert any(cause in line.get("cause", "") for line in lines)
    assert rig.answer("a fox") == whole.answer("a fox")
    assert rig.runner.model.sites == ImageRig(path.parent, text_only=True).runner.model.sites
    assert rig.runner.limits.tower is None


@pytest.mark.parametrize(("dropped", "text_only"), [("visual", False), ("nothing", True)])
def test_an_executor_with_no_tower_refuses_images_alone(dropped, text_only, vision_folder, tmp_path):
    folder = edited(vision_folder("qwen3_vl"), tmp_path / "model", tensors=without(dropped))
    rig = ImageRig(folder, text_only=text_only)
    refused = rig.ask(SMALL)
    assert rig.answer("a fox") == ImageRig(vision_folder("qwen3_vl")).answer("a fox")
    assert rig.endings[refused].reason == "UNSUPPORTED"


@pytest.mark.parametrize("quantize", ["q8_0", pytest.param("q4_0", marks=pytest.mark.large)])
def test_quantize_holds_the_tower_in_eight_bits(quantize, vision_folder):
    folder, features = vision_folder("qwen3_vl"), []
    for rig in (ImageRig(folder), ImageRig(folder, quantize=quantize)):
        alone = rig.answer(LARGE)
        features += rig.runner._images._features.values()
        together = [rig.ask(LARGE, cache_scope=b"other"), rig.ask(SMALL)]
        rig.settle()
        assert rig.outcome(together[0]) == alone
    exact, rounded = features
    # Eight bits leave about 0.5% in each product, and four bits 8%.
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.03


def test_gemmas_tower_loads_under_either_of_its_names(vision_folder, tmp_path):
    def renamed(weights):
        old = any(".vision_model." in name for name in weights)
        pair = ("vision_tower.vision_model.", "vision_tower.")
        return {name.replace(*(pair if old else pair[::-1])): each for name, each in weights.items()}

    folder = vision_folder("gemma3")
    assert ImageRig(edited(folder, tmp_path / "other", tensors=renamed)).answer(SMALL) == ImageRig(
        folder
    ).answer(SMALL)
