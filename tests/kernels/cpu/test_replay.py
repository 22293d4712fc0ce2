import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.cpu_kernels import cpu, ints, noise
from tokenloom_kernels.cpu import CpuKernels, tape
from tokenloom_kernels.interface import Activation, Norm


class Chain:
    """Layers whose intermediate results overlap in their lives, some held only by a view."""

    def __init__(self, kernels, rows):
        self.kernels, self.rows, self.recordings, self.addresses = kernels, rows, 0, set()
        self.weight, self.norm = kernels.pack(noise(512, 128) / 11), Norm(noise(128), None, 1e-5, False)
        self.x, self.result, self.order = noise(rows, 128), torch.zeros(rows, 128), ints(range(rows))

    def work(self):
        kernels = self.kernels
        self.recordings += 1
        residual = kernels.norm(self.x, self.norm)
        for _ in range(20):
            view = kernels.linear(kernels.norm(residual, self.norm), self.weight)[:, :256]
            kernels.linear(residual, self.weight)
            residual = kernels.norm(residual, self.norm, kernels.activate(view, Activation.SILU, gated=True))
            self.addresses |= {view.data_ptr(), residual.data_ptr()}
        kernels.copy_rows(self.result, self.order, residual, self.order)

    def eagerly(self):
        self.work()
        return self.result.clone()

    def replayed(self):
        self.result.zero_()
        self.kernels.replay(self.rows, self, self.work)
        return self.result.clone()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_replay_reads_new_contents_and_gives_the_eager_bits(threads):
    chains = [(Chain(cpu(threads), rows), Chain(cpu(1), rows)) for rows in (1, 7, 70)]
    for seed in range(15):
        for chain, eager in chains:
            eager.x.copy_(chain.x.copy_(noise(chain.rows, 128, seed=seed)))
            assert torch.equal(chain.replayed(), eager.eagerly())
    assert [chain.recordings for chain, _ in chains] == [1, 1, 1]
    assert len(set().union(*(chain.addresses for chain, _ in chains))) <= 8


def test_a_replay_leaves_an_eager_result_alone():
    chain = Chain(cpu(), 7)
    held = cpu().norm(chain.x, chain.norm)
    before = held.clone()
    chain.replayed()
    assert torch.equal(held, before)


def test_a_recording_that_fails_is_forgotten():
    chain = Chain(cpu(), 3)

    def fail():
        chain.work()
        raise MemoryError

    with pytest.raises(MemoryError):
        cpu().replay(3, chain, fail)
    assert not chain.result.any()
    assert torch.equal(chain.eagerly(), chain.replayed())


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + 1,
        lambda x: x.mul_(2),
        lambda x: x.T.contiguous(),
        lambda x: x[0, 0].item(),
        lambda x: x[0].tolist(),
        lambda x: x.numpy(),
    ],
)
def test_a_torch_operation_in_a_recording_is_an_error(operation):
    chain = Chain(cpu(), 3)
    with pytest.raises(RuntimeError, match="can't be recorded"):
        cpu().replay(3, chain, lambda: operation(cpu().norm(chain.x, chain.norm)))


def test_the_tape_used_longest_ago_is_dropped(monkeypatch):
    monkeypatch.setattr(tape, "KEPT_TAPES", 2)
    kernels = CpuKernels(1)
    a, b, c = (Chain(kernels, 1) for _ in range(3))
    for chain in (a, b, a, c, a, b):
        chain.replayed()
    assert (a.recordings, b.recordings, c.recordings) == (1, 2, 1)


def test_callers_on_several_threads_take_turns():
    def agrees(rows):
        chain = Chain(cpu(), rows)
        return all(torch.equal(chain.replayed(), chain.eagerly()) for _ in range(5))

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(agrees, range(1, 7)))


def test_threads_end_with_their_kernel_set():
    before = set(threading.enumerate())
    kernels = CpuKernels(4)
    workers = set(threading.enumerate()) - before
    Chain(kernels, 70).eagerly()
    del kernels
    gc.collect()
    assert [worker.is_alive() for worker in workers] == [False] * 3
