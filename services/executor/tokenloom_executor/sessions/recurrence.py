"""A session's pass on a recurrent model.

A client may go back to any slot, and a state can't. So pages remember their inputs, and a pass that finds no
state at its first slot first runs those again, from the nearest checkpoint. A pass never writes the state
that it reads, so forks can share it and a lost step can be planned again.
"""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from tokenloom.v1 import common_pb2
from tokenloom_executor.cache.inputs import PageInputs, SlotInput
from tokenloom_executor.cache.manager import BlockTables
from tokenloom_executor.cache.recurrent import Recurrence, StatePool, page_ends, tail_start
from tokenloom_executor.cache.resources import Resource
from tokenloom_executor.cache.specs import pages_for
from tokenloom_executor.scheduling.plan import ReadStates, StepOutput, WriteStates
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.sessions.command import Command, OnRetire
from tokenloom_executor.sessions.leases import SharedLease
from tokenloom_executor.sessions.passes import PassRows
from tokenloom_executor.sessions.transaction import NotYet, unsupported
from tokenloom_kernels.layout import PAGE_SIZE


class SavedState(NamedTuple):
    length: int
    state: int


class PassStates:
    """A state is published as soon as it is planned. It is withdrawn if its step is lost."""

    def __init__(self, pool: StatePool, command: Command, rows: PassRows, pages: list[Resource]) -> None:
        self._pool, self._rows, self._leases = pool, rows, command.session.shared.leases
        self._first, self._end = rows.first_slot, rows.first_slot + len(rows.tokens)
        self._scratch = [] if pages else [PageInputs(pool) for _ in range(pages_for(self._end))]
        self._pages = [page.inputs for page in pages if page.inputs] or self._scratch
        self._check()
        self._adapter = None
        if command.message.forward.adapter.name:
            # A part of the request would keep all of it alive.
            self._adapter = common_pb2.Adapter.FromString(command.message.forward.adapter.SerializeToString())
        # How many rows it had to replay when it started.
        self.behind = self._first - self._nearest(self._first).length
        self._recorded = False
        # The states that each of its steps in flight writes, and any that it reads.
        self._holds: deque[tuple[list[int], list[int]]] = deque()
        # The adapter of the rows that are being replayed.
        self._lease: tuple[common_pb2.Adapter, SharedLease] | None = None

    def source(self, step: Step, slot: int) -> SavedState | None:
        """The nearest checkpoint at or before `slot`. None if the pass must wait for a later step."""
        pool, found = self._pool, self._nearest(slot)
        needed = 1 + (found.length > 0 and not pool.holders(found.state))
        return found if pool.available >= needed and not step.writes(found.state) else None

    def replay(self, step: Step, source: SavedState, end: int, tables: BlockTables) -> OnRetire | None:
        """Runs the inputs from `source` towards slot `end` again, as far as they have one adapter."""
        adapter = self._input(source.length).adapter

        def is_ready(each: SlotInput) -> bool:
            return each.adapter == adapter and (each.token is not None or each.vector is not None)

        inputs = list(takewhile(is_ready, map(self._input, range(source.length, end))))
        if not inputs or (slot := self._adapter_slot(adapter)) is None:
            return None
        first = step.add_pass([each.token or 0 for each in inputs], source.length, tables, slot)
        for state, each in enumerate(inputs, first):
            step.set_replayed(state)
            if each.vector is not None:
                # The row's own hidden state is free until the pass has run.
                step.add_edit(WriteStates([state], each.vector[None]))
                step.set_input(state, state)
        self._advance(step, source, source.length + len(inputs))
        return lambda _: self._release_oldest()

    def run(self, step: Step, source: SavedState, end: int) -> OnRetire:
        """Follows the pass of the command's own rows from `source` up to slot `end`."""
        if not self._recorded:
            self._record()
        self._advance(step, source, end)
        rows, planned = self._rows, range(source.length - self._first, end - self._first)
        embedded = [row for row in rows.states if row in planned]
        read = step.add_read(ReadStates([rows.states[row] for row in embedded])) if embedded else 0
        # By the time that the step retires, a later pass may have put other inputs in these slots.
        awaiting = [
            (self._input(self._first + row), each) for row, each in rows.sampled.items() if row in planned
        ]
        vectors = [self._input(self._first + row) for row in embedded]
        passed = list(self._passed_checkpoints()) if end == self._end else []

        def receive(output: StepOutput) -> None:
            self._release_oldest()
            for each, sample in awaiting:
                each.token = sample.token
            for number, each in enumerate(vectors):
                each.vector = np.array(output.reads[read][number], np.float32)
            for each in passed:
                if not each.kept:
                    self._pool.forget_key(each.serial)

        return receive

    def rewind(self) -> None:
        while self._holds:
            self._pool.forget(self._holds[0][0])
            self._release_oldest()

    def close(self) -> None:
        self.rewind()
        self._drop_lease()
        for page in self._scratch:
            page.clear()

    def _release_oldest(self) -> None:
        written, read = self._holds.popleft()
        self._pool.release(written + read)

    def _check(self) -> None:
        if any(len(mask) > 1 for mask in self._rows.masks):
            raise unsupported("forward.mask", "hides slots")
        if self._rows.positions not in ([], list(range(self._first, self._end))):
            raise unsupported("forward.positions", "aren't the rows' slots")
        for slot in range(0, self._first, PAGE_SIZE):
            if self._input(slot).previous != (self._input(slot - 1).serial if slot else 0):
                raise unsupported("forward.kv_pages", f"has a page at slot {slot} that followed other rows")

    def _input(self, slot: int) -> SlotInput:
        found = self._pages[slot // PAGE_SIZE].slots[slot % PAGE_SIZE]
        assert found is not None
        return found

    def _nearest(self, slot: int) -> SavedState:
        for length in range(slot, 0, -1):
            if (state := self._pool.find(self._input(length - 1).serial)) is not None:
                return SavedState(length, state)
        return SavedState(0, self._pool.empty_state)

    def _record(self) -> None:
        """Waits until the rows are planned, since a request that fails before that must change nothing."""
        rows, previous = self._rows, self._input(self._first - 1).serial if self._first else 0
        for row, token in enumerate(rows.tokens):
            new = SlotInput(
                previous, None if row in rows.states or row in rows.sampled else token, self._adapter
            )
            page, offset = divmod(self._first + row, PAGE_SIZE)
            self._pages[page].put(offset, [new])
            previous = new.serial
        if len(rows.tokens) > 1:
            # A client that rolls an answer back runs its prompt's last row again.
            self._input(self._end - 2).kept = True
        self._recorded = True

    def _advance(self, step: Step, source: SavedState, end: int) -> None:
        pool, start, tail = self._pool, source.length, tail_start(self._end)
        if held := [source.state] if start else []:
            pool.share(source.state)
        targets = {end: pool.take()}
        wanted = [length for length in page_ends(start, end) if length >= tail or pool.is_spaced(length)]
        for length in reversed([*wanted, self._end - 1]):
            if start < length < end and length not in targets and pool.spare:
                targets[length] = pool.take()
        for length, state in targets.items():
            pool.publish(self._input(length - 1).serial, state)
        self._holds.append(([*targets.values()], held))
        step.add_recurrence(Recurrence.of(source.state, start, targets))

    def _passed_checkpoints(self) -> Iterable[SlotInput]:
        """Those that were only for going a few rows back. Left to age, they would push all others out."""
        lengths = [
            *page_ends(max(0, tail_start(self._first) - 1), min(tail_start(self._end) - 1, self._first))
        ]
        if self._first > 1 and (self._first - 1) % PAGE_SIZE:
            lengths.append(self._first - 1)
        return (self._input(length - 1) for length in lengths if not self._pool.is_spaced(length))

    def _adapter_slot(self, adapter: common_pb2.Adapter | None) -> int | None:
        """None until it has loaded. Raises RequestError if it can't be."""
        if adapter is None:
            return 0
        if self._lease is None or self._lease[0] != adapter:
            if self._holds:
                return None
            self._drop_lease()
            self._lease = adapter, self._leases.take(adapter)
        try:
            return self._lease[1].slot()
        except NotYet:
            return None

    def _drop_lease(self) -> None:
        if self._lease is not None:
            self._lease[1].users -= 1
        self._lease = None
