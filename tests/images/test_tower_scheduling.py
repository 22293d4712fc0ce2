"""The tower among other work, on an engine in this process that turns only when told to."""

import io
from functools import cache

import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.direct_model import TOLERANCE
from tests.support.families import edited
from tests.support.host_cuda import host_kernels
from tests.support.toy_runner import Rig
from tests.support.vision_models import FAMILIES, FEATURE_ID, VisionReference, chat, picture, saved
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common import executor_pb2
from tokenloom_common.settings import ExecutorSettings, FrontendSettings
from tokenloom_executor.assembly import load_runner
from tokenloom_executor.scheduling.images import FeatureCache
from tokenloom_frontend.text.loading import load_text
from tokenloom_kernels.cpu import CpuKernels
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.reference import ReferenceKernels

EXACT = 0.001
LARGE, SMALL = saved(picture(80, 80)), saved(picture(30, 20, 1))
text_model = cache(lambda folder: load_text(FrontendSettings(model=str(folder))))
cpu_kernels = cache(lambda: CpuKernels(1))


class ImageRig(Rig):
    def __init__(self, folder, kernels=None, policy="throughput", **settings):
        self.text = text_model(folder)
        settings = ExecutorSettings(model=str(folder), **{"kv_pages": 128} | settings)
        super().__init__(load_runner(settings, kernels or cpu_kernels()), policy, len(self.text.pieces))
        self.plans, submit = [], self.runner.submit
        self.runner.submit = lambda plan: self.plans.append(plan) or submit(plan)

    def ask(self, *parts, tokens=6, **fields):
        ids, processor, crops, end = (
            self.text.encode(chat(parts), "", None, True).ids,
            self.text.image_processor,
            [],
            0,
        )
        for image in (Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)):
            count = processor.layout(image.size).crop_tokens
            for crop in processor.cut(image):
                slot, pixels = ids.index(FEATURE_ID, end), crop.tobytes()
                crops.append(
                    {
                        "slot": slot,
                        "tokens": count,
                        "width": crop.width,
                        "height": crop.height,
                        "digest": pixels,
                    }
                )
                self.send(pixels=[pixels[:100], pixels[100:]])
                end = slot + count
        sampling = {"seed": 1, "logit_bias": {FEATURE_ID: -100}}
        return self.generate(ids, tokens, crops=crops, sampling=sampling, logprobs=5, **fields)

    def answer(self, *parts, **fields):
        sequence = self.ask(*parts, **fields)
        self.settle()
        return self.outcome(sequence)

    def outcome(self, sequence):
        assert self.endings[sequence] == pb.FINISH_REASON_LENGTH
        return self.tokens[sequence], [
            (each.top_ids[:], each.top_logprobs[:]) for each in self.scores[sequence]
        ]

    @property
    def crops_begun(self):
        return sum(work.crop is not None for plan in self.plans for work in plan.tower_pieces)


def gap(outcome, expected):
    return max(
        float((row[ids] - torch.tensor(ours)).abs().max())
        for (ids, ours), row in zip(outcome[1], expected, strict=True)
    )


def expected(reference, outcome, *parts):
    return reference.logprobs(reference.inputs(chat(parts)), outcome[0])


def test_a_stream_gets_a_token_between_any_two_pieces_of_the_tower(vision_folder):
    rig = ImageRig(vision_folder("qwen3_vl"), policy="latency", max_batch_tokens=64)
    stream = rig.generate([5, 6, 7], 200)
    rig.turn(2)
    before, image = len(rig.tokens[stream]), rig.ask(LARGE)
    rig.plans.clear()
    while not rig.tokens[image]:
        rig.turn()
    assert len(rig.tokens[stream]) - before == len(rig.plans)
    # Four stages, and 400 patches in at least two bands.
    counts = [work.count for plan in rig.plans for work in plan.tower_pieces]
    assert set(counts) == {1} and len(counts) >= 8


def test_the_tower_runs_once_for_an_image_wherever_it_stands_but_not_across_scopes(vision_folder):
    rig = ImageRig(vision_folder("qwen3_vl"))
    together = [rig.ask(opening, LARGE, LARGE, tokens=2) for opening in ("a fox", "the dog")]
    rig.settle()
    moved = rig.answer("somewhere else", LARGE)
    assert rig.crops_begun == 1 and all(map(rig.outcome, together))
    assert rig.answer("somewhere else", LARGE, cache_scope=b"other") == moved
    assert rig.crops_begun == 2
    rig.scheduler.features.forget_unheld()
    # Its pages are still cached, so nothing asks for its features.
    rig.answer("somewhere else", LARGE, "the lazy dog sleeps on in the warm sun")
    rig.scheduler.features.forget_unheld()
    begun = rig.crops_begun
    rig.answer("somewhere else", LARGE, "the lazy dog sleeps on in the warm sun and")
    assert rig.crops_begun == begun


