import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.support.cpu_kernels import REFERENCE, Pass, batch_of, cpu, noise
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.interface import Heads, Norm
from tokenloom_kernels.self_check_latent import check_latents

SHAPES = [(9, 3, 64), (2, 2, 64), (4, 1, 6), (7, 1, 40), (10, 1, 128), (2, 1, 256)]
LATENT = [Heads(3, 1, 48, 0.15, latent=32), Heads(34, 1, 26, 0.2, latent=20)]
HEADS = [Heads(*shape, shape[2] ** -0.5) for shape in SHAPES] + LATENT
any_heads = pytest.mark.parametrize("heads", HEADS, ids=str)
PAGES = random.Random(0).sample(range(64), 64)


def qkv_for(heads, rows, seed=0):
    return noise(rows, heads.columns, seed=seed)


def queries_of(qkv, heads):
    return qkv[:, : heads.queries * heads.size]


def poisoned_cache(kernels, heads):
    return kernels.new_cache(2, 64, heads).fill_(torch.nan)


def filled_cache(kernels, heads, passes):
    cache, batch = poisoned_cache(kernels, heads), batch_of(passes)
    kernels.rotate_and_store(qkv_for(heads, len(batch.slots)).half().float(), None, cache[1], batch, heads)
    return cache[1]


def random_masks(slots):
    chance = random.Random(1)
    cuts = {slot: sorted(chance.choices(range(slot + 2), k=chance.randrange(6))) for slot in slots}
    return {slot: [b - a for a, b in pairwise([0, *cuts[slot], slot + 1])] for slot in slots if slot % 3}


@any_heads
@pytest.mark.parametrize(("rotated", "normed"), [(0, False), (1, False), (1, True), (0.7, False)])
def test_rotation_and_storage_match_the_reference(heads, rotated, normed):
    batch = batch_of([Pass(PAGES[:4], range(5, 50)), Pass(PAGES[4:6], range(20, 21))], padding=2)
    angles = noise(50, int(heads.size * rotated) // 2) * 3
    rotary = torch.cat([angles.cos(), angles.sin()], 1) if rotated else None
    norms = [Norm(noise(heads.size, seed=n), None, n / 10, False) for n in (1, 2)] if normed else None
    results = []
    for kernels in (cpu(), REFERENCE):
        qkv, cache = qkv_for(heads, 48), poisoned_cache(kernels, heads)
        kernels.rotate_and_store(qkv, rotary, cache[1], batch, heads, norms)
        results.append((queries_of(qkv, heads), torch.stack(kernels.by_slot(cache)).half()))
    torch.testing.assert_close(*results, equal_nan=True)


@any_heads
@pytest.mark.parametrize("window", [None, 1, 150])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_matches_the_reference(heads, window, masked):
    heads = replace(heads, window=window)
    passes = [
        Pass(PAGES[:45], range(670, 707)),
        Pass(PAGES[45:47], range(19)),
        Pass(PAGES[47:], range(128, 129)),
    ]
    written = [Pass(each.pages, range(each.slots.stop)) for each in passes]
    if masked:
        passes = [each._replace(masks=random_masks(each.slots)) for each in passes]
        passes[0].masks[700] = [0, 701]
    batch, queries = batch_of(passes, padding=3), queries_of(qkv_for(heads, 60, seed=1) * 3, heads)
    ours, theirs = (
        kernels.attend(queries, filled_cache(kernels, heads, written), batch, heads)
        for kernels in (cpu(), REFERENCE)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)


@any_heads
@pytest.mark.parametrize("window", [None, 200])
def test_a_row_gets_the_same_bits_under_any_chunking_on_any_threads(heads, window):
    heads, slots = replace(heads, window=window), range(700)
    cache, masks = filled_cache(cpu(), heads, [Pass(PAGES, slots)]), random_masks(slots)
    queries = queries_of(qkv_for(heads, 700, seed=1), heads)
    whole = cpu(1).attend(queries, cache, batch_of([Pass(PAGES, slots, masks)]), heads)
    for threads in (1, 2, 13):
        for first, end in pairwise([0, 1, 3, 120, 127, 128, 133, 600, 601, 641, 699, 700]):
            batch = batch_of([Pass(PAGES, range(first, end), masks)])
            assert torch.equal(cpu(threads).attend(queries[first:end], cache, batch, heads), whole[first:end])


def test_a_value_too_large_for_the_cache_does_not_reach_earlier_rows():
    heads, batch = Heads(1, 1, 16, 0.25), batch_of([Pass([0], range(16))])
    qkv, cache = qkv_for(heads, 16), poisoned_cache(cpu(1), heads)[0]
    qkv[15, 16:] = 1e9
    cpu(1).rotate_and_store(qkv, None, cache, batch, heads)
    assert cpu(1).attend(queries_of(qkv, heads), cache, batch, heads).isfinite().all()


@pytest.mark.parametrize("option", ["spaced", "keys_as_values"])
def test_other_layouts_of_a_row_and_sinks_match_the_reference(option):
    check, heads = Comparison(cpu()), Heads(6, 2, 40, 0.2, **{option: True})
    batch = batch_of([Pass(PAGES[:20], range(290, 311)), Pass(PAGES[20:], range(3))], padding=2)
    check.rotate_and_store(batch, 64, heads, 20, head_norms=True)
    check.attend(batch, 64, heads, sinks=True)


@pytest.mark.parametrize(("rows", "plain", "latent"), [(1, 128, 512), (70, 6, 20)])
def test_products_by_head_match_the_reference(rows, plain, latent):
    check_latents(Comparison(cpu()), rows, plain, latent)
