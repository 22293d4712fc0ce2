import math
import mmap
import random
from dataclasses import replace

import pytest
import torch

from tests.support.cases import mostly_large
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.attention import HEAD_SIZES, LATENT_SIZES, plan_attention
from tokenloom_kernels.cuda.launcher import Launcher
from tokenloom_kernels.interface import Heads
from tokenloom_kernels.synthetic import Pass, make_batch, scattered_passes

HEADS = Heads(4, 2, 64, 0.125)


def attend(check, passes, pages, heads=HEADS, padding=0):
    check.attend(make_batch(passes, check.kernels.device, padding), pages, heads)


@pytest.mark.parametrize("size", mostly_large(HEAD_SIZES, 128, 512))
def test_a_ragged_batch_matches_the_reference(gpu, size):
    check = Comparison(CudaKernels(torch.bfloat16, False, gpu))
    passes, pages = scattered_passes([(200, 1), (0, 1), (50, 47), (63, 2), (0, 12), (127, 9)])
    attend(check, passes, pages, Heads(6, 2, size, size**-0.5), padding=7)


@pytest.mark.parametrize(("queries", "keys"), [(3, 3), (7, 1), (40, 1)])
def test_any_grouping_of_heads(check, queries, keys):
    attend(check, *scattered_passes([(70, 1), (9, 20), (3, 1)]), Heads(queries, keys, 16, 0.25), padding=2)


@pytest.mark.parametrize("seed", mostly_large(range(6), 0, 1))
def test_random_batches_with_windows_and_masks(gpu, seed):
    chance = random.Random(seed)
    lengths = [(chance.randrange(300), chance.choice([1, 1, 3, 16, 17, 70])) for _ in range(4)]
    passes, pages = scattered_passes(lengths)

    def runs(slots):
        cuts = [0, *sorted(chance.choices(range(slots + 1), k=chance.choice([1, 2, 5, 90]))), slots]
        return torch.tensor(cuts).diff().tolist()

    passes = [
        replace(p, masks={row: runs(p.cached + row + 1) for row in range(0, p.rows, 2)}) for p in passes
    ]
    heads = replace(HEADS, window=chance.choice([None, 1, 8, 64, 100]))
    attend(
        Comparison(CudaKernels(torch.float16, seed % 2 == 0, gpu)), passes, pages, heads, chance.randrange(9)
    )


def test_more_passes_than_blocks(check):
    passes, pages = scattered_passes([(pass_ % 20, 1) for pass_ in range(560)] + [(0, 17)] * 30)
    attend(check, passes, pages, Heads(2, 1, 16, 0.25))


@pytest.mark.parametrize("rows", [1, 30])
def test_a_long_context_is_split_and_whole_parts_may_be_hidden(gpu, check, rows):
    (one,), pages = scattered_passes([(700, rows)])
    sinks_and_window = replace(one, masks={0: [4, 690, 7]})
    batch = make_batch([sinks_and_window], gpu.device)
    plans = plan_attention(Launcher(gpu, torch.bfloat16), batch, HEADS, split=True)
    assert sum(int(plan.task_count) for plan in plans) >= 4
    check.attend(batch, pages, HEADS)
    attend(check, [replace(one, masks={0: [0, 701]})], pages)


@pytest.mark.parametrize(("cached", "rows", "parts"), [(4400, 1, 69), (1100, 3, 18), (2100, 9, 33)])
def test_one_stream_with_one_kv_head_is_split_as_finely_as_the_gpu_has_room_for(gpu, cached, rows, parts):
    gpu.processors, heads = 20, Heads(5, 1, 16, 0.25)
    passes, pages = scattered_passes([(cached, rows)])
    batch = make_batch(passes, gpu.device)
    plans = plan_attention(Launcher(gpu, torch.bfloat16), batch, heads, split=True)
    assert sum(int(plan.task_count) for plan in plans) == parts
    Comparison(CudaKernels(torch.bfloat16, False, gpu)).attend(batch, pages, heads, sinks=True)


@pytest.mark.parametrize("group", [4, 32, 33, 130])
def test_a_decoding_batch_needs_one_block_shape(gpu, check, group):
    (passes, pages), heads = (
        scattered_passes([(cached, 1) for cached in (0, 150, 9) * 3]),
        Heads(group, 1, 16, 1),
    )
    batch = replace(make_batch(passes, gpu.device, padding=3), decoding=True)
    assert len(plan_attention(Launcher(gpu, torch.bfloat16), batch, heads, split=True)) == 1
    check.attend(batch, pages, heads)


