"""Attention and sampling alone, beside their peers. Each pair must agree before either is timed."""

from dataclasses import replace

import torch
from torch.nn import functional

from benchmarks.gpu.rig import BYTES_PER_SECOND
from tokenloom_kernels.cuda.prefill_tuning import tune_prefill
from tokenloom_kernels.interface import Heads, LongPass
from tokenloom_kernels.layout import PAGE_SIZE, SAMPLE_RESULT
from tokenloom_kernels.synthetic import Draw, make_batch, make_settings, scattered_passes

TOP_P = 0.9


class Attention:
    """Decode or causal prefill, on shuffled pages. `run` is a step's work: one plan, then the layers."""

    def __init__(self, rig, phase, fp8_cache=False):
        self.rig, self.kernels, self.decode = rig, rig.kernels(fp8_cache=fp8_cache), phase == "decode"
        self.heads = heads = Heads(*rig.size((32, 4, 128, 128**-0.5), (4, 2, 16, 0.25)))
        self.sequences, self.context = rig.size((64 if self.decode else 32, 4096), (2, 48))
        # A real model's number for decode, where a plan for each layer would be a fair part of the time.
        self.layers = rig.size(32, 2) if self.decode else 1
        self.rows = 1 if self.decode else self.context
        passes, pages = scattered_passes([(self.context - self.rows, self.rows)] * self.sequences)
        self.pages = torch.tensor([one.pages for one in passes], dtype=torch.int32, device=rig.device)
        self.batch = replace(make_batch(passes, rig.device), decoding=self.decode)
        self.cache = self.kernels.new_cache(1, pages, heads)[0]
        self.cache.copy_(rig.random(*self.cache.shape))
        self.queries = rig.random(self.sequences * self.rows, heads.queries, heads.size)

    def attend(self):
        return self.kernels.attend(self.queries.flatten(1), self.cache, self.batch, self.heads)

    def run(self):
        def step():
            for _ in range(self.layers):
                self.attend()

        self.kernels.replay(len(self.queries), "attention", step)

    def figure(self, work, layers=1):
        seconds = self.rig.seconds(work, 320 // layers if self.decode else 10) / layers
        if self.decode:
            return 100 * self.cache.nbytes / seconds / BYTES_PER_SECOND
        # Two products, of two operations an element, over half the square.
        return 2 * self.queries.numel() * self.context / seconds / 1e12

    def expect(self, theirs):
        ours = self.attend().view(theirs.shape)
        error = float((ours - theirs).float().norm() / theirs.float().norm())
        assert error < 0.01, f"our attention and the peer's differ by {error:.1%}"


def attention(rig, phase):
    work = Attention(rig, phase)
    by_head = work.cache[work.pages].permute(2, 0, 3, 1, 4)
    keys, values = by_head.reshape(2, work.sequences, work.heads.keys, work.context, work.heads.size)
    queries = work.queries.unflatten(0, (work.sequences, -1)).transpose(1, 2)

    def peer():
        return functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=not work.decode, enable_gqa=True
        )

    work.expect(peer().transpose(1, 2))
    figures = {phase: work.figure(work.run, work.layers), f"{phase} sdpa": work.figure(peer)}
    if work.decode:
        narrow = Attention(rig, phase, fp8_cache=True)
        return figures | {"decode fp8": narrow.figure(narrow.run, narrow.layers)}
    # As an executor serves it: through cuDNN if the tuner finds that faster.
    tune_prefill(work.kernels, work.heads)
    passes = [LongPass(n * work.rows, 0, work.rows) for n in range(work.sequences)]
    work.batch = replace(work.batch, long_passes=passes)
    work.expect(peer().transpose(1, 2))
    return figures | {"prefill paged": figures["prefill"], "prefill": work.figure(work.attend)}


def flashinfer_attention(rig, phase):
    import flashinfer

    work = Attention(rig, phase)
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=rig.device)
    bounds = torch.arange(work.sequences + 1, dtype=torch.int32, device=rig.device)
    table = (bounds * work.pages.shape[1], work.pages.flatten(), torch.full_like(bounds[1:], PAGE_SIZE))
    shape = (work.heads.queries, work.heads.keys, work.heads.size, PAGE_SIZE)
    if work.decode:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
        wrapper.plan(*table, *shape, q_data_type=torch.bfloat16)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
        wrapper.plan(bounds * work.rows, *table, *shape, causal=True, q_data_type=torch.bfloat16)
    cache = work.cache.unflatten(-1, (PAGE_SIZE, -1))
    work.expect(wrapper.run(work.queries, cache))
    return {f"{phase} flashinfer": work.figure(lambda: wrapper.run(work.queries, cache))}


class Sampling:
    def __init__(self, rig):
        rows, vocabulary = rig.size((256, 128256), (2, 500))
        self.kernels = rig.kernels()
        self.logits = 3 * rig.random(rows, vocabulary, dtype=torch.float32)
        self.settings, self.lists = make_settings([Draw({"top_p": TOP_P})] * rows, vocabulary, rig.device)
        self.results = self.lists.new_zeros(rows, SAMPLE_RESULT.itemsize // 4)

    def run(self):
        self.kernels.sample(self.logits, self.settings, self.lists, self.results)


def sampling(rig):
    work = Sampling(rig)

    def peer():
        shares, ids = work.logits.softmax(-1).sort(descending=True)
        return ids.gather(1, shares.masked_fill(shares.cumsum(-1) - shares >= TOP_P, 0).multinomial(1))

    work.run()
    drawn = work.logits.gather(1, work.results[:, :1].long())
    ahead = (work.logits.softmax(-1) * (work.logits > drawn)).sum(-1)
    assert ahead.max() < TOP_P + 1e-4, "a token from outside the nucleus was drawn"
    ours, theirs = (1e6 * rig.seconds(each, 50) for each in (work.run, peer))
    return {"sampling": theirs / ours, "sampling time": ours, "sampling torch": theirs}
