"""Carries one session between its client and its executor, which checks and answers every request."""

import asyncio
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable

from tokenloom.v1 import session_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import MAX_MESSAGE_BYTES
from tokenloom_frontend.core.call import Call, Writer
from tokenloom_frontend.executors.link import ExecutorLink
from tokenloom_frontend.executors.receiver import Receiver

# How a door reads the client's next request: None after its last, and RequestError for a damaged one.
Reader = Callable[[], Awaitable[session_pb2.OpenRequest | None]]


class SessionRelay(Receiver):
    def __init__(self, call: Call, link: ExecutorLink, max_in_flight: int) -> None:
        self._call = call
        self._link = link
        self._id = link.attach(self)
        self._max_in_flight = max_in_flight
        self._answered = asyncio.Event()
        # A request counts until its response is written. So if a client stops reading, we stop too.
        self._unanswered = 0
        self._unanswered_bytes = 0
        self._bytes_by_id: Counter[int] = Counter()
        self._half_closed = False
        # None stands for the client's half-close.
        self._events: asyncio.Queue[session_pb2.OpenResponse | RequestError | None] = asyncio.Queue()

    async def run(self, first: session_pb2.OpenRequest, reader: Reader, writer: Writer) -> None:
        new = executor_pb2.NewSession(id=self._id, name=uuid.uuid4().hex, tenant={"name": self._call.tenant})
        self._link.send(executor_pb2.LinkRequest(new_sessions=[new]))
        self._call.on_interrupt = self.failed
        forwarding = asyncio.create_task(self._forward(first, reader))
        try:
            while self._unanswered or not self._half_closed:
                event = await self._events.get()
                if isinstance(event, RequestError):
                    raise event
                if event is not None:
                    await self._call.write(writer, event)
                    self._unanswered -= 1
                    self._unanswered_bytes -= self._bytes_by_id.pop(event.id, 0)
                    self._answered.set()
        finally:
            self._call.on_interrupt = None
            forwarding.cancel()
            self._link.abort(self._id)

    def responded(self, response: session_pb2.OpenResponse) -> None:
        self._events.put_nowait(response)

    def failed(self, error: RequestError) -> None:
        self._link.abort(self._id)
        self._events.put_nowait(error)

    def lost(self, crashed: bool) -> None:
        self.failed(RequestError("EXECUTOR_LOST", "the session's executor is gone, with all that it held"))

    async def _forward(self, request: session_pb2.OpenRequest | None, reader: Reader) -> None:
        while request is not None and self._id in self._link.receivers:
            self._unanswered += 1
            size = request.ByteSize()
            self._unanswered_bytes += size
            self._bytes_by_id[request.id] += size
            entry = executor_pb2.SessionRequest(session_id=self._id, request=request)
            self._link.send(executor_pb2.LinkRequest(session_requests=[entry]))
            while self._unanswered >= self._max_in_flight or self._unanswered_bytes > MAX_MESSAGE_BYTES:
                self._answered.clear()
                await self._answered.wait()
            await self._link.wait_for_room()
            try:
                request = await reader()
            except RequestError as error:
                self.failed(error)
        if request is None:
            self._half_closed = True
            self._events.put_nowait(None)