def test_memory_for_features_is_bounded_and_every_request_gets_its_turn(vision_folder):
    folder, images = vision_folder("qwen3_vl"), [saved(picture(80, 80, seed)) for seed in range(18)]
    alone = ImageRig(folder).answer(images[-1], tokens=1)
    rig, most = ImageRig(folder, image_cache_megabytes=1, max_batch_tokens=100, kv_pages=256), 0
    sequences = [rig.ask(image, tokens=1, tenant={"name": str(n)}) for n, image in enumerate(images)]
    held = rig.runner._images
    while rig.engine.turn():
        work = [each for run in held._unfinished.values() for each in (run._residual, run._qkv)]
        most = max(most, sum(each.nbytes for each in [*work, *held._features.values()]))
    # One crop at work takes 0.6 MB, and the last to get in may overfill the memory.
    assert 1 << 20 < most < 1.7 * 2**20 and len(held._features) < len(images)
    assert [rig.outcome(each) for each in sequences][-1] == alone
    rig.assert_at_rest()


def test_crops_that_are_larger_than_the_memory_take_turns_and_hold_up_no_others(vision_folder):
    tower = ImageRig(vision_folder("qwen3_vl"), image_cache_megabytes=1).runner.limits.tower
    features = FeatureCache(tower)
    assert features.hold("first", b"large", 1000) and features.hold("second", b"small", 10)
    assert features.hold("third", b"also large", 1000) is None
    features.release("first")
    assert features.hold("third", b"also large", 1000)
    assert features.take_dropped() == [0]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_lost_step_or_an_abort_at_any_point_changes_no_bit(family, vision_folder, monkeypatch):
    monkeypatch.setattr("tokenloom_executor.engine.RETRY_PAUSES", (0, 0, 0))
    rig, parts = ImageRig(vision_folder(family), max_batch_tokens=48), ("a fox", LARGE, SMALL)
    undisturbed, steps, collect = rig.answer(*parts, tokens=2), len(rig.plans), rig.runner.collect

    def out_of_memory():
        rig.runner.collect = collect
        raise MemoryError

    for step in range(0, steps - 1, 2):
        rig.scheduler.set_budget(48)
        leaving, staying = (rig.ask(*parts, tokens=2, cache_scope=b"%d" % step) for _ in range(2))
        rig.turn(step // 2)
        rig.send(abort_ids=[leaving])
        rig.turn(step - step // 2)
        rig.runner.collect = out_of_memory
        rig.settle()
        assert rig.runner.collect is collect and rig.outcome(staying) == undisturbed
        rig.assert_at_rest()


def test_gemmas_image_needs_pages_for_all_of_it_and_waits_or_is_refused(vision_folder):
    folder, parts = vision_folder("gemma3"), ("the lazy dog " * 9, SMALL, "a fox", LARGE)
    roomy = ImageRig(folder).answer(*parts)
    served = 0
    for pages in range(5, 12):
        rig = ImageRig(folder, kv_pages=pages, max_batch_tokens=7)
        if rig.runner.limits.context_length < len(rig.text.encode(chat(parts), "", None, True).ids) + 6:
            continue
        sequences = [rig.ask(*parts, cache_scope=scope) for scope in (b"a", b"b")]
        rig.settle()
        for each in sequences:
            assert getattr(rig.endings[each], "reason", None) == "OUT_OF_PAGES" or rig.outcome(each) == roomy
            served += bool(rig.tokens[each])
        rig.assert_at_rest()
    assert served >= 4


@pytest.mark.parametrize(
    ("family", "feature", "off"),
    [
        ("idefics3", "norm", lambda x: x),
        ("gemma3", "two_way", False),
        ("qwen3_vl", "rotary_sections", [4, 3, 1]),
        ("qwen3_5", "rotary_sections", [4, 3, 1]),
    ],
)
def test_the_reference_kernels_match_closely_enough_to_show_a_small_fault(
    family, feature, off, vision_folder
):
    rig, reference = (
        ImageRig(vision_folder(family), ReferenceKernels()),
        VisionReference(vision_folder(family)),
    )
    parts = "the dog", saved(picture(90, 50)), "and", SMALL, "a fox"
    outcome = rig.answer(*parts)
    assert gap(outcome, expected(reference, outcome, *parts)) < EXACT
    setattr(rig.runner.model.tower, feature, off)
    outcome = rig.answer(*parts, cache_scope=b"changed")
    assert gap(outcome, expected(reference, outcome, *parts)) > 3 * EXACT


def test_a_refused_requests_pixels_are_not_taken_for_the_next_ones(vision_folder):
    rig = ImageRig(vision_folder("gemma3"))
    alone = rig.answer(SMALL, cache_scope=b"alone")
    rig.send(pixels=[bytes(3 * 24 * 24)])
    misfit = rig.generate([5] * 9, 1, crops=[executor_pb2.ImageCrop(tokens=4, height=24, width=24)])
    assert rig.answer(SMALL) == alone
    assert "settings for images differ" in rig.endings[misfit].message


def test_an_adapter_changes_the_tower_as_in_peft(vision_folder, tmp_path):
    folder, parts = vision_folder("gemma3"), (SMALL, "a fox")
    reference = VisionReference(folder)
    adapted = get_peft_model(reference.model, LoraConfig(r=4, target_modules=["q_proj", "v_proj", "fc2"]))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    for name in ("both", "text"):
        adapted.save_pretrained(tmp_path / name, save_embedding_layers=False)
    path = tmp_path / "text/adapter_model.safetensors"
    save_file({name: each for name, each in load_file(path).items() if "vision" not in name}, path)

    rig = ImageRig(folder, adapter_dir=str(tmp_path))
    rig.answer(*parts)

    def adapted_gap(name):
        sequence = rig.ask(*parts, adapter={"name": name})
        while sequence not in rig.endings:
            rig.turn()
        return gap(outcome := rig.outcome(sequence), expected(reference, outcome, *parts))

    assert adapted_gap("both") < TOLERANCE < adapted_gap("text")
    rig.runner.close()


@pytest.mark.parametrize("lacking", ["tensors", "processor", "flag"])
def test_a_checkpoint_is_served_for_text_without_its_tower(lacking, vision_folder, tmp_path):
    def drop(weights):
        return {name: each for name, each in weights.items() if lacking != "tensors" or "visual" not in name}

    whole = ImageRig(vision_folder("qwen3_vl"))
    folder = edited(vision_folder("qwen3_vl"), tmp_path / "model", tensors=drop)
    text_model(folder)
    if lacking == "processor":
        (folder / "preprocessor_config.json").unlink()
    rig = ImageRig(folder, text_only=lacking == "flag")
    refused = rig.ask(SMALL)
    assert rig.answer("a fox") == whole.answer("a fox")
    assert rig.endings[refused].reason == "UNSUPPORTED"


def test_gemmas_tower_loads_under_either_of_its_names(vision_folder, tmp_path):
    def renamed(weights):
        old = any(".vision_model." in name for name in weights)
        pair = ("vision_tower.vision_model.", "vision_tower.")
        return {name.replace(*(pair if old else pair[::-1])): each for name, each in weights.items()}

    folder = vision_folder("gemma3")
    assert ImageRig(edited(folder, tmp_path / "other", tensors=renamed)).answer(SMALL) == ImageRig(
        folder
    ).answer(SMALL)


@pytest.mark.parametrize(
    "on_gpu", [pytest.param(False, id="host"), pytest.param(True, marks=pytest.mark.gpu, id="gpu")]
)
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=[pytest.mark.large] * (each not in ("qwen3_vl", "gemma3")))
        for each in FAMILIES
    ],
)
def test_the_cuda_kernels_are_as_close_as_transformers_in_bfloat16(family, on_gpu, vision_folder):
    folder, parts = vision_folder(family), ("a fox", SMALL, "the dog")
    kernels = CudaKernels(torch.bfloat16, True) if on_gpu else host_kernels(reproducible=True)
    outcome = ImageRig(folder, kernels).answer(*parts, tokens=3)
    exact, narrow = (
        expected(VisionReference(folder, each), outcome, *parts) for each in (torch.float32, torch.bfloat16)
    )
    assert gap(outcome, exact) <= 2 * float((narrow - exact).abs().max())
