"""One stream to an executor, opened again whenever it ends."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import grpc
import structlog

from tokenloom_common import executor_pb2
from tokenloom_common.field_checks import MAX_MESSAGE_BYTES
from tokenloom_common.transport import PROTOCOL_VERSION, protocol_mismatch
from tokenloom_frontend.executors.dialer import Dialer
from tokenloom_frontend.executors.receiver import Receiver, deliver

_METHOD = "/tokenloom.executor.v1.ExecutorService/Link"
_RETRY_SECONDS = 0.1
# Each try sends the whole token table, and a refusal is unlikely to change.
_RETRY_REFUSED_SECONDS = 5.0
# For calls on a replaced channel, which would otherwise be cancelled.
_CLOSE_SECONDS = 10.0
_BATCH_BYTES = 1 << 20

log = structlog.get_logger()


class Identity(NamedTuple):
    """Of an executor's weights, and of what else decides its bits."""

    fingerprint: str = ""
    arithmetic: str = ""


class ExecutorLink:
    def __init__(
        self, dialer: Dialer, address: str, name: str, for_tokens: bool, on_change: Callable[[], None]
    ) -> None:
        """`name` is the HOST:PORT that led to `address`."""
        self.identity = Identity()
        # Set while the stream is open.
        self.welcome: executor_pb2.Welcome | None = None
        self.draining = False
        # Why the last handshake was refused, if it was.
        self.refusal = ""
        self.receivers: dict[int, Receiver] = {}
        self._dial = partial(dialer.dial, address, name, for_tokens)
        self.channel = self._dial()
        self._dialer, self._address = dialer, address
        self._credentials = dialer.certificates.credentials
        self._hello = dialer.tokens_hello if for_tokens else dialer.bulk_hello
        self._on_change = on_change
        self._ids = itertools.count(1)
        self._outbox: deque[bytes] = deque()
        self._outbox_bytes = 0
        self._has_mail = asyncio.Event()
        self._has_room = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.welcome is not None and not self.draining

    def attach(self, receiver: Receiver) -> int:
        """Returns a new id, whose results go to the receiver."""
        number = next(self._ids)
        self.receivers[number] = receiver
        return number

    def abort(self, number: int) -> None:
        """Harmless for an id that has ended."""
        if self.receivers.pop(number, None) is not None:
            self.send(executor_pb2.LinkRequest(abort_ids=[number]))

    def send(self, request: executor_pb2.LinkRequest, pixels: Iterable[bytes] = ()) -> None:
        """`pixels` are the serialized messages that carry those of its images."""
        if self.welcome is not None:
            for message in pixels:
                self._post(message)
            self._post(request.SerializeToString())

    async def wait_for_room(self) -> None:
        while self._outbox_bytes > MAX_MESSAGE_BYTES:
            self._has_room.clear()
            await self._has_room.wait()

    async def run(self) -> None:
        logged = ""
        while True:
            problem = await self._converse()
            if self.welcome is not None or problem != logged:
                expected = self.draining or (self.welcome is None and not self.refusal)
                report = log.info if expected else log.warning
                report("no link to an executor", executor=self._address, cause=problem)
                logged = problem
            self._reset()
            await asyncio.sleep(_RETRY_REFUSED_SECONDS if self.refusal else _RETRY_SECONDS)
            # A channel keeps the certificates that it was made with. A link that works needs no new ones.
            if self._credentials is not self._dialer.certificates.credentials:
                self._credentials = self._dialer.certificates.credentials
                old, self.channel = self.channel, self._dial()
                await old.close(_CLOSE_SECONDS)

    async def _converse(self) -> str:
        """Returns what ended the stream."""
        call: Any = self.channel.stream_stream(_METHOD, None, executor_pb2.LinkResponse.FromString)()
        self._post(self._hello)
        writer = asyncio.create_task(self._write(call))
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                if response.HasField("step"):
                    deliver(response.step, self.receivers, time.monotonic())
                    continue
                if not response.HasField("welcome"):
                    self.draining = True
                elif (version := response.welcome.protocol_version) == PROTOCOL_VERSION:
                    self.welcome, self.refusal = response.welcome, ""
                    self.identity = Identity(
                        "".join(self.welcome.model.fingerprints), self.welcome.arithmetic
                    )
                else:
                    self.refusal = protocol_mismatch(PROTOCOL_VERSION, version)
                    return self.refusal
                self._on_change()
            return "the executor closed the stream"
        except grpc.aio.AioRpcError as error:
            problem = error.details() or error.code().name
            self.refusal = problem if error.code() == grpc.StatusCode.FAILED_PRECONDITION else ""
            return problem
        except Exception:
            log.exception("an executor's message could not be handled", executor=self._address)
            return "a message could not be handled"
        finally:
            writer.cancel()
            call.cancel()

    def _post(self, message: bytes) -> None:
        self._outbox.append(message)
        self._outbox_bytes += len(message)
        self._has_mail.set()

    async def _write(self, call: Any) -> None:
        # The reader learns why the stream ended.
        with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            while await self._has_mail.wait():
                # Serialized messages, end to end, read as one message with all their entries.
                batch = bytearray()
                while self._outbox and len(batch) < _BATCH_BYTES:
                    batch += self._outbox.popleft()
                if not self._outbox:
                    self._has_mail.clear()
                self._outbox_bytes -= len(batch)
                self._has_room.set()
                await call.write(bytes(batch))

    def _reset(self) -> None:
        crashed = not self.draining
        self.welcome, self.draining = None, False
        self._outbox.clear()
        self._outbox_bytes = 0
        self._has_room.set()
        self._on_change()
        # One receiver may take others with it: a request moves with all of its choices.
        for number in list(self.receivers):
            if (receiver := self.receivers.pop(number, None)) is not None:
                receiver.lost(crashed)
