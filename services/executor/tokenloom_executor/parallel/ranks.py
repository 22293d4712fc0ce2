"""Starts the ranks, or joins those that torchrun started. Run as a module, it is one follower."""

import atexit
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn, TypeVar

import psutil
import structlog
import torch

from tokenloom_common.children import attach_to_parent, start_child
from tokenloom_common.failures import StartupError
from tokenloom_common.logs import configure_logs
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor import assembly
from tokenloom_executor.parallel.group import RankGroup
from tokenloom_executor.parallel.runner import ShardRunner
from tokenloom_executor.running.sizing import choose_limits
from tokenloom_executor.running.warm_up import warm_up
from tokenloom_executor.weights.sharding import Shard
from tokenloom_kernels.cpu.threads import usable_cores

# A follower's status after a StartupError, which rank 0 meets or hears of too, and reports once.
REFUSED = 2

T = TypeVar("T")
log = structlog.get_logger()


def lead(settings: ExecutorSettings) -> ShardRunner:
    _check(settings)
    if "RANK" in os.environ:
        runner = _join(settings, 0, "env://")
    else:
        # NCCL goes on reading the file, so it stays until the process exits.
        folder = tempfile.mkdtemp(prefix="tokenloom-ranks-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        rendezvous = str(Path(folder, "ranks"))
        _start_followers(settings, rendezvous)
        runner = _join(settings, 0, rendezvous)
    runner.leading = True
    return runner


def follow(settings: ExecutorSettings, rank: int, rendezvous: str = "env://") -> NoReturn:
    # Only rank 0 has files to reload, but the signal may be sent to every rank.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _check(settings)
    runner = _join(settings, rank, rendezvous)
    # Rank 0 drains, and needs every rank until it has.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    try:
        runner.follow()
    except Exception:
        log.exception("a step failed", rank=rank)
        # An orderly exit can hang in NCCL, and the other ranks would not hear of it.
        os._exit(1)


def _check(settings: ExecutorSettings) -> None:
    ranks = settings.tensor_parallel
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE") != str(ranks):
        raise StartupError(f"--tensor-parallel is {ranks}, but WORLD_SIZE is {os.environ.get('WORLD_SIZE')}")
    if settings.adapter_dir is not None:
        raise StartupError("--adapter-dir can't be combined with --tensor-parallel: adapters aren't sharded")
    if settings.speculate not in (None, "ngram"):
        raise StartupError("a draft model can't be combined with --tensor-parallel; --speculate ngram can")


def _start_followers(settings: ExecutorSettings, rendezvous: str) -> None:
    if assembly.uses_cuda(settings) and (ranks := settings.tensor_parallel) > torch.cuda.device_count():
        raise StartupError(f"--tensor-parallel {ranks} exceeds the {torch.cuda.device_count()} GPUs here")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if psutil.MACOS else "lo")
    for rank in range(1, settings.tensor_parallel):
        follower = start_child(__name__, f"rank-{rank}", [asdict(settings), rank, rendezvous])
        threading.Thread(target=_exit_with_follower, args=[rank, *follower], daemon=True).start()


def _join(settings: ExecutorSettings, rank: int, rendezvous: str) -> ShardRunner:
    ranks = settings.tensor_parallel
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if assembly.uses_cuda(settings):
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)))
    threads = settings.threads or max(1, usable_cores() // neighbours)
    kernels = assembly.choose_kernels(replace(settings, threads=threads))
    group = RankGroup(rank, ranks, rendezvous, kernels)
    shard = Shard(rank, ranks, group.all_reduce)
    model = _together(group, lambda: assembly.load_checked(settings, kernels, shard))
    group.watch()
    try:
        own_limits = choose_limits(settings, model)
    except StartupError as error:
        # Sizing runs a step, in the middle of which the others may be waiting. Only an exit reaches them.
        log.error(str(error), rank=rank)
        os._exit(1)
    limits = min(group.gather(own_limits), key=lambda each: each.pages)
    runner = ShardRunner(model, limits, group)
    warm_up(runner)
    return runner


def _together(group: RankGroup, stage: Callable[[], T]) -> T:
    """Every rank hears of a refusal, so that rank 0 can give the cause and not just a lost connection."""
    try:
        result = stage()
    except StartupError as error:
        group.gather(str(error))
        raise
    if refusal := next(filter(None, group.gather("")), None):
        raise StartupError(refusal)
    return result


def _exit_with_follower(rank: int, process: subprocess.Popen[bytes], lifeline: object) -> None:
    """Covers the time before the group watches itself. The follower lives as long as `lifeline` is held."""
    if process.wait() not in (0, REFUSED):
        log.error("a rank is gone", rank=rank)
        os._exit(1)


if __name__ == "__main__":
    _, (fields, own_rank, meeting_place) = attach_to_parent()
    configure_logs("executor", ExecutorSettings(**fields))
    try:
        follow(ExecutorSettings(**fields), own_rank, meeting_place)
    except StartupError:
        os._exit(REFUSED)
