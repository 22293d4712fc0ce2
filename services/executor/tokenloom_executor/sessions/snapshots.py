"""Named resources that outlive their session, and with a store their executor.

An executor holds the snapshots that it exported. With a store, others read a copy when a session imports one,
and every use of a name first asks the store what has become of it. If the store doesn't answer, an executor
goes by what it knows.
"""

import dataclasses
import math
import secrets
import time
from concurrent.futures import Future
from typing import Protocol

from google.rpc import code_pb2

from tokenloom.v1 import session_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_common.field_checks import check_at_most, check_name
from tokenloom_executor.cache.resources import Resource
from tokenloom_executor.engine import Engine
from tokenloom_executor.scheduling.job import Flow
from tokenloom_executor.sessions.snapshot_records import SnapshotHeader
from tokenloom_executor.sessions.snapshot_store import SnapshotStore
from tokenloom_executor.sessions.tasks import result, spawn
from tokenloom_executor.sessions.transaction import HandleTable

DEFAULT_SECONDS = 600
# Snapshots may all share one page, so the quota alone doesn't bound their number.
MAX_FOR_A_TENANT = 1024
# How often an executor asks the store about all of its own snapshots.
RECONCILE_SECONDS = 5.0
# How long a copy from the store waits for another import.
COPY_SECONDS = 2.0

# A tenant, and a name.
Name = tuple[str, str]


class SnapshotUser(Protocol):
    """What snapshots need of a session."""

    tenant: str

    def table(self, kind: session_pb2.ResourceKind, field: str) -> HandleTable: ...


@dataclasses.dataclass(eq=False)
class Snapshot:
    header: SnapshotHeader
    description: session_pb2.Snapshot
    # It owns each entry, until it is released and has none.
    resources: list[Resource]
    # When it goes: one that was exported here expires, and a copy is kept for a while after each import.
    expires: float
    # The parked sessions whose replay would need it, and until when a replay that has begun may.
    keepers: set[object] = dataclasses.field(default_factory=set)
    kept_until: float = 0.0

    @property
    def shared(self) -> bool:
        """Whether a handle has it. Its session can be parked only while the copy stays."""
        first = self.resources[0]
        return first.owners > self.resources.count(first)

    def is_kept(self, now: float) -> bool:
        return bool(self.keepers) or now < self.kept_until

    def release(self) -> None:
        while self.resources:
            self.resources.pop().disown()


