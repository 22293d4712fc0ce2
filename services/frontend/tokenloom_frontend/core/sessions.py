"""The call of SessionService."""

import asyncio
from functools import partial

from tokenloom.v1 import inference_pb2, session_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import MAX_NAME_LENGTH
from tokenloom_frontend.core.call import Caller, Writer
from tokenloom_frontend.core.catalog import Catalog, ServedModel
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.core.jobs.session import Reader, SessionRelay
from tokenloom_frontend.core.replay.log import LogBudget
from tokenloom_frontend.executors.peer import Peer


class SessionCalls:
    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        self._catalog = catalog
        self._gate = gate
        self._logs = LogBudget()

    async def open(self, reader: Reader, caller: Caller, writer: Writer) -> None:
        with self._gate.admit(caller, "Open") as call:
            call.account.check_tokens()
            # The first request says which executor the session must live on.
            if (request := await self._read_first(reader)) is None:
                return
            model = self._catalog.find(request.start.model)
            model.require(inference_pb2.CAPABILITY_SESSIONS)
            if request.HasField("start"):
                request.start.ClearField("model")
            peer = await _choose(model, call.account.name, request.start.near_snapshot[: MAX_NAME_LENGTH + 1])
            facts = call.facts
            facts.model, facts.executor, facts.fingerprint = (
                model.name,
                peer.address,
                peer.identity.fingerprint,
            )
            first = [request]
            del request
            relay = SessionRelay(call, model, peer, self._logs)
            await relay.run(first, partial(self._read_next, reader, caller), writer)

    async def _read_next(self, reader: Reader, caller: Caller) -> session_pb2.OpenRequest | None:
        """A session can last for ever, so it must not outlive its token."""
        request = await reader()
        if request is not None and self._gate.access.identify(caller.authorization) is not caller.account:
            raise RequestError("BAD_TOKEN", "the session's token is now another tenant's")
        return request

    async def _read_first(self, reader: Reader) -> session_pb2.OpenRequest | None:
        """No executor knows of the session yet, so none would end it for being idle."""
        welcomes = [model.pool.welcome for model in self._catalog if model.pool.welcome]
        if not welcomes:
            raise RequestError("NOT_READY", "no executor has been ready yet")
        seconds = max(welcome.session_limits.idle_timeout_seconds for welcome in welcomes)
        try:
            async with asyncio.timeout(seconds):
                return await reader()
        except TimeoutError:
            raise RequestError("IDLE", f"the session sent no request in {seconds} s") from None


async def _choose(model: ServedModel, tenant: str, snapshot: str) -> Peer:
    """If no executor holds the snapshot, the chosen one says so in its answer to Start."""
    found = await model.pool.discover(snapshot, tenant) if snapshot else {}
    holders = {peer for peer, answer in found.items() if answer.has_snapshot}
    ready = [peer for peer in model.pool.ready if peer.ready]
    if not ready:
        raise model.not_ready()
    return min(ready, key=lambda peer: (peer not in holders, peer.load))
