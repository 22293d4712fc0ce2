"""The standard services: health, which is open to all, and reflection."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection

from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.catalog import Catalog
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.grpc.server import SERVICES, RpcContext, abort, caller_of

SERVICE_NAMES = [service.full_name for service in SERVICES]


class Health(health.aio.HealthServicer):  # type: ignore[misc]
    """The empty name and each service's are SERVING while any model is. A model's name is for it alone."""

    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        super().__init__()
        self._catalog = catalog
        self._gate = gate

    async def update(self) -> None:
        serving = {model.name: bool(model.pool.ready) and not self._gate.draining for model in self._catalog}
        serving |= dict.fromkeys(["", *SERVICE_NAMES], any(serving.values()))
        statuses = health_pb2.HealthCheckResponse
        for name, value in serving.items():
            await self.set(name, statuses.SERVING if value else statuses.NOT_SERVING)

    async def follow(self, changed: asyncio.Event) -> None:
        while await changed.wait():
            changed.clear()
            await self.update()


class Reflection(reflection.aio.ReflectionServicer):  # type: ignore[misc]
    def __init__(self, gate: Gate) -> None:
        super().__init__([*SERVICE_NAMES, health.SERVICE_NAME, reflection.SERVICE_NAME])
        self._gate = gate

    async def ServerReflectionInfo(self, requests: Any, context: RpcContext) -> AsyncIterator[Any]:
        try:
            with self._gate.admit(caller_of(context), "ServerReflectionInfo", kind="look"):
                pass
        except RequestError as error:
            await abort(context, error)
        async for response in super().ServerReflectionInfo(requests, context):
            yield response
