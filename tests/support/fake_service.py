"""A scripted server of the public API, for what a real one can't be made to do on cue."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf import message_factory
from grpc_health.v1 import health, health_pb2_grpc

from tokenloom.v1 import admin_pb2
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.statuses import to_status

MAX_MESSAGE_BYTES = 8 << 20


def delta(text, finish=None, index=0, last=False, **fields):
    """One stream message, with a token for each character."""
    choice = pb.Choice(index=index, text=text, token_ids=map(ord, text), finish_reason=finish, **fields)
    usage = pb.Usage(prompt_tokens=3, completion_tokens=9) if last else None
    return pb.GenerateStreamResponse(request_id="r", model="fake", seed=5, choices=[choice], usage=usage)


class FakeService:
    """`script[RPC]` is a response, a RequestError, or a function of the request that gives one.

    A stream's is a list of those, in which HANG waits until the call is cancelled.
    """

    HANG = object()

    def __init__(self, credentials=None):
        self.script = {}
        self.requests = []
        self.metadata = []
        self.cancelled = threading.Event()
        self.health = health.HealthServicer()
        options = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
        self.server = grpc.server(ThreadPoolExecutor(16), options=options)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self.server)
        for module in pb, admin_pb2:
            for service in module.DESCRIPTOR.services_by_name.values():
                handlers = {method.name: self._handler(method) for method in service.methods}
                handler = grpc.method_handlers_generic_handler(service.full_name, handlers)
                self.server.add_generic_rpc_handlers([handler])
        if credentials:
            self.address = f"127.0.0.1:{self.server.add_secure_port('127.0.0.1:0', credentials)}"
        else:
            self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self.server.start()
        return self

    def __exit__(self, *_):
        self.server.stop(0).wait()

    def _handler(self, method):
        empty = message_factory.GetMessageClass(method.output_type)

        def stream(request, context):
            self.requests.append(request)
            self.metadata.append(dict(context.invocation_metadata()))
            script = self.script.get(method.name, empty())
            script = script(request) if callable(script) else script
            steps = script if isinstance(script, list) else [script]
            if any(step is self.HANG for step in steps) and not context.add_callback(self.cancelled.set):
                self.cancelled.set()
            for step in steps:
                if step is self.HANG:
                    self.cancelled.wait()
                    context.abort(grpc.StatusCode.CANCELLED, "")
                if isinstance(step, Exception):
                    context.abort_with_status(to_status(step))
                yield step

        coders = message_factory.GetMessageClass(method.input_type).FromString, empty.SerializeToString
        if method.name == "GenerateStream":
            return grpc.unary_stream_rpc_method_handler(stream, *coders)
        return grpc.unary_unary_rpc_method_handler(lambda *call: next(stream(*call)), *coders)


@contextlib.contextmanager
def closed_port():
    """The address of a loopback port that we hold, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
