"""One admitted call."""

import asyncio
import hashlib
import json
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from tokenloom.internal.failures import RequestError
from tokenloom.internal.field_checks import check_name
from tokenloom.v1 import inference_pb2
from tokenloom_frontend.metrics import Metrics

Context = grpc.aio.ServicerContext[Any, Any]


class Call:
    def __init__(self, context: Context, request_id: str, metrics: Metrics) -> None:
        self.request_id = request_id
        self.metrics = metrics
        self.started = time.monotonic()
        self.tenant = ""
        self.traceparent = ""
        # For the log, the metrics and the trace.
        self.usage = inference_pb2.Usage()
        self.failure = ""
        # Ends the call's work early, so that its handler delivers what it has and then the error.
        self.on_interrupt: Callable[[RequestError], None] | None = None
        self.interruption: RequestError | None = None
        # When the write now waiting for the client began.
        self.writing_since: float | None = None
        self._context = context
        self._handler = asyncio.current_task()

    def cache_scope(self, salt: str) -> bytes:
        check_name(salt, "cache_salt")
        return hashlib.sha256(json.dumps([self.tenant, salt]).encode()).digest()

    def interrupt(self, error: RequestError) -> None:
        self.interruption = error
        if self.on_interrupt is not None:
            self.on_interrupt(error)
        elif self._handler is not None:
            # It has no work on an executor, and so nothing to deliver. The gate sends the error.
            self._handler.cancel()

    async def read(self) -> Any:
        """The client's next message, or None after its last. Raises RequestError for a damaged one."""
        try:
            message = await self._context.read()
        except grpc.aio.BaseError:
            return None
        return message if isinstance(message, Message) else None

    async def write(self, message: Message) -> None:
        self.writing_since = time.monotonic()
        try:
            await self._context.write(message)
        except grpc.aio.BaseError as error:
            # The client has gone, and the news of that is just behind.
            raise asyncio.CancelledError from error
        self.writing_since = None
