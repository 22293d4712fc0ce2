"""A snapshot as the store holds it, in JSON. Its pages and recurrent states are records of their own."""

import json
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from tokenloom.v1 import common_pb2, session_pb2
from tokenloom_executor.cache.inputs import SlotInput
from tokenloom_executor.cache.resources import Resource
from tokenloom_executor.scheduling.plan import Limits
from tokenloom_executor.sessions.transaction import MAX_HANDLES
from tokenloom_kernels.layout import PAGE_SIZE

MOST_HEADER_BYTES = 4096
MOST_BODY_BYTES = 256 << 20
_Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class _JsonRecord(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    def to_bytes(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()


class SnapshotHeader(_JsonRecord):
    """Is stored under the snapshot's name, where the newest wins, and under its id, for replays."""

    id: bytes
    # The session and request that exported it, or that dropped it.
    origin: str
    dropped: bool = False
    # In Unix seconds.
    created: float
    expires: float
    kind: Literal["RESOURCE_KIND_KV_PAGE", "RESOURCE_KIND_EMBEDDING"]
    count: int = Field(ge=1, le=MAX_HANDLES)
    last_page_len: int = Field(ge=0, le=PAGE_SIZE)
    body_bytes: int = Field(default=0, ge=0, le=MOST_BODY_BYTES)

    def describe(self, name: str) -> session_pb2.Snapshot:
        return session_pb2.Snapshot(
            name=name, kind=self.kind, count=self.count, last_page_len=self.last_page_len
        )

    def supersedes(self, other: Self) -> bool:
        return (self.created, self.dropped) > (other.created, other.dropped)


class StoredRow(_JsonRecord):
    """A SlotInput."""

    serial: _Count
    previous: _Count
    token: _Count | None = None
    vector: bytes = b""
    adapter: bytes = b""


class StoredResource(_JsonRecord):
    written: int = Field(ge=0, lt=1 << PAGE_SIZE)
    # Of a recurrent model's page: one for each written slot.
    rows: list[StoredRow] = []
    # Of an embedding.
    vector: bytes = b""

    @classmethod
    def of(cls, resource: Resource, vector: bytes) -> Self:
        rows = [
            StoredRow(
                serial=row.serial,
                previous=row.previous,
                token=row.token,
                vector=b"" if row.vector is None else row.vector.tobytes(),
                adapter=row.adapter.SerializeToString() if row.adapter else b"",
            )
            for slot, row in enumerate(resource.inputs.slots if resource.inputs else ())
            if row and resource.written >> slot & 1
        ]
        return cls(written=resource.written, rows=rows, vector=vector)

    def fill(self, resource: Resource) -> None:
        resource.written = self.written
        slots = [slot for slot in range(PAGE_SIZE) if self.written >> slot & 1]
        for slot, row in zip(slots, self.rows, strict=False):
            assert resource.inputs
            adapter = common_pb2.Adapter.FromString(row.adapter) if row.adapter else None
            restored = SlotInput(row.previous, row.token, adapter)
            restored.serial, restored.kept = row.serial, True
            restored.vector = np.frombuffer(row.vector, np.float32).copy() if row.vector else None
            resource.inputs.put(slot, [restored])


class SnapshotBody(_JsonRecord):
    # Each once, since a snapshot's handles may be forks of each other. `order` has an index for each handle.
    resources: Sequence[StoredResource]
    order: list[_Count]
    # The rows whose recurrent states were stored.
    states: list[_Count] = []

    def fits(self, header: SnapshotHeader, limits: Limits) -> bool:
        """Whether a step could use it without reading out of bounds, or waiting for ever."""
        if len(self.order) != header.count or set(self.order) != set(range(len(self.resources))):
            return False
        vector_bytes = 4 * limits.hidden_size
        if header.kind == "RESOURCE_KIND_EMBEDDING":
            return all(not r.rows and len(r.vector) == r.written * vector_bytes for r in self.resources)
        return all(
            len(page.rows) == (page.written.bit_count() if limits.recurrent else 0)
            and all(
                len(row.vector) == vector_bytes if row.token is None else row.token < limits.vocab_size
                for row in page.rows
            )
            for page in self.resources
        )


def record_key(tenant: str, *parts: str | int) -> bytes:
    return json.dumps(["snapshot", tenant, *parts]).encode()
