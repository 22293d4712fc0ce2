"""The calls of AdminService, across all executors."""

import asyncio
from collections.abc import Iterable

from google.rpc import code_pb2

from tokenloom.v1 import admin_pb2 as pb
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import check_derivation, check_name
from tokenloom_frontend.core.call import Caller
from tokenloom_frontend.core.catalog import Catalog, ServedModel
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.executors.peer import Peer


class AdminCalls:
    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        self._catalog = catalog
        self._gate = gate

    async def get_stats(self, request: pb.GetStatsRequest, caller: Caller) -> pb.GetStatsResponse:
        with self._gate.admit(caller, "GetStats", kind="admin"):
            return pb.GetStatsResponse(executors=[answer.stats for answer in await self._catalog.stats()])

    async def clear_prefix_cache(
        self, request: pb.ClearPrefixCacheRequest, caller: Caller
    ) -> pb.ClearPrefixCacheResponse:
        with self._gate.admit(caller, "ClearPrefixCache", kind="admin"):
            models = [self._catalog.find(request.model)] if request.model else list(self._catalog)
            order = executor_pb2.AdministerRequest(clear_prefix_cache=pb.ClearPrefixCacheRequest())
            if errors := await _tell(_linked(models), order):
                raise errors[0]
            for model in models:
                for peer in model.pool.ready:
                    model.pool.router.forget(peer)
            return pb.ClearPrefixCacheResponse()

    async def close_session(self, request: pb.CloseSessionRequest, caller: Caller) -> pb.CloseSessionResponse:
        with self._gate.admit(caller, "CloseSession", kind="admin"):
            check_name(request.id, "id")
            peers = _linked(self._catalog)
            errors = await _tell(peers, executor_pb2.AdministerRequest(close_session=request))
            if len(errors) == len(peers):
                # An executor that couldn't answer may be the one that has it.
                raise min(errors, key=lambda error: error.code == code_pb2.NOT_FOUND)
            return pb.CloseSessionResponse()

    async def derive_adapter(
        self, request: pb.DeriveAdapterRequest, caller: Caller
    ) -> pb.DeriveAdapterResponse:
        with self._gate.admit(caller, "DeriveAdapter", kind="admin"):
            first, *others = _linked([self._catalog.find(request.model)])
            check_derivation(request)
            request.ClearField("model")
            order = executor_pb2.AdministerRequest(derive_adapter=request)
            # One goes first, so that a taken name or a bad base stops the order before it spreads.
            await first.administer(order)
            if errors := await _tell(others, order):
                raise errors[0]
            return pb.DeriveAdapterResponse()


def _linked(models: Iterable[ServedModel]) -> list[Peer]:
    """Draining executors too: they still hold caches and sessions."""
    peers = [peer for model in models for peer in model.pool.peers.values() if peer.bulk.welcome]
    if not peers:
        raise RequestError("NOT_READY", "no executor is ready")
    return peers


async def _tell(peers: list[Peer], order: executor_pb2.AdministerRequest) -> list[RequestError]:
    errors = []

    async def tell(peer: Peer) -> None:
        try:
            await peer.administer(order)
        except RequestError as error:
            errors.append(error)

    await asyncio.gather(*map(tell, peers))
    return errors
