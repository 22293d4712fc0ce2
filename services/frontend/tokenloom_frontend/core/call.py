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
from tokenloom_frontend.core.budget import Holding
from tokenloom_frontend.core.metrics import Metrics
from tokenloom_frontend.core.records import CallFacts
from tokenloom_frontend.core.tenants import Account

# How a door sends one message of a stream. It waits while the client isn't reading.
Writer = Callable[[Any], Awaitable[None]]


@dataclass
class Caller:
    """Whose call a door is serving. `Gate.receive` makes it."""

    account: Account
    holding: Holding
    authorization: str = field(repr=False)
    # The W3C trace context's headers.
    trace_context: dict[str, str]
    # For its calls that bring none.
    request_id: str = ""
    # One request may take several calls, and a drain lets one that has begun make the rest.
    has_begun: bool = False
    # Whether the call has reached `Gate.admit`, which logs and counts it.
    recorded: bool = False


class Call:
    def __init__(self, request_id: str, caller: Caller, metrics: Metrics) -> None:
        self.request_id = request_id
        self.account = caller.account
        self.holding = caller.holding
        self.metrics = metrics
        self.started = time.monotonic()
        self.traceparent = ""
        # For the log, the metrics and the trace.
        self.facts = CallFacts(request_id, caller.account.name)
        # Ends the call's work early, so that it delivers what it has and then the error.
        self.on_interrupt: Callable[[RequestError], None] | None = None
        self.interruption: RequestError | None = None
        # When the write that is now waiting for the client began.
        self.writing_since: float | None = None
        self._task = asyncio.current_task()

    def bill(self, usage: inference_pb2.Usage, prepaid: int) -> None:
        """Counts work that has ended. `prepaid` tokens were taken from the quota while it ran."""
        self.account.spend(usage.prompt_tokens + usage.completion_tokens - prepaid)
        counts = {field.name: count for field, count in usage.ListFields()}
        self.facts.usage.update(counts)
        self.metrics.count_tokens(self.account.name, counts)

    def cache_scope(self, salt: str) -> bytes:
        check_name(salt, "cache_salt")
        return hashlib.sha256(json.dumps([self.account.name, salt]).encode()).digest()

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