@pytest.mark.parametrize("rows", [1, 30])
def test_scores_far_below_zero_are_not_taken_for_masked(check, rows):
    passes, pages = scattered_passes([(200, rows)])
    batch = make_batch(passes, check.kernels.device)
    caches = check.caches(pages, HEADS)
    for cache in caches:
        check.kernels.by_slot(cache)[0].fill_(-128)
    queries = torch.full_like(check.random(rows, 256), 128)
    wanted = check.reference.attend(queries.float(), caches[1][0], batch, HEADS)
    check.expect("attend", check.kernels.attend(queries, caches[0][0], batch, HEADS), wanted)


def store_and_attend(kernels, cache, qkv, passes, heads=HEADS):
    batch, qkv = make_batch(passes, kernels.device), qkv.clone()
    kernels.rotate_and_store(qkv, None, cache, batch, heads)
    return kernels.attend(qkv[:, : heads.queries * heads.size], cache, batch, heads)


def test_nan_in_unwritten_slots_changes_nothing(check, kernels):
    passes, pages = scattered_passes([(0, 5), (0, 83)])
    qkv, cache = check.random(88, 512), kernels.new_cache(1, pages, HEADS)[0]
    clean, dirty = (store_and_attend(kernels, cache.fill_(value), qkv, passes) for value in (0, math.nan))
    assert torch.equal(clean, dirty)


def test_pages_beyond_two_to_the_31_elements(check, kernels):
    page = kernels.new_cache(1, 1, HEADS)[0, 0]
    pages = 2**32 // page.numel() + 4
    if kernels.device.type == "cuda":
        cache = kernels.new_cache(1, pages, HEADS)[0]
    else:
        # Only the pages that are touched take memory. The last flag is Linux's MAP_NORESERVE.
        memory = mmap.mmap(-1, pages * page.nbytes, mmap.MAP_PRIVATE | 0x4000)
        cache = torch.frombuffer(memory, dtype=page.dtype).view(pages, *page.shape)
    qkv, far = check.random(20, 512), [pages - 1, pages // 2 + 1]
    high = store_and_attend(kernels, cache, qkv, [Pass(0, 20, far)])
    assert cache[far[0]].any()
    assert torch.equal(high, store_and_attend(kernels, cache, qkv, [Pass(0, 20, [0, 1])]))
    kernels.copy_pages(cache[None], torch.tensor([pages - 2]), torch.tensor(far[:1]))
    assert torch.equal(cache[pages - 2], cache[0])


@pytest.mark.parametrize("window", [None, 70])
def test_reproducible_rows_have_the_same_bits_under_any_chunking_and_company(gpu, dtype, window):
    kernels, heads = CudaKernels(dtype, True, gpu), replace(HEADS, window=window)
    random_rows = Comparison(kernels).random
    qkv, other = random_rows(200, 512), random_rows(23, 512)
    cache, pages = kernels.new_cache(1, 15, heads)[0], list(range(2, 15))
    whole = store_and_attend(kernels, cache, qkv, [Pass(0, 200, pages)], heads)
    for first, end in [(0, 3), (3, 130), (130, 131), (131, 140), (199, 200)]:
        passes = [Pass(0, 23, [0, 1]), Pass(first, end - first, pages)]
        chunk = store_and_attend(kernels, cache, torch.cat([other, qkv[first:end]]), passes, heads)
        assert torch.equal(chunk[23:], whole[first:end])


def test_another_head_size_is_refused_when_the_cache_is_made(kernels):
    with pytest.raises(ValueError, match=r"head sizes .* not 80"):
        kernels.new_cache(1, 1, replace(HEADS, size=80))


@pytest.mark.parametrize("option", ["spaced", "keys_as_values"])
def test_other_layouts_of_a_row_and_sinks_match_the_reference(check, option):
    heads, (passes, pages) = replace(HEADS, **{option: True}), scattered_passes([(400, 1), (5, 21)])
    batch = make_batch(passes, check.kernels.device, padding=2)
    check.rotate_and_store(batch, pages, heads, 32, head_norms=True)
    check.attend(batch, pages, heads, sinks=True)


@pytest.mark.parametrize(("width", "rank"), mostly_large(LATENT_SIZES, (16, 32)))
def test_latent_attention_matches_the_reference(check, width, rank):
    heads, (passes, pages) = (
        Heads(5, 1, width + rank, 0.1, latent=rank),
        scattered_passes([(150, 1), (30, 9)]),
    )
    batch = make_batch(passes, check.kernels.device, padding=1)
    check.rotate_and_store(batch, pages, heads, width, head_norms=False)
    check.attend(batch, pages, heads)
