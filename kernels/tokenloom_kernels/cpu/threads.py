"""The threads that play a tape: a list of operations, each cut into tasks that any thread may claim.

A thread claims a task only when it can start at once, and whoever ends an operation's last task opens the
next. So no thread waits for another to arrive: one that the system has put aside is simply not missed.
"""

import math
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import types

from ..cgroups import cpu_quota
from .build import build
from .emit import I8, I32, I64, VOID, Value, builder, call, unit
from .native import Longs, compiled, emitted, operation

# A tape's entry is these 64-bit fields, then its job. An entry with no tasks ends the tape.
FUNCTION, TASKS, LENGTH, JOB = range(4)
# The counters that the threads share. Tickets count tasks, and are never reset.
CLAIMED, OPENED, FINISHED, ENTRY, SLEEPERS, WAKE_READER, WAKE_WRITER, SPARE = range(8)

# Idle turns before a thread offers its core to others, and before a worker sleeps: in a step, and after one.
SPINS = 200
PATIENCE = SPINS + 400
LINGER = SPINS


@emitted(types.int64)
def _load(word: Value) -> Value:
    return Value(builder().load_atomic(word.ir, "acquire", 8))


@emitted()
def _publish(word: Value, value: Value) -> None:
    builder().store_atomic(value.ir, word.ir, "release", 8)


@emitted(types.int64)
def _add(word: Value, amount: Value) -> Any:
    return Value(builder().atomic_rmw("add", word.ir, amount.ir, "acq_rel")) + amount


@emitted(types.boolean)
def _replace(word: Value, old: Value, new: Value) -> Value:
    return Value(builder().extract_value(builder().cmpxchg(word.ir, old.ir, new.ir, "acq_rel", "acquire"), 1))


@emitted(types.CPointer(types.int64))
def _at(address: Value) -> Value:
    return address.cast("inttoptr", I64.as_pointer())


@emitted()
def _run(entry: Value, task: Value, thread: Value) -> None:
    function = entry[FUNCTION].cast("inttoptr", ir.FunctionType(VOID, [entry.type, I64, I64]).as_pointer())
    builder().call(function.ir, [(entry + JOB).ir, task.ir, thread.ir])


@emitted()
def _pause() -> None:
    if unit().has("sse2"):
        call("llvm.x86.sse2.pause", VOID)


@emitted()
def _yield_core() -> None:
    call("sched_yield", I32)


@emitted(types.int64)
def _sleep(state: Value) -> Value:
    return call("read", I64, state[WAKE_READER].cast("trunc", I32), (state + SPARE).to(I8), Value(I64(1)))


@emitted()
def _wake_one(state: Value) -> None:
    call("write", I64, state[WAKE_WRITER].cast("trunc", I32), (state + SPARE).to(I8), Value(I64(1)))


@compiled
def _open(state: Longs, address: int, thread: int) -> None:
    """Offers the tasks of the entry at `address`. Lone tasks aren't worth offering."""
    while _at(address)[TASKS] == 1:
        _run(_at(address), 0, thread)
        address += _at(address)[LENGTH]
    tasks = _at(address)[TASKS]
    if tasks == 0:
        _publish(state + ENTRY, 0)
        return
    _publish(state + ENTRY, address)
    _publish(state + OPENED, state[OPENED] + tasks)
    sleepers = _load(state + SLEEPERS)
    if sleepers and _replace(state + SLEEPERS, sleepers, 0):
        for _ in range(sleepers):
            _wake_one(state)


@compiled
def _take_turn(state: Longs, thread: int, idle: int) -> int:
    """Runs a task if there is one, and returns the count of idle turns since the last."""
    ticket = _load(state + CLAIMED)
    opened = _load(state + OPENED)
    if ticket >= opened:
        if idle < SPINS:
            _pause()
        else:
            _yield_core()
        return idle + 1
    if _replace(state + CLAIMED, ticket, ticket + 1):
        # The entry can't change while one of its tasks is unfinished.
        address = _load(state + ENTRY)
        entry = _at(address)
        following = address + entry[LENGTH]
        _run(entry, ticket - opened + entry[TASKS], thread)
        if _add(state + FINISHED, 1) == opened:
            _open(state, following, thread)
    return 0


@operation
def _play(state: Longs, tape: int, thread: int) -> None:
    _publish(state + ENTRY, tape)
    _open(state, tape, thread)
    idle = 0
    while _load(state + ENTRY):
        idle = _take_turn(state, thread, idle)


@operation
def _work(state: Longs, _: int, thread: int) -> None:
    """Sleeps on a pipe, so that waking needs no GIL. Ends when the pipe is closed."""
    while True:
        _add(state + SLEEPERS, 1)
        if _sleep(state) == 0:
            return
        idle = 0
        while idle < (PATIENCE if _load(state + ENTRY) else LINGER):
            idle = _take_turn(state, thread, idle)


class Threads:
    """The caller of `play` is one of the `count`. One caller at a time."""

    def __init__(self, count: int) -> None:
        words = np.zeros(16, np.int64)
        state = words[-words.ctypes.data % 64 // 8 :][:8]
        state[[WAKE_READER, WAKE_WRITER]] = os.pipe()
        self._state = np.ctypeslib.as_ctypes(state)
        self._play: Callable[..., None] = build()[_play].ctypes
        worker_thread = partial(threading.Thread, target=build()[_work].ctypes, daemon=True)
        workers = [worker_thread(args=(self._state, 0, n), name=f"kernels-{n}") for n in range(1, count)]
        for worker in workers:
            worker.start()
        weakref.finalize(self, _stop, state, workers)

    def play(self, tape: npt.NDArray[np.int64]) -> None:
        self._play(self._state, tape.ctypes.data, 0)


def _stop(state: npt.NDArray[np.int64], workers: list[threading.Thread]) -> None:
    writer, state[WAKE_WRITER] = state[WAKE_WRITER], -1
    os.close(writer)
    for worker in workers:
        worker.join()
    os.close(state[WAKE_READER])


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container's CPU quota is smaller."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))