class Snapshots:
    def __init__(self, engine: Engine, max_seconds: int, store: SnapshotStore | None) -> None:
        self._engine, self._store = engine, store
        self._max_seconds = max_seconds
        self.held: dict[Name, Snapshot] = {}
        # By tenant and id: those read from the store or kept for a replay, and those that are being read.
        self._copies: dict[tuple[str, bytes], Snapshot] = {}
        self._loading: dict[tuple[str, bytes], Future[None]] = {}
        # What the store has yet to be told about names whose contents it has.
        self._untold: dict[Name, SnapshotHeader] = {}
        # By id, with their expiry: those that the store has lost a part of. An export may take their names.
        self._lost: dict[bytes, float] = {}
        self._next_reconciling = 0.0

    async def describe(self, tenant: str, name: str, field: str) -> session_pb2.Snapshot:
        check_name(name, field)
        return _require_live(await self._look_up((tenant, name)), name, field).describe(name)

    async def fetch(self, user: SnapshotUser, flow: Flow, name: str, snapshot_id: bytes) -> Snapshot:
        """With an id, for a replay: that very snapshot, which the store keeps even after it was dropped."""
        check_name(name, field := "import_snapshot.name")
        key = user.tenant, name
        if not snapshot_id:
            header: SnapshotHeader | None = _require_live(await self._look_up(key), name, field)
        elif here := self._find_here(key, snapshot_id):
            header = here.header
        else:
            header = await self._store.find_id(user.tenant, snapshot_id) if self._store else None
        if header and self._store and not self._find_here(key, header.id):
            copy = user.tenant, header.id
            if copy not in self._loading:
                self._loading[copy] = spawn(self._engine, self._load(self._store, user, flow, name, header))
            try:
                await result(loading := self._loading[copy])
            finally:
                if self._loading.get(copy) is loading:
                    del self._loading[copy]
        if not (header and (snapshot := self._find_here(key, header.id))):
            raise RequestError("SNAPSHOT", f"the snapshot {name!r} is lost", field=field)
        if snapshot is not self.held.get(key):
            snapshot.expires = time.monotonic() + COPY_SECONDS
        return snapshot

    async def export(
        self,
        user: SnapshotUser,
        flow: Flow,
        request: session_pb2.ExportSnapshot,
        resources: list[Resource],
        origin: str,
    ) -> session_pb2.Snapshot:
        """`origin` names the request, which a frontend sends again if it lost the answer."""
        key, kind = (user.tenant, request.name), request.resources.kind
        self._check_export(request, resources)
        # The snapshot's own hold may end while it is being saved.
        for resource in resources:
            resource.own()
        try:
            earlier = await self._look_up(key)
            self._require_free(key, earlier, origin)
            snapshot = self._add(key, request, resources, origin, earlier)
            if self._store:
                pool = user.table(kind, "export_snapshot.resources.kind").pool
                saved = await self._store.save(user.tenant, snapshot.header, resources, pool, flow)
                if saved:
                    await self._check_for_rival(self._store, key, snapshot, earlier)
                if saved and self.held.get(key) is snapshot:
                    snapshot.header = saved
                    await self._tell(self._store, key, saved)
        finally:
            for resource in resources:
                resource.disown()
        return snapshot.description

    async def drop(self, tenant: str, name: str, origin: str) -> None:
        check_name(name, field := "drop_snapshot.name")
        header = await self._look_up(key := (tenant, name))
        if header and header.dropped and header.origin == origin:
            return
        header = _require_live(header, name, field)
        self._retire(key)
        if self._store and header.body_bytes:
            await self._tell(self._store, key, header.model_copy(update={"dropped": True, "origin": origin}))

    def expire(self, now: float) -> None:
        for key in [key for key, snapshot in self.held.items() if snapshot.expires <= now]:
            self._retire(key)
        for copy, snapshot in list(self._copies.items()):
            wanted = snapshot.is_kept(now) or (snapshot.shared and _is_live(snapshot.header))
            if snapshot.expires <= now and not wanted:
                self._copies.pop(copy).release()
        self._lost = {lost: expires for lost, expires in self._lost.items() if time.time() < expires}
        if self._store and self._store.writable and now >= self._next_reconciling:
            self._next_reconciling = math.inf
            spawn(self._engine, self._reconcile(self._store))

    async def _look_up(self, key: Name) -> SnapshotHeader | None:
        """The newest that is known of the name. Frees a snapshot that was dropped or replaced elsewhere."""
        newest = stored = await self._store.find_name(*key) if self._store else None
        own = self.held.get(key)
        for header in filter(None, [self._untold.get(key), own.header if own else None]):
            if newest is None or not newest.supersedes(header):
                newest = header
        if own and newest is not own.header:
            self._retire(key)
        elif own and own.header.body_bytes and stored and own.header.supersedes(stored):
            # The store keeps the last write, which was that of an older export.
            self._untold[key] = own.header
        return newest

    def _retire(self, key: Name) -> None:
        if (snapshot := self.held.pop(key, None)) is None:
            return
        if snapshot.is_kept(time.monotonic()):
            snapshot.expires, self._copies[key[0], snapshot.header.id] = 0.0, snapshot
        else:
            snapshot.release()

    def _require_free(self, key: Name, header: SnapshotHeader | None, origin: str) -> None:
        if header and _is_live(header) and header.origin != origin and header.id not in self._lost:
            raise RequestError("SNAPSHOT", f"there already is a snapshot {key[1]!r}", code_pb2.ALREADY_EXISTS)

    async def _check_for_rival(
        self, store: SnapshotStore, key: Name, snapshot: Snapshot, earlier: SnapshotHeader | None
    ) -> None:
        """Fails an export whose name another executor has taken while its pages were being written."""
        rival = await store.find_name(*key)
        if rival is None or (earlier and not rival.supersedes(earlier)):
            return
        try:
            self._require_free(key, rival, snapshot.header.origin)
        except RequestError:
            if self.held.get(key) is snapshot:
                self._retire(key)
            raise

    def _find_here(self, key: Name, snapshot_id: bytes) -> Snapshot | None:
        own = self.held.get(key)
        return own if own and own.header.id == snapshot_id else self._copies.get((key[0], snapshot_id))

    async def _load(
        self, store: SnapshotStore, user: SnapshotUser, flow: Flow, name: str, header: SnapshotHeader
    ) -> None:
        description = header.describe(name)
        pool = user.table(description.kind, "import_snapshot.name").pool
        if resources := await store.load(user.tenant, header, pool, flow):
            # Its time starts when the fetch goes on, which may be a long step later.
            self._copies[user.tenant, header.id] = Snapshot(header, description, resources, math.inf)
        else:
            self._lost[header.id] = header.expires

    async def _tell(self, store: SnapshotStore, key: Name, header: SnapshotHeader) -> None:
        self._untold[key] = header
        if await store.set_name(*key, header) and self._untold.get(key) is header:
            del self._untold[key]

    async def _reconcile(self, store: SnapshotStore) -> None:
        """Frees the snapshots that were dropped through other executors, and repeats writes that failed."""
        for key in self.held.keys() | self._untold.keys():
            untold = self._untold.get(key)
            newest = await self._look_up(key)
            if untold is None or self._untold.get(key) is not untold:
                continue
            if newest is untold and time.time() < untold.expires:
                await self._tell(store, key, untold)
            else:
                del self._untold[key]
        self._next_reconciling = time.monotonic() + RECONCILE_SECONDS

    def _check_export(self, request: session_pb2.ExportSnapshot, resources: list[Resource]) -> None:
        check_name(request.name, "export_snapshot.name")
        if not request.name:
            raise bad_field("export_snapshot.name", "must not be empty")
        if not resources:
            raise bad_field("export_snapshot.resources.handles", "must not be empty")
        check_at_most(request.ttl_seconds, self._max_seconds, "export_snapshot.ttl_seconds")

    def _add(
        self,
        key: Name,
        request: session_pb2.ExportSnapshot,
        resources: list[Resource],
        origin: str,
        earlier: SnapshotHeader | None,
    ) -> Snapshot:
        self._retire(key)
        if sum(tenant == key[0] for tenant, _ in self.held) >= MAX_FOR_A_TENANT:
            message = f"a tenant can have at most {MAX_FOR_A_TENANT} snapshots"
            raise RequestError("OVERLOADED", message, limit=MAX_FOR_A_TENANT)
        of_pages = request.resources.kind == session_pb2.RESOURCE_KIND_KV_PAGE
        seconds, now = request.ttl_seconds or min(DEFAULT_SECONDS, self._max_seconds), time.time()
        header = SnapshotHeader(
            id=secrets.token_bytes(16),
            origin=origin,
            # Later than the last of its name, even if that one's executor has a clock that is ahead.
            created=max(now, math.nextafter(earlier.created, math.inf)) if earlier else now,
            expires=now + seconds,
            kind="RESOURCE_KIND_KV_PAGE" if of_pages else "RESOURCE_KIND_EMBEDDING",
            count=len(resources),
            last_page_len=resources[-1].leading_slots if of_pages else 0,
        )
        for resource in resources:
            resource.own()
        snapshot = Snapshot(header, header.describe(key[1]), resources.copy(), time.monotonic() + seconds)
        self.held[key] = snapshot
        return snapshot


def _is_live(header: SnapshotHeader) -> bool:
    return not header.dropped and time.time() < header.expires


def _require_live(header: SnapshotHeader | None, name: str, field: str) -> SnapshotHeader:
    if header is None or not _is_live(header):
        raise RequestError("SNAPSHOT", f"{field} is {name!r}, but there is no such snapshot", field=field)
    return header
