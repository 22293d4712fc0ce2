import gc
from dataclasses import fields

import pytest
import torch

from tests.support.host_cuda import host_kernels
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.kernels import MAX_RECORDED_ROWS
from tokenloom_kernels.interface import Activation, Heads, Norm
from tokenloom_kernels.layout import SAMPLE_RESULT
from tokenloom_kernels.synthetic import Draw, Pass, make_batch, make_settings

HEADS = Heads(4, 2, 16, 0.25)
PAGES = 24


class Step:
    """A layer and a draw, on fixed buffers."""

    def __init__(self, kernels, rows):
        check, self.kernels, self.rows, self.runs = Comparison(kernels), kernels, rows, 0
        self.table, self.qkv = kernels.pack(check.random(100, 64)), kernels.pack(check.random(128, 64) / 8)
        self.norm = Norm(check.random(64, dtype=torch.float32), None, 1e-5, False)
        self.cache = check.caches(PAGES, HEADS)[0]
        self.batch = make_batch([Pass(0, 1, [0] * 100)], kernels.device, rows - 1)
        self.settings, self.lists = make_settings([Draw({"logprob_count": 9})] * rows, 100, kernels.device)
        self.results = self.lists.new_zeros(rows, SAMPLE_RESULT.itemsize // 4)

    def load(self, passes):
        batch = make_batch(passes, self.kernels.device, self.rows - sum(one.rows for one in passes))
        for field in fields(batch):
            if isinstance(values := getattr(batch, field.name), torch.Tensor):
                getattr(self.batch, field.name)[: len(values)] = values
        self.batch.tokens.copy_(batch.slots % 100)

    def __call__(self):
        kernels = self.kernels
        self.runs += 1
        qkv = kernels.linear(kernels.norm(kernels.embed(self.table, self.batch.tokens), self.norm), self.qkv)
        kernels.rotate_and_store(qkv, None, self.cache[0], self.batch, HEADS)
        hidden = kernels.attend(qkv[:, :64], self.cache[0], self.batch, HEADS)
        logits = kernels.logits(kernels.activate(hidden, Activation.SILU, False), self.table)
        kernels.sample(logits, self.settings, self.lists, self.results)


@pytest.mark.parametrize("reproducible", [False, True])
def test_replays_on_other_contents_and_in_any_order_equal_eager_runs(gpu, reproducible):
    kernels = CudaKernels(torch.bfloat16, reproducible, gpu)
    steps = {rows: (Step(kernels, rows), Step(kernels, rows)) for rows in (4, 24)}
    for rows, passes in [
        (4, [Pass(0, 4, [0])]),
        (24, [Pass(3, 1, [page]) for page in range(20)]),
        (4, [Pass(300, 1, range(19)), Pass(2, 2, [20], {1: [1, 2, 1]})]),
        (24, [Pass(200, 22, range(14)), Pass(0, 1, [15])]),
    ]:
        recorded, eager = steps[rows]
        recorded.load(passes)
        eager.load(passes)
        kernels.replay(rows, "step", recorded)
        eager()
        assert torch.equal(recorded.results, eager.results)
        assert torch.equal(recorded.cache, eager.cache)
    assert [recorded.runs for recorded, _ in steps.values()] == [2, 2]


def test_a_padding_row_writes_no_slot(kernels):
    step = Step(kernels, 4)
    step.load([Pass(0, 4, [0])])
    kernels.replay(4, "step", step)
    before = step.cache.clone()
    step.load([Pass(5, 1, [1]), Pass(7, 2, [3])])
    kernels.replay(4, "step", step)
    for changed in kernels.by_slot(step.cache != before):
        assert changed[0].flatten(2).any(2).nonzero().tolist() == [[1, 5], [3, 7], [3, 8]]


@pytest.mark.gpu
def test_a_failed_capture_leaves_the_other_graphs_working():
    kernels = CudaKernels(torch.bfloat16, False)
    check, attempts = Comparison(kernels), iter([True, False])
    # Deep and narrow, so that cuBLAS splits it and needs its workspace.
    weight, x = kernels.pack(check.random(256, 65536) / 256), check.random(16, 65536)
    out = torch.zeros_like(x[:, :256])

    def product():
        out.copy_(kernels.linear(x, weight))

    def runs_out_of_memory_in_the_capture():
        product()
        if not next(attempts):
            raise torch.OutOfMemoryError

    kernels.replay(16, "good", product)
    wanted = out.clone()
    with pytest.raises(torch.OutOfMemoryError):
        kernels.replay(16, "bad", runs_out_of_memory_in_the_capture)
    gc.collect()
    torch.cuda.empty_cache()
    out.zero_()
    kernels.replay(16, "good", product)
    assert torch.equal(out, wanted)


def test_large_steps_and_other_keys_are_not_replayed():
    kernels, calls = host_kernels(), []
    for rows, key in [(8, "a"), (8, "a"), (8, "b"), *[(MAX_RECORDED_ROWS + 1, "c")] * 3]:
        kernels.replay(rows, key, lambda key=key: calls.append(key))
    assert "".join(calls) == "aabbccc"


def test_a_few_sizes_serve_every_recorded_step():
    kernels = host_kernels()
    sizes = {rows: kernels.padded(rows) for rows in range(1, MAX_RECORDED_ROWS + 1)}
    assert all(rows <= size == sizes[size] < rows + max(32, rows / 8) for rows, size in sizes.items())
    assert len(set(sizes.values())) == 43
