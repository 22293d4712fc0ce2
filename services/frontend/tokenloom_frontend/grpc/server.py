"""The public services' handlers. The generated ones would fail a damaged request with UNKNOWN."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from tokenloom.v1 import admin_pb2, inference_pb2, session_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.statuses import to_status
from tokenloom_frontend.core.admin import AdminCalls
from tokenloom_frontend.core.call import Caller
from tokenloom_frontend.core.catalog import Catalog
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.core.inference import InferenceCalls
from tokenloom_frontend.core.sessions import SessionCalls

RpcContext = grpc.aio.ServicerContext[Any, Any]
# Each service, and the class that has a method for each of its RPCs.
SERVICES = {
    inference_pb2.DESCRIPTOR.services_by_name["InferenceService"]: InferenceCalls,
    session_pb2.DESCRIPTOR.services_by_name["SessionService"]: SessionCalls,
    admin_pb2.DESCRIPTOR.services_by_name["AdminService"]: AdminCalls,
}


def add_services(server: grpc.aio.Server, catalog: Catalog, gate: Gate) -> None:
    for service, kind in SERVICES.items():
        calls, handlers = kind(catalog, gate), {}
        for method in service.methods:
            serve = getattr(calls, re.sub("(?<=.)(?=[A-Z])", "_", method.name).lower())
            handlers[method.name] = _handler(method, serve, gate)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])


def caller_of(context: RpcContext) -> Caller:
    headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
    return Caller(headers.get("authorization", ""), headers.get("traceparent", ""))


async def abort(context: RpcContext, error: RequestError) -> None:
    status = to_status(error)
    try:
        await context.abort(status.code, status.details, status.trailing_metadata)
    except grpc.aio.InternalError as gone:
        # The client has left. Any other exception would make gRPC log a traceback.
        raise asyncio.CancelledError from gone


def _handler(method: MethodDescriptor, serve: Callable[..., Awaitable[Any]], gate: Gate) -> Any:
    kind, encode = GetMessageClass(method.input_type), GetMessageClass(method.output_type).SerializeToString

    def decode(data: bytes, caller: Caller) -> Message:
        try:
            return _decode(kind, data)
        except RequestError:
            # Through the gate, so that the call is authenticated, counted and logged like any other.
            with gate.admit(caller, method.name, kind="look"):
                raise

    async def handle(data: Any, context: RpcContext) -> Any:
        caller = caller_of(context)
        writer = [partial(_write, context)] if method.server_streaming else []
        try:
            request = partial(_read, context, kind) if method.client_streaming else decode(data, caller)
            return await serve(request, caller, *writer)
        except RequestError as error:
            await abort(context, error)

    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(handle, None, encode)
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(handle, None, encode)
    return grpc.unary_unary_rpc_method_handler(handle, None, encode)


async def _read(context: RpcContext, kind: type[Message]) -> Message | None:
    try:
        data = await context.read()
    except grpc.aio.BaseError:
        return None
    return _decode(kind, data) if isinstance(data, bytes) else None


async def _write(context: RpcContext, message: Message) -> None:
    try:
        await context.write(message)
    except grpc.aio.BaseError as error:
        # The client has left, and gRPC is about to cancel this handler anyway.
        raise asyncio.CancelledError from error


def _decode(kind: type[Message], data: bytes) -> Message:
    try:
        request = kind.FromString(data)
    except DecodeError:
        problem = f"the request isn't a valid {kind.DESCRIPTOR.name}, or one of its strings isn't UTF-8"
        raise RequestError("BAD_FIELD", problem) from None
    # Parts of a request are nested in the link's messages. Deeply nested unknown fields could then pass
    # protobuf's depth limit, and end the link with everyone's work on it.
    request.DiscardUnknownFields()
    return request
