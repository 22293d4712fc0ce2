"""Writes snapshots to the store and reads them back. A fault or a damaged record is a miss."""

import time
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import structlog
from pydantic import BaseModel, ValidationError

from tokenloom_common.failures import RequestError
from tokenloom_executor.cache.resources import Resource, ResourcePool
from tokenloom_executor.cache.tiers.client import StoreClient
from tokenloom_executor.scheduling.job import Flow, Job
from tokenloom_executor.scheduling.plan import ReadStates, StepOutput, WriteStates
from tokenloom_executor.scheduling.scheduler import Scheduler
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.sessions.snapshot_records import (
    MOST_BODY_BYTES,
    MOST_HEADER_BYTES,
    SnapshotBody,
    SnapshotHeader,
    StoredResource,
    record_key,
)
from tokenloom_executor.sessions.stored_pages import Keyed, StoredPages
from tokenloom_executor.sessions.tasks import result

Vectors = npt.NDArray[np.float32]
Parsed = TypeVar("Parsed", bound=BaseModel)
log = structlog.get_logger()


class SnapshotStore:
    def __init__(
        self, client: StoreClient, pages: StoredPages, scheduler: Scheduler, max_seconds: int
    ) -> None:
        self._client, self._pages, self._scheduler = client, pages, scheduler
        self._max_seconds = max_seconds

    @property
    def writable(self) -> bool:
        return self._client.writable

    async def find_name(self, tenant: str, name: str) -> SnapshotHeader | None:
        return await self._get(SnapshotHeader, record_key(tenant, "name", name), MOST_HEADER_BYTES)

    async def find_id(self, tenant: str, snapshot_id: bytes) -> SnapshotHeader | None:
        return await self._get(SnapshotHeader, record_key(tenant, "id", snapshot_id.hex()), MOST_HEADER_BYTES)

    async def set_name(self, tenant: str, name: str, header: SnapshotHeader) -> bool:
        """It outlasts any older snapshot of the name, which the executor that made it may still hold."""
        key = record_key(tenant, "name", name)
        return bool(await result(self._client.put(key, header.to_bytes(), self._max_seconds)))

    async def save(
        self, tenant: str, header: SnapshotHeader, resources: list[Resource], pool: ResourcePool, flow: Flow
    ) -> SnapshotHeader | None:
        """The header goes last, so none that can be found lacks a part. Returns it, as it was stored."""
        seconds = header.expires - time.time()
        places = {resource: index for index, resource in enumerate(dict.fromkeys(resources))}
        distinct, vectors, states = list(places), dict[Resource, bytes](), []
        if header.kind == "RESOURCE_KIND_KV_PAGE":
            if not await self._pages.save(_keyed(header, distinct), seconds):
                return None
            states = await self._pages.save_states(header.id, distinct, seconds)
        elif written := [resource for resource in distinct if resource.written]:
            if (output := await self._transfer(flow, ReadStates(list(map(pool.state_of, written))))) is None:
                return None
            vectors = {resource: row.tobytes() for resource, row in zip(written, output, strict=True)}
        body = SnapshotBody(
            resources=[StoredResource.of(resource, vectors.get(resource, b"")) for resource in distinct],
            order=[places[resource] for resource in resources],
            states=states,
        ).to_bytes()
        if len(body) > MOST_BODY_BYTES:
            return None
        header = header.model_copy(update={"body_bytes": len(body)})
        for part, data in (("body", body), ("id", header.to_bytes())):
            if not await result(self._client.put(record_key(tenant, part, header.id.hex()), data, seconds)):
                return None
        return header

    async def load(
        self, tenant: str, header: SnapshotHeader, pool: ResourcePool, flow: Flow
    ) -> list[Resource] | None:
        """The caller owns each entry once. Raises RequestError if there is no room."""
        body = await self._get(SnapshotBody, record_key(tenant, "body", header.id.hex()), header.body_bytes)
        if body is None or not body.fits(header, self._scheduler.limits):
            return None
        pool.require_room(len(body.resources))
        distinct = [pool.take() for _ in body.resources]
        for resource in (resources := [distinct[index] for index in body.order]):
            resource.own()
        loaded = False
        try:
            for resource, stored in zip(distinct, body.resources, strict=True):
                stored.fill(resource)
            loaded = await self._fill(header, body, distinct, pool, flow)
        finally:
            for resource in [] if loaded else resources:
                resource.disown()
        return resources if loaded else None

    async def _fill(
        self,
        header: SnapshotHeader,
        body: SnapshotBody,
        distinct: list[Resource],
        pool: ResourcePool,
        flow: Flow,
    ) -> bool:
        if header.kind == "RESOURCE_KIND_KV_PAGE":
            if loaded := await self._pages.load(_keyed(header, distinct)):
                await self._pages.load_states(header.id, body.states)
            return loaded
        if not (targets := [pool.state_of(resource) for resource in distinct if resource.written]):
            return True
        values = np.frombuffer(bytearray().join(each.vector for each in body.resources), np.float32)
        return await self._transfer(flow, WriteStates(targets, values.reshape(len(targets), -1))) is not None

    async def _transfer(self, flow: Flow, transfer: ReadStates | WriteStates) -> Vectors | None:
        self._scheduler.add(job := _TransferJob(self._scheduler, flow, transfer), admitted=True)
        return await result(job.outcome)

    async def _get(self, model: type[Parsed], key: bytes, most_bytes: int) -> Parsed | None:
        data = await result(self._client.get(key, most_bytes))
        try:
            return model.model_validate_json(data) if data else None
        except ValidationError:
            log.warning("a stored snapshot can't be read, and counts as missing")
            return None


def _keyed(header: SnapshotHeader, pages: list[Resource]) -> list[Keyed]:
    return [(header.id + b"page %d" % index, page) for index, page in enumerate(pages) if page.written]


class _TransferJob(Job[int]):
    """Embeddings are among the runner's hidden states, which only a step can reach."""

    def __init__(self, scheduler: Scheduler, flow: Flow, transfer: ReadStates | WriteStates) -> None:
        super().__init__(flow)
        self._scheduler, self._transfer = scheduler, transfer
        self._planned = False
        self._vectors: Vectors | None = None
        # What was read or written, or None if its step failed. Set once no step touches the states.
        self.outcome: Future[Vectors | None] = Future()

    @property
    def prefilling(self) -> bool:
        return False

    def plan(self, step: Step) -> int | None:
        transfer = self._transfer
        states = transfer.states if isinstance(transfer, ReadStates) else transfer.targets
        if self._planned or not step.reserve_transfer(len(states)):
            return None
        self._planned = True
        if isinstance(transfer, ReadStates):
            return step.add_read(transfer)
        step.add_edit(transfer)
        return 0

    def retire(self, output: StepOutput, part: int) -> None:
        transfer = self._transfer
        values = output.reads[part] if isinstance(transfer, ReadStates) else transfer.values
        self._vectors = np.array(values, np.float32)
        self._scheduler.remove(self)

    def rewind(self) -> None:
        self._planned = False

    def fail(self, error: RequestError) -> None:
        self._scheduler.remove(self)

    def close(self) -> None:
        self.outcome.set_result(self._vectors)
