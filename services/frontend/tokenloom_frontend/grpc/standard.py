"""The standard services: health, which is open to all, and reflection."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tokenloom_frontend.core.catalog import Catalog
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.grpc.arrivals import Arrivals
from tokenloom_frontend.grpc.decoding import parse_small
from tokenloom_frontend.grpc.server import (
    SERVICES,
    RpcContext,
    add_handlers,
    headers_of,
    read_bytes,
    read_only_bytes,
    write,
)

SERVICE_NAMES = [service.full_name for service in SERVICES]
_REFLECTION_PLACES = 4
_REFLECTION_NAMES = [reflection.SERVICE_NAME, "grpc.reflection.v1.ServerReflection"]


class Health(health.aio.HealthServicer):  # type: ignore[misc]
    """The empty name and each service's are SERVING while any model is. A model's name is for it alone."""

    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        super().__init__()
        self._catalog = catalog
        self._gate = gate
        # Its own, since anyone may call: strangers must not take the places of tenants.
        self._arrivals = Arrivals(2, patient=False)

    def add_to(self, server: grpc.aio.Server) -> None:
        async def check(context: RpcContext) -> None:
            await write(context, await self.Check(await self._read(context), context))

        async def watch(context: RpcContext) -> None:
            await self.Watch(await self._read(context), context)

        add_handlers(server, health.SERVICE_NAME, {"Check": check, "Watch": watch})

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

    async def _read(self, context: RpcContext) -> Any:
        return parse_small(health_pb2.HealthCheckRequest, await read_only_bytes(context, self._arrivals, ""))


def add_reflection(server: grpc.aio.Server, gate: Gate) -> None:
    """Version 1 is v1alpha under another name, and Python's library has only the latter."""
    described = FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    described.name, described.package = "grpc/reflection/v1/reflection.proto", "grpc.reflection.v1"
    described.ClearField("options")
    for field in (field for message in described.message_type for field in message.field if field.type_name):
        field.type_name = field.type_name.replace(".v1alpha.", ".v1.")
    for method in described.service[0].method:
        method.input_type = method.input_type.replace(".v1alpha.", ".v1.")
        method.output_type = method.output_type.replace(".v1alpha.", ".v1.")
    descriptor_pool.Default().Add(described)
    servicer = reflection.aio.ReflectionServicer([*SERVICE_NAMES, health.SERVICE_NAME, *_REFLECTION_NAMES])

    # Its own, since tools leave their streams open and silent.
    arrivals = Arrivals(_REFLECTION_PLACES)

    async def reflect(context: RpcContext) -> None:
        with gate.receive(headers_of(context), "ServerReflectionInfo") as caller:
            read = partial(arrivals.read, caller.account.name, partial(read_bytes, context))

            async def requests() -> AsyncIterator[Any]:
                while box := await read():
                    yield parse_small(reflection_pb2.ServerReflectionRequest, box)

            with gate.admit(caller, "ServerReflectionInfo", kind="look"):
                async for response in servicer.ServerReflectionInfo(requests(), context):
                    await write(context, response)

    for name in _REFLECTION_NAMES:
        add_handlers(server, name, {"ServerReflectionInfo": reflect})
