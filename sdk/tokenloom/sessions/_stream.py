"""The session's gRPC stream: numbers requests, handles and queues, and matches responses to requests."""

import itertools
import queue
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import grpc

from tokenloom._errors import TokenloomError, from_failure, from_rpc_error, make_error
from tokenloom._requests import naming
from tokenloom.v1 import inference_pb2, session_pb2, session_pb2_grpc

# Contexts number their handles and queues from here, and leave the lower numbers to `Session.send`.
FIRST_NUMBER = 1 << 31


class Reply(Future[session_pb2.OpenResponse]):
    """`result()` waits for the response, and raises TokenloomError if the request or the session failed."""

    def __init__(self, request_id: int) -> None:
        super().__init__()
        self.id = request_id
        # A request that has been sent can't be cancelled.
        self.set_running_or_notify_cancel()


class SessionStream:
    # Set once the session has started.
    model: inference_pb2.Model

    def __init__(self, channel: grpc.Channel, call_arguments: Mapping[str, Any]) -> None:
        self.max_in_flight = 1
        self.numbering = threading.Lock()
        self.next_handle = FIRST_NUMBER
        self.idle_queues: list[int] = []
        self._new_queues = itertools.count(FIRST_NUMBER)
        self._outbox: queue.SimpleQueue[session_pb2.OpenRequest | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._last_id = 0
        self._replies: dict[int, Reply] = {}
        self._ending: TokenloomError | None = None
        stub = session_pb2_grpc.SessionServiceStub(channel)
        self._call = stub.Open(iter(self._outbox.get, None), **call_arguments)
        self._reader = threading.Thread(target=self._read, name="tokenloom-session", daemon=True)
        self._reader.start()

    def send(self, after: Iterable[Reply] = (), **fields: Any) -> Reply:
        """Waits only while the server has all the requests that it takes at once."""
        with naming("request"):
            request = session_pb2.OpenRequest(after=[reply.id for reply in after], **fields)
        with self._changed:
            self._changed.wait_for(lambda: len(self._replies) < self.max_in_flight)
            request.id = self._last_id = self._last_id + 1
            reply = Reply(request.id)
            if self._ending is not None:
                reply.set_exception(self._ending)
            else:
                self._replies[reply.id] = reply
                self._outbox.put(request)
        return reply

    def new_handles(self, count: int) -> list[int]:
        with self.numbering:
            self.next_handle += count
            return list(range(self.next_handle - count, self.next_handle))

    def take_queue(self) -> int:
        with self.numbering:
            return self.idle_queues.pop() if self.idle_queues else next(self._new_queues)

    def close(self, wait: bool) -> None:
        self._outbox.put(None)
        try:
            if wait:
                self._reader.join()
        finally:
            self._call.cancel()

    def _read(self) -> None:
        ending = make_error(grpc.StatusCode.CANCELLED, "the session is closed")
        try:
            for response in self._call:
                with self._changed:
                    reply = self._replies.pop(response.id)
                    self._changed.notify()
                if response.HasField("failure"):
                    reply.set_exception(from_failure(response.failure, None))
                else:
                    reply.set_result(response)
        except grpc.RpcError as error:
            ending = from_rpc_error(error)
        finally:
            self._outbox.put(None)
            with self._changed:
                self._ending, unanswered, self._replies = ending, self._replies, {}
                self._changed.notify_all()
            for reply in unanswered.values():
                reply.set_exception(ending)
