"""The public services' handlers.

To gRPC, each is a stream both ways, which is the same on the wire. The generated handlers would have
a request read and parsed before its caller is known, and would fail a damaged one with UNKNOWN.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from tokenloom.v1 import admin_pb2, inference_pb2, session_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import MAX_MESSAGE_BYTES
from tokenloom_common.statuses import to_status
from tokenloom_common.transport import server_options
from tokenloom_frontend.core.admin import AdminCalls
from tokenloom_frontend.core.call import Caller
from tokenloom_frontend.core.catalog import Catalog
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.core.inference import InferenceCalls
from tokenloom_frontend.core.sessions import SessionCalls
from tokenloom_frontend.grpc.arrivals import Arrivals
from tokenloom_frontend.grpc.decoding import decode
from tokenloom_frontend.grpc.session_reads import SessionReads

RpcContext = grpc.aio.ServicerContext[Any, Any]
# Each service, and the class that has a method for each of its RPCs.
SERVICES = {
    inference_pb2.DESCRIPTOR.services_by_name["InferenceService"]: InferenceCalls,
    session_pb2.DESCRIPTOR.services_by_name["SessionService"]: SessionCalls,
    admin_pb2.DESCRIPTOR.services_by_name["AdminService"]: AdminCalls,
}
_ARRIVING_REQUESTS = 4
_PENDING_CALLS = 16384
SERVER_OPTIONS = [
    *server_options(MAX_MESSAGE_BYTES),
    # Past these, gRPC cancels calls that we haven't seen yet, where we would answer OVERLOADED.
    ("grpc.server.max_pending_requests", _PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _PENDING_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 600),
    # What a client may send on a stream before we ask. With probing, that would grow to megabytes.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 32 << 10),
]


def add_services(server: grpc.aio.Server, catalog: Catalog, gate: Gate, session_reads: SessionReads) -> None:
    arrivals = Arrivals(_ARRIVING_REQUESTS)
    for service, kind in SERVICES.items():
        calls, handlers = kind(catalog, gate), {}
        for method in service.methods:
            serve = getattr(calls, re.sub("(?<=.)(?=[A-Z])", "_", method.name).lower())
            handlers[method.name] = _handler(
                method, serve, gate, arrivals, session_reads, needs_admin=kind is AdminCalls
            )
        add_handlers(server, service.full_name, handlers)


def add_handlers(
    server: grpc.aio.Server, service: str, handlers: dict[str, Callable[[RpcContext], Awaitable[None]]]
) -> None:
    """A handler reads bytes, writes messages, and may raise RequestError."""

    def wrap(handler: Callable[[RpcContext], Awaitable[None]]) -> Any:
        async def handle(_: object, context: RpcContext) -> None:
            try:
                await handler(context)
                return
            except RequestError as error:
                # Its traceback holds the request, in a cycle that would wait for the collector.
                status = to_status(error.with_traceback(None))
            try:
                await context.abort(status.code, status.details, status.trailing_metadata)
            except grpc.aio.InternalError as gone:
                # The client has left. Any other exception would make gRPC log a traceback.
                raise asyncio.CancelledError from gone

        return grpc.stream_stream_rpc_method_handler(handle, None, lambda answer: answer.SerializeToString())

    wrapped = {name: wrap(handler) for name, handler in handlers.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, wrapped)])


def headers_of(context: RpcContext) -> dict[str, str]:
    return {key: str(value) for key, value in context.invocation_metadata() or ()}


async def read_bytes(context: RpcContext) -> list[bytes]:
    """The next message, in a list that its parser can empty. Empty after the client's last."""
    try:
        data = await context.read()
    except grpc.aio.BaseError:
        return []
    return [data] if isinstance(data, bytes) else []


async def read_only_bytes(context: RpcContext, arrivals: Arrivals, tenant: str) -> list[bytes]:
    """Of a call that has one request."""
    if box := await arrivals.read(tenant, partial(read_bytes, context)):
        return box
    raise RequestError("BAD_FIELD", f"the call brought no request, or one of over {MAX_MESSAGE_BYTES} bytes")


async def _read_next(
    context: RpcContext, kind: type[Message], caller: Caller, gate: Gate, reads: SessionReads
) -> Message | None:
    """Of a session. It is charged only while it is parsed."""
    if not (box := await reads.read(caller.account.name, partial(read_bytes, context))):
        return None
    holding = caller.holding.sibling()
    try:
        return await decode(kind, box, holding, gate.workers)
    finally:
        holding.release()


async def write(context: RpcContext, message: Message) -> None:
    try:
        await context.write(message)
    except grpc.aio.BaseError as error:
        # The client has left, and gRPC is about to cancel this handler anyway.
        raise asyncio.CancelledError from error


def _handler(
    method: MethodDescriptor,
    serve: Callable[..., Awaitable[Any]],
    gate: Gate,
    arrivals: Arrivals,
    session_reads: SessionReads,
    needs_admin: bool,
) -> Callable[[RpcContext], Awaitable[None]]:
    kind = GetMessageClass(method.input_type)

    async def handle(context: RpcContext) -> None:
        with gate.receive(headers_of(context), method.name, needs_admin) as caller:
            request: object = partial(_read_next, context, kind, caller, gate, session_reads)
            if not method.client_streaming:
                box = await read_only_bytes(context, arrivals, caller.account.name)
                request = await decode(kind, box, caller.holding, gate.workers)
            if method.server_streaming:
                await serve(request, caller, partial(write, context))
            else:
                await write(context, await serve(request, caller))

    return handle
