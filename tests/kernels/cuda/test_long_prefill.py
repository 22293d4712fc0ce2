"""Long prompts through cuDNN. On the host, torch's CPU attention stands in for it, and tiles are small."""

from dataclasses import replace

import pytest
import torch

from tests.support.host_cuda import host_kernels
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels, long_prefill
from tokenloom_kernels.cuda.kernels import MAX_RECORDED_ROWS
from tokenloom_kernels.cuda.prefill_tuning import tune_prefill
from tokenloom_kernels.cuda.program import read_source
from tokenloom_kernels.cuda.tuner import Tuner
from tokenloom_kernels.interface import Heads, LongPass
from tokenloom_kernels.synthetic import make_batch, scattered_passes

HEADS, TILE = Heads(4, 2, 64, 0.1), 32


def tuned(kernels, heads=HEADS, seconds=(2, 1)):
    """`seconds` are for our kernel and for cuDNN."""
    times = iter(seconds)
    kernels.prefill_tile, kernels.tuner = TILE, Tuner(kernels.reproducible, lambda _: next(times))
    tune_prefill(kernels, heads)
    return kernels


def batch_of(lengths, device):
    passes, pages = scattered_passes(lengths)
    batch = make_batch(passes, device, padding=3)
    starts = batch.pass_starts.tolist()
    return replace(batch, long_passes=[LongPass(starts[n], *each) for n, each in enumerate(lengths)]), pages


@pytest.fixture
def calls(monkeypatch):
    """The shapes and strides that cuDNN is given."""
    seen, attend = [], torch.ops.aten._scaled_dot_product_cudnn_attention

    def watched(*arguments, **settings):
        seen.append((*((each.shape, each.stride()) for each in arguments[:3]), settings["is_causal"]))
        return attend(*arguments, **settings)

    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_cudnn_attention", watched)
    return seen


@pytest.mark.parametrize(("fp8", "spaced", "sinks"), [(False, False, False), (True, True, True)])
def test_tiles_and_the_rows_around_them_match_the_reference(gpu, calls, fp8, spaced, sinks):
    heads = replace(HEADS, spaced=spaced)
    check = Comparison(tuned(CudaKernels(torch.bfloat16, False, gpu, fp8), heads))
    calls.clear()
    check.attend(*batch_of([(9, 1), (0, 64), (20, 150), (11 * TILE, 33), (5, 40)], gpu.device), heads, sinks)
    assert sum(causal for *_, causal in calls) == 2 + 4 + 1


def test_cudnn_gets_no_shape_that_was_not_checked_at_the_start(calls):
    kernels = tuned(host_kernels())
    at_start, check = set(calls), Comparison(kernels)
    batch, pages = batch_of([(3, 70), (15 * TILE, 35)], kernels.device)
    queries = check.random(len(batch.slots), HEADS.columns)[:, : HEADS.query_columns]
    calls.clear()
    kernels.attend(queries, check.caches(pages, HEADS)[0][0], batch, HEADS)
    assert set(calls) == at_start and len(at_start) == 1 + len(long_prefill.RUNS)


def test_our_kernel_reads_no_keys_for_cudnns_rows(monkeypatch):
    kernels = tuned(host_kernels())
    monkeypatch.setattr(long_prefill, "attend", lambda *_: None)
    check, (batch, pages) = Comparison(kernels), batch_of([(0, 5 * TILE)], kernels.device)
    queries = check.random(len(batch.slots), HEADS.query_columns)
    assert not kernels.attend(queries, check.caches(pages, HEADS)[0][0], batch, HEADS).any()


@pytest.mark.parametrize("cause", ["slower", "wrong", "reproducible", "window", "recorded", "nothing"])
def test_what_keeps_cudnn_out(calls, cause):
    join = read_source("attention_join.cu").replace("* LOG2_E", "* 9" if cause == "wrong" else "* LOG2_E")
    heads = replace(HEADS, window=50 if cause == "window" else None)
    kernels = host_kernels(reproducible=cause == "reproducible", edits={"attention_join.cu": join})
    check = Comparison(tuned(kernels, heads, (1, 2) if cause == "slower" else (2, 1)))
    batch, pages = batch_of([(0, 70)], kernels.device)
    queries, cache = check.random(73, heads.query_columns), check.caches(pages, heads)[0][0]
    calls.clear()
    rows = MAX_RECORDED_ROWS + (cause != "recorded")
    kernels.replay(rows, "step", lambda: kernels.attend(queries, cache, batch, heads))
    assert bool(calls) == (cause == "nothing")
