"""The commands that only change handles and snapshots, and so need no step."""

from collections.abc import Coroutine, Sequence
from functools import partial
from typing import Any

from tokenloom.v1 import session_pb2
from tokenloom_common.failures import bad_field
from tokenloom_executor.cache.resources import Resource
from tokenloom_executor.sessions.command import Command
from tokenloom_executor.sessions.transaction import HandleTable, require_distinct


def start(command: Command) -> None:
    session, request, info = command.session, command.message.start, command.response.session
    info.CopyFrom(session.shared.describe())
    info.id = session.name
    if (limit := session.pages.pool.limit) is not None:
        info.max_pages = min(info.max_pages, limit)
    if request.near_snapshot:
        describe = partial(session.shared.snapshots.describe, session.tenant, request.near_snapshot)
        info.snapshot.CopyFrom(command.wait_for(partial(describe, "start.near_snapshot")))


def allocate(command: Command) -> None:
    request = command.message.allocate
    table, handles = command.session.table(request.kind, "allocate.kind"), request.handles
    command.changes.require_new(table, handles, "allocate.handles")
    table.pool.require_room(len(handles))
    for handle in handles:
        command.changes.bind(table, handle, table.pool.take())


def free(command: Command) -> None:
    request = command.message.free
    table, _ = _find(command, request, "free")
    require_distinct(request.handles, "free.handles")
    for handle in request.handles:
        command.changes.bind(table, handle, None)


def fork(command: Command) -> None:
    request = command.message.fork
    table, resources = _find(command, request.source, "fork.source")
    if len(request.handles) != len(resources):
        raise bad_field(
            "fork.handles", f"must have {len(resources)} entries like its source, not {len(request.handles)}"
        )
    _share(command, table, request.handles, resources, "fork.handles")
    _keep_checkpoints(resources)


def export_snapshot(command: Command) -> None:
    session, request = command.session, command.message.export_snapshot

    def export() -> Coroutine[Any, None, session_pb2.Snapshot]:
        _, resources = _find(command, request.resources, "export_snapshot.resources")
        require_distinct(request.resources.handles, "export_snapshot.resources.handles")
        _keep_checkpoints(resources)
        return session.shared.snapshots.export(session, command.flow, request, resources, command.origin)

    command.response.snapshot.CopyFrom(command.wait_for(export))


def import_snapshot(command: Command) -> None:
    session, request, field = command.session, command.message.import_snapshot, "import_snapshot.first_handle"
    fetch = partial(session.shared.snapshots.fetch, session, command.flow, request.name)
    # It may have gone between the end of its fetch and this turn.
    while not (snapshot := command.wait_for(partial(fetch, command.envelope.snapshot_id))).resources:
        pass
    handles = range(request.first_handle, request.first_handle + len(snapshot.resources))
    if handles.stop > 1 << 32:
        raise bad_field(field, f"leaves no room below 2^32 for the snapshot's {len(handles)} handles")
    # A session that holds nothing no longer depends on what it imported before.
    if not any(table.resources or table.locks for table in (session.pages, session.embeddings)):
        session.imports.clear()
    _share(command, session.table(snapshot.description.kind, field), handles, snapshot.resources, field)
    session.imports.add(snapshot)
    command.response.snapshot.CopyFrom(snapshot.description)
    command.snapshot_id = snapshot.header.id


def drop_snapshot(command: Command) -> None:
    session, name = command.session, command.message.drop_snapshot.name
    command.wait_for(partial(session.shared.snapshots.drop, session.tenant, name, command.origin))


def _keep_checkpoints(resources: list[Resource]) -> None:
    """Others will go on from the end of these pages, so this side mustn't drop the states there."""
    for resource in resources[-2:]:
        if resource.inputs:
            resource.inputs.keep()


def _find(command: Command, named: session_pb2.Resources, field: str) -> tuple[HandleTable, list[Resource]]:
    table = command.session.table(named.kind, f"{field}.kind")
    return table, command.changes.find(table, named.handles, f"{field}.handles")


def _share(
    command: Command, table: HandleTable, handles: Sequence[int], resources: list[Resource], field: str
) -> None:
    command.changes.require_new(table, handles, field)
    for handle, resource in zip(handles, resources, strict=True):
        command.changes.bind(table, handle, resource)
