"""The commands that only change handles and snapshots, and so need no step."""

from collections.abc import Sequence

from tokenloom.internal.failures import bad_field
from tokenloom.v1 import session_pb2
from tokenloom_executor.sessions.cells import Cell
from tokenloom_executor.sessions.command import Command
from tokenloom_executor.sessions.transaction import Table, require_distinct


def start(command: Command) -> None:
    session, request, info = command.session, command.message.start, command.response.session
    info.CopyFrom(session.registry.describe())
    info.id = session.name
    if request.near_snapshot:
        found = session.registry.snapshots.find(session.tenant, request.near_snapshot, "start.near_snapshot")
        info.snapshot.CopyFrom(found.description)


def allocate(command: Command) -> None:
    request = command.message.allocate
    table, handles = command.session.table(request.kind, "allocate.kind"), request.handles
    command.changes.require_new(table, handles, "allocate.handles")
    table.store.require_room(len(handles))
    for handle in handles:
        command.changes.bind(table, handle, table.store.take())


def free(command: Command) -> None:
    request = command.message.free
    table, _ = _find(command, request, "free")
    require_distinct(request.handles, "free.handles")
    for handle in request.handles:
        command.changes.bind(table, handle, None)


def fork(command: Command) -> None:
    request = command.message.fork
    table, cells = _find(command, request.source, "fork.source")
    if len(request.handles) != len(cells):
        raise bad_field(
            "fork.handles", f"must have {len(cells)} entries like its source, not {len(request.handles)}"
        )
    _share(command, table, request.handles, cells, "fork.handles")


def export_snapshot(command: Command) -> None:
    session, request = command.session, command.message.export_snapshot
    _, cells = _find(command, request.resources, "export_snapshot.resources")
    require_distinct(request.resources.handles, "export_snapshot.resources.handles")
    snapshot = session.registry.snapshots.add(session.tenant, request, cells)
    command.response.snapshot.CopyFrom(snapshot.description)


def import_snapshot(command: Command) -> None:
    session, request, field = command.session, command.message.import_snapshot, "import_snapshot.first_handle"
    snapshot = session.registry.snapshots.find(session.tenant, request.name, "import_snapshot.name")
    handles = range(request.first_handle, request.first_handle + len(snapshot.cells))
    if handles.stop > 1 << 32:
        raise bad_field(field, f"leaves no room below 2^32 for the snapshot's {len(handles)} handles")
    _share(command, session.table(snapshot.description.kind, field), handles, snapshot.cells, field)
    command.response.snapshot.CopyFrom(snapshot.description)


def drop_snapshot(command: Command) -> None:
    session, name = command.session, command.message.drop_snapshot.name
    session.registry.snapshots.find(session.tenant, name, "drop_snapshot.name")
    session.registry.snapshots.drop(session.tenant, name)


def _find(command: Command, resources: session_pb2.Resources, field: str) -> tuple[Table, list[Cell]]:
    table = command.session.table(resources.kind, f"{field}.kind")
    return table, command.changes.find(table, resources.handles, f"{field}.handles")


def _share(command: Command, table: Table, handles: Sequence[int], cells: list[Cell], field: str) -> None:
    command.changes.require_new(table, handles, field)
    for handle, cell in zip(handles, cells, strict=True):
        command.changes.bind(table, handle, cell)
