"""SessionService."""

import asyncio

from tokenloom.internal.failures import RequestError
from tokenloom.v1 import session_pb2, session_pb2_grpc
from tokenloom_frontend.catalog import Catalog, ServedModel
from tokenloom_frontend.executors.peer import Peer
from tokenloom_frontend.jobs.session import Session
from tokenloom_frontend.rpc.call import Call, Context
from tokenloom_frontend.rpc.gate import Gate


class SessionService(session_pb2_grpc.SessionServiceServicer):
    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        self._catalog = catalog
        self._gate = gate

    async def Open(self, requests: object, context: Context) -> None:
        async with self._gate.admit(context, "Open") as call:
            # It says where the session must live.
            first = await self._read_first(call)
            if first is None:
                return
            model = self._catalog.find(first.start.model)
            if first.HasField("start"):
                first.start.ClearField("model")
            link = (await _choose(model, call.tenant, first.start.near_snapshot)).bulk
            assert link.welcome is not None
            await Session(call, link, link.welcome.session_limits.max_in_flight).run(first)

    async def _read_first(self, call: Call) -> session_pb2.OpenRequest | None:
        """No executor knows of the session yet, so none would end it for being idle."""
        welcomes = [model.pool.welcome for model in self._catalog if model.pool.welcome]
        if not welcomes:
            raise RequestError("NOT_READY", "no executor has been ready yet")
        seconds = max(welcome.session_limits.idle_timeout_seconds for welcome in welcomes)
        try:
            async with asyncio.timeout(seconds):
                first: session_pb2.OpenRequest | None = await call.read()
        except TimeoutError:
            raise RequestError("IDLE", f"the session sent no request in {seconds} s") from None
        return first


async def _choose(model: ServedModel, tenant: str, snapshot: str) -> Peer:
    """If no executor holds the snapshot, the chosen one says so in its answer to Start."""
    holders = {
        answer.stats.address
        for answer in (await model.stats() if snapshot else ())
        for held, owner in zip(answer.stats.snapshots, answer.snapshot_tenants, strict=True)
        if (held.name, owner) == (snapshot, tenant)
    }
    ready = [peer for peer in model.pool.ready if peer.ready]
    if not ready:
        raise model.not_ready()
    return min(ready, key=lambda peer: (peer.address not in holders, peer.load))
