"""From a caller's bytes to requests, in place of the generated code, which fails with UNKNOWN."""

from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from tokenloom.internal.failures import RequestError
from tokenloom_frontend.rpc.call import Context
from tokenloom_frontend.rpc.gate import Gate


def add_service(server: grpc.aio.Server, service: ServiceDescriptor, servicer: object, gate: Gate) -> None:
    handlers = {method.name: _handler(method, servicer, gate) for method in service.methods}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])


def _handler(method: MethodDescriptor, servicer: object, gate: Gate) -> Any:
    serve = getattr(servicer, method.name)
    decode = partial(_decode, GetMessageClass(method.input_type))
    encode = GetMessageClass(method.output_type).SerializeToString
    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(serve, decode, encode)

    async def handle(data: bytes, context: Context) -> Any:
        try:
            request = decode(data)
        except RequestError:
            async with gate.admit(context, method.name, kind="look"):
                raise
        return await serve(request, context)

    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(handle, None, encode)
    return grpc.unary_unary_rpc_method_handler(handle, None, encode)


def _decode(kind: type[Message], data: bytes) -> Message:
    try:
        request = kind.FromString(data)
    except DecodeError:
        problem = f"the request isn't a valid {kind.DESCRIPTOR.name}, or one of its strings isn't UTF-8"
        raise RequestError("BAD_FIELD", problem) from None
    # Parts of a request go on inside the link's messages. Unknown fields that nest nearly to protobuf's
    # limit would pass it there, and end the link with everyone's work on it.
    request.DiscardUnknownFields()
    return request
