"""The commands that move data without running the model."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tokenloom.internal.failures import RequestError, bad_field
from tokenloom.v1 import session_pb2
from tokenloom_executor.scheduling.plan import CopySlots, Edit, Limits, Outcome, ReadStates, WriteStates
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.sessions.cells import Cell
from tokenloom_executor.sessions.command import Command, DeviceJob, Receiver
from tokenloom_executor.sessions.transaction import bounded, require_distinct, unwritten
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

    places = [divmod(request.target_start + index, PAGE_SIZE) for index in range(len(slots))]
    filled: dict[int, int] = defaultdict(int)
    for page, offset in places:
        filled[page] |= 1 << offset
    targets = {page: changes.write(table, request.target_pages[page], bits) for page, bits in filled.items()}
    changes.use([*sources, *targets.values()])
    if slots:
        edit = CopySlots(
            [targets[page].index * PAGE_SIZE + offset for page, offset in places],
            [sources[page].index * PAGE_SIZE + offset for page, offset in slots],
            request.position_shift,
        )
        _EditJob(command, edit).start()


def write_embeddings(command: Command) -> None:
    request, size = command.message.write_embeddings, command.session.scheduler.limits.hidden_size
    field, count = "write_embeddings.vectors", len(request.handles)
    if len(request.vectors) != count:
        raise bad_field(
            field, f"must have one entry for each of the {count} handles, not {len(request.vectors)}"
        )
    cells = overwrite_embeddings(command, request.handles, "write_embeddings.handles")
    for vector in request.vectors:
        if len(vector.values) != size:
            raise bad_field(field, f"must each have hidden_size values, {size}, not {len(vector.values)}")
    values = np.array([vector.values[:] for vector in request.vectors], np.float32)
    if not np.isfinite(values).all():
        raise bad_field(field, "must hold only finite numbers")
    if cells:
        _EditJob(command, WriteStates([cell.index for cell in cells], values)).start()


def read_embeddings(command: Command) -> None:
    request, field = command.message.read_embeddings, "read_embeddings.handles"
    if request.kind != session_pb2.RESOURCE_KIND_EMBEDDING:
        raise bad_field("read_embeddings.kind", "must be RESOURCE_KIND_EMBEDDING")
    most = MAX_READ_VALUES // command.session.scheduler.limits.hidden_size
    if cells := written_embeddings(command, bounded(request.handles, most, field), field):
        _ReadJob(command, ReadStates([cell.index for cell in cells])).start()


def written_embeddings(command: Command, handles: Sequence[int], field: str) -> list[Cell]:
    cells = command.changes.find(command.session.embeddings, handles, field)
    for handle, cell in zip(handles, cells, strict=True):
        if not cell.written:
            raise unwritten(field, f"embedding {handle}")
    command.changes.use(cells)
    return cells


def overwrite_embeddings(command: Command, handles: Sequence[int], field: str) -> list[Cell]:
    table, changes = command.session.embeddings, command.changes
    changes.find(table, handles, field)
    require_distinct(handles, field)
    cells = [changes.write(table, handle, 1, in_place=False) for handle in handles]
    changes.use(cells)
    return cells


def _check_copy(command: Command, request: session_pb2.CopySlots) -> None:
    runner, count = command.session.registry.engine.runner, len(request.source_slots)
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
        raise bad_field(
            "copy_slots.position_shift", f"must be within the context length, {length}, not {shift}"
        )


def _take_room(step: Step, limits: Limits, vectors: int) -> bool:
    """Transfers have no rows, so they pay in words, or any number of them could join one step."""
    words = min(vectors * limits.hidden_size, limits.words // 4)
    if step.words_left - words < limits.words // 2:
        return False
    step.words_left -= words
    return True


class _EditJob(DeviceJob):
    def __init__(self, command: Command, edit: Edit) -> None:
        super().__init__(command)
        self._edit = edit

    def add_work(self, step: Step) -> Receiver | None:
        if not _take_room(step, self.scheduler.limits, len(self._edit.targets)):
            return None
        if self.ran and self.command.changes.destructive:
            self.final_step = step.number
            return self._give_up
        self.add_copies(step)
        step.plan.edits.append(self._edit)
        self.final_step = step.number
        return lambda _: None

    def _give_up(self, _: Outcome) -> None:
        raise RequestError("MODEL_FAILED", "a step failed while slots were being moved within their pages")


class _ReadJob(DeviceJob):
    def __init__(self, command: Command, read: ReadStates) -> None:
        super().__init__(command)
        self._read = read

    def add_work(self, step: Step) -> Receiver | None:
        if not _take_room(step, self.scheduler.limits, len(self._read.states)):
            return None
        index, self.final_step = len(step.plan.reads), step.number
        step.plan.reads.append(self._read)

        def receive(outcome: Outcome) -> None:
            for values in outcome.reads[index].tolist():
                self.command.response.embeddings.add(values=values)

        return receive
