"""Named resources that outlive their session."""

import secrets
import time
from dataclasses import dataclass, field

from google.rpc import code_pb2

from tokenloom.v1 import session_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_common.field_checks import check_at_most, check_name
from tokenloom_executor.cache.resources import Resource

DEFAULT_SECONDS = 600
# Snapshots may all share one page, so the quota alone doesn't bound their number.
MAX_FOR_A_TENANT = 1024


@dataclass(frozen=True)
class Snapshot:
    description: session_pb2.Snapshot
    resources: list[Resource]
    expires: float
    # Tells it from any other that ever has its name.
    id: bytes = field(default_factory=lambda: secrets.token_bytes(16))


class Snapshots:
    def __init__(self, max_seconds: int) -> None:
        self._max_seconds = max_seconds
        # By tenant and name.
        self.held: dict[tuple[str, str], Snapshot] = {}

    def find(self, tenant: str, name: str, field: str) -> Snapshot:
        check_name(name, field)
        if (snapshot := self.held.get((tenant, name))) is None:
            raise RequestError(
                "SNAPSHOT", f"{field} is {name!r}, and this executor has no such snapshot", field=field
            )
        return snapshot

    def add(self, tenant: str, request: session_pb2.ExportSnapshot, resources: list[Resource]) -> Snapshot:
        name, kind = request.name, request.resources.kind
        check_name(name, "export_snapshot.name")
        if not name:
            raise bad_field("export_snapshot.name", "must not be empty")
        if not resources:
            raise bad_field("export_snapshot.resources.handles", "must not be empty")
        check_at_most(request.ttl_seconds, self._max_seconds, "export_snapshot.ttl_seconds")
        if (tenant, name) in self.held:
            raise RequestError("SNAPSHOT", f"there already is a snapshot {name!r}", code_pb2.ALREADY_EXISTS)
        if sum(owner == tenant for owner, _ in self.held) >= MAX_FOR_A_TENANT:
            message = f"a tenant can have at most {MAX_FOR_A_TENANT} snapshots"
            raise RequestError("OVERLOADED", message, limit=MAX_FOR_A_TENANT)

        description = session_pb2.Snapshot(name=name, kind=kind, count=len(resources))
        if kind == session_pb2.RESOURCE_KIND_KV_PAGE:
            description.last_page_len = resources[-1].leading_slots
        seconds = request.ttl_seconds or min(DEFAULT_SECONDS, self._max_seconds)
        snapshot = self.held[tenant, name] = Snapshot(description, resources, time.monotonic() + seconds)
        for resource in resources:
            resource.own()
        return snapshot

    def drop(self, tenant: str, name: str) -> None:
        for resource in self.held.pop((tenant, name)).resources:
            resource.disown()

    def expire(self, now: float) -> None:
        for key in [key for key, snapshot in self.held.items() if snapshot.expires <= now]:
            self.drop(*key)
