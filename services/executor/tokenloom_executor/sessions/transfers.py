"""The commands that move data without running the model."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tokenloom.v1 import session_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_executor.cache.resources import Resource, pool_slots
from tokenloom_executor.scheduling.plan import CopySlots, Edit, ReadStates, StepOutput, WriteStates
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.sessions.command import Command, CommandJob, OnRetire
from tokenloom_executor.sessions.transaction import bounded, require_distinct, unsupported, unwritten
from tokenloom_kernels.layout import PAGE_SIZE

# The response must fit in the 4 MiB that gRPC's clients take by default.
MAX_READ_VALUES = 1_000_000


def copy_slots(command: Command) -> None:
    request, table, changes = command.message.copy_slots, command.session.pages, command.changes
    sources = changes.find(table, request.source_pages, "copy_slots.source_pages")
    changes.find(table, request.target_pages, "copy_slots.target_pages")
    _check_copy(command, request)
    slots = [divmod(slot, PAGE_SIZE) for slot in request.source_slots]
    for page, offset in slots:
        if not sources[page].written >> offset & 1:
            raise unwritten("copy_slots.source_slots", f"slot {page * PAGE_SIZE + offset}")

    if command.session.shared.scheduler.cache.states:
        _require_no_move(command, request, sources)
        return

    places = [divmod(request.target_start + index, PAGE_SIZE) for index in range(len(slots))]
    filled: dict[int, int] = defaultdict(int)
    for page, offset in places:
        filled[page] |= 1 << offset
    targets = {page: changes.write(table, request.target_pages[page], bits) for page, bits in filled.items()}
    changes.use([*sources, *targets.values()])
    if slots:
        to = pool_slots([(targets[page], offset) for page, offset in places])
        origin = pool_slots([(sources[page], offset) for page, offset in slots])
        groups = enumerate(zip(to, origin, strict=True))
        _EditJob(command, [CopySlots(group, *both, request.position_shift) for group, both in groups]).start()


def write_embeddings(command: Command) -> None:
    request, size = command.message.write_embeddings, command.session.shared.scheduler.limits.hidden_size
    field, count = "write_embeddings.vectors", len(request.handles)
    if len(request.vectors) != count:
        raise bad_field(field, f"must have {count} entries, one a handle, not {len(request.vectors)}")
    states = overwrite_embeddings(command, request.handles, "write_embeddings.handles")
    for vector in request.vectors:
        if len(vector.values) != size:
            raise bad_field(field, f"must each have hidden_size values, {size}, not {len(vector.values)}")
    values = np.array([vector.values[:] for vector in request.vectors], np.float32)
    if not np.isfinite(values).all():
        raise bad_field(field, "must hold only finite numbers")
    if states:
        _EditJob(command, [WriteStates(states, values)]).start()


def read_embeddings(command: Command) -> None:
    request, field = command.message.read_embeddings, "read_embeddings.handles"
    if request.kind != session_pb2.RESOURCE_KIND_EMBEDDING:
        raise bad_field("read_embeddings.kind", "must be RESOURCE_KIND_EMBEDDING")
    most = MAX_READ_VALUES // command.session.shared.scheduler.limits.hidden_size
    if states := written_embeddings(command, bounded(request.handles, most, field), field):
        _ReadJob(command, ReadStates(states)).start()


def written_embeddings(command: Command, handles: Sequence[int], field: str) -> list[int]:
    """Returns their states."""
    resources = command.changes.find(command.session.embeddings, handles, field)
    for handle, resource in zip(handles, resources, strict=True):
        if not resource.written:
            raise unwritten(field, f"embedding {handle}")
    command.changes.use(resources)
    return list(map(command.session.embeddings.pool.state_of, resources))


def overwrite_embeddings(command: Command, handles: Sequence[int], field: str) -> list[int]:
    """Returns their states."""
    table, changes = command.session.embeddings, command.changes
    changes.find(table, handles, field)
    require_distinct(handles, field)
    resources = [changes.write(table, handle, 1, in_place=False) for handle in handles]
    changes.use(resources)
    return list(map(command.session.embeddings.pool.state_of, resources))


def _check_copy(command: Command, request: session_pb2.CopySlots) -> None:
    runner, count = command.session.shared.engine.runner, len(request.source_slots)
    length, shift = runner.limits.context_length, request.position_shift
    require_distinct(request.target_pages, "copy_slots.target_pages")
    slots = bounded(request.source_slots, length, "copy_slots.source_slots")
    if (last := max(slots, default=-1)) >= (room := len(request.source_pages) * PAGE_SIZE):
        raise bad_field("copy_slots.source_slots", f"holds slot {last}, but source_pages have {room} slots")
    if (end := request.target_start + count) > (room := len(request.target_pages) * PAGE_SIZE):
        raise bad_field(
            "copy_slots.target_start", f"makes the run end at {end}, but target_pages have {room} slots"
        )
    if shift and not runner.facts.rotary:
        raise bad_field("copy_slots.position_shift", "must be 0, since the model's positions aren't rotary")
    if abs(shift) >= length:
        raise bad_field("copy_slots.position_shift", f"must be within the context of {length}, not {shift}")


def _require_no_move(command: Command, request: session_pb2.CopySlots, sources: list[Resource]) -> None:
    targets = command.changes.find(command.session.pages, request.target_pages, "copy_slots.target_pages")
    for target, source in enumerate(request.source_slots, request.target_start):
        same_page = targets[target // PAGE_SIZE] is sources[source // PAGE_SIZE]
        if request.position_shift or not same_page or (target - source) % PAGE_SIZE:
            raise unsupported("copy_slots", "moves slots")


class _EditJob(CommandJob):
    def __init__(self, command: Command, edits: Sequence[Edit]) -> None:
        super().__init__(command)
        self._edits = edits

    def add_work(self, step: Step) -> OnRetire | None:
        if not step.reserve_transfer(len(self._edits[0].targets)):
            return None
        self.final_step = step
        if self.ran and self.command.changes.destructive:
            return self._give_up
        self.add_copies(step)
        for edit in self._edits:
            step.add_edit(edit)
        return lambda _: None

    def _give_up(self, _: StepOutput) -> None:
        raise RequestError("MODEL_FAILED", "a step failed while slots were being moved within their pages")


class _ReadJob(CommandJob):
    def __init__(self, command: Command, read: ReadStates) -> None:
        super().__init__(command)
        self._read = read

    def add_work(self, step: Step) -> OnRetire | None:
        if not step.reserve_transfer(len(self._read.states)):
            return None
        index, self.final_step = step.add_read(self._read), step

        def receive(step_output: StepOutput) -> None:
            for values in step_output.reads[index].tolist():
                self.command.response.embeddings.add(values=values)

        return receive
