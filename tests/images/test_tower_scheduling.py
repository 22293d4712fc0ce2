"""The tower among other work, on an engine in this process that turns only when told to."""

import pytest
import torch

from tests.support.host_cuda import host_kernels
from tests.support.image_rig import LARGE, SMALL, ImageRig, expected, gap
from tests.support.vision_models import FAMILIES, VisionReference, chat, picture, saved
from tokenloom_common import executor_pb2
from tokenloom_executor.scheduling.images import FeatureCache
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.reference import ReferenceKernels

EXACT = 0.001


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
        ("qwen3_5_moe", "rotary_sections", [4, 3, 1]),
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


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_draft_model_that_sees_no_picture_changes_no_bit(family, vision_folder):
    folder, parts = vision_folder(family), ("a fox", LARGE, "the dog")
    rig = ImageRig(folder, speculate=str(folder))
    assert rig.answer(*parts, tokens=30) == ImageRig(folder).answer(*parts, tokens=30)
    assert rig.runner.draft.model.tower is None and rig.engine.stats.drafted_tokens
    rig.assert_at_rest()


@pytest.mark.parametrize(
    ("family", "on_gpu"),
    [
        *(pytest.param(each, False, marks=[pytest.mark.large] * (each != "qwen3_vl")) for each in FAMILIES),
        *(pytest.param(each, True, marks=pytest.mark.gpu) for each in FAMILIES),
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
