"""One admitted call, and who made it."""

import asyncio
import hashlib
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import check_name
from tokenloom_frontend.core.metrics import Metrics

# How a door sends one message of a stream. It waits while the client isn't reading.
Writer = Callable[[Any], Awaitable[None]]


@dataclass(frozen=True)
class Caller:
    """The two headers that a door passes on."""

    authorization: str = field(default="", repr=False)
    traceparent: str = ""


class Call:
    def __init__(self, request_id: str, metrics: Metrics) -> None:
        self.request_id = request_id
        self.metrics = metrics
        self.started = time.monotonic()
        self.tenant = ""
        self.traceparent = ""
        # For the log, the metrics and the trace.
        self.usage = inference_pb2.Usage()
        self.failure = ""
        # Ends the call's work early, so that it delivers what it has and then the error.
        self.on_interrupt: Callable[[RequestError], None] | None = None
        self.interruption: RequestError | None = None
        # When the write that is now waiting for the client began.
        self.writing_since: float | None = None
        self._task = asyncio.current_task()

    def cache_scope(self, salt: str) -> bytes:
        check_name(salt, "cache_salt")
        return hashlib.sha256(json.dumps([self.tenant, salt]).encode()).digest()

    def interrupt(self, error: RequestError) -> None:
        self.interruption = error
        if self.on_interrupt is not None:
            self.on_interrupt(error)
        elif self._task is not None:
            # It has no work on an executor, and so nothing to deliver. The gate raises the error.
            self._task.cancel()

    async def write(self, writer: Writer, message: object) -> None:
        self.writing_since = time.monotonic()
        await writer(message)
        self.writing_since = None
