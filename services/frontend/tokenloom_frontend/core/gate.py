"""What every call goes through: access, admission, and its log line, metrics and span."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Literal

import structlog

from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import MAX_NAME_LENGTH, check_name
from tokenloom_common.settings import FrontendSettings
from tokenloom_common.tracing import TRACE_HEADERS, TraceSpan
from tokenloom_frontend.core.access import Access
from tokenloom_frontend.core.budget import CALL_BYTES, ByteBudget, Holding
from tokenloom_frontend.core.call import Call, Caller
from tokenloom_frontend.core.metrics import Metrics
from tokenloom_frontend.core.records import end_span, log_call
from tokenloom_frontend.core.workers import Workers

log = structlog.get_logger()


class Gate:
    def __init__(self, settings: FrontendSettings, metrics: Metrics) -> None:
        self.draining = self._drained = False
        self.access = Access(settings.auth_file)
        self.workers = Workers()
        self._settings = settings
        self._budget = ByteBudget()
        self._metrics = metrics
        self._calls: set[Call] = set()
        metrics.in_flight.set_function(lambda: len(self._calls))
        metrics.bytes_in_flight.set_function(lambda: self._budget.held)
        metrics.add_tenants(self.access.accounts)

    def reload(self) -> None:
        self.access.reload()
        self._metrics.add_tenants(self.access.accounts)

    @contextlib.contextmanager
    def receive(
        self, headers: Mapping[str, str], method: str, needs_admin: bool = False, request_id: str = ""
    ) -> Iterator[Caller]:
        """A door enters this before it reads a request, and leaves it when the answer is written.

        It authenticates the caller, and lends it a part of the byte budget. `headers` has lower-case keys.
        """
        context = {name: headers[name] for name in TRACE_HEADERS if name in headers}
        authorization, nobody = headers.get("authorization", ""), self.access.accounts[""]
        caller = Caller(nobody, Holding(self._budget, ""), authorization, context, request_id)
        try:
            caller.account = self.access.identify(authorization)
            caller.holding = Holding(self._budget, caller.account.name)
            if needs_admin:
                self.access.identify(authorization, needs_admin)
            yield caller
        except RequestError:
            if caller.recorded:
                raise
            with self.admit(caller, method, kind="look"):
                raise
        finally:
            caller.holding.release()

    @contextlib.contextmanager
    def admit(
        self,
        caller: Caller,
        method: str,
        request_id: str = "",
        kind: Literal["work", "look", "admin"] = "work",
    ) -> Iterator[Call]:
        """Whatever goes wrong in its block comes out as a RequestError, unless the caller has left.

        Only work is limited: operators must be able to look into a frontend that is full or draining.
        """
        call = Call(
            request_id[:MAX_NAME_LENGTH] or caller.request_id or uuid.uuid4().hex, caller, self._metrics
        )
        span = TraceSpan(caller.trace_context, method, call.started)
        call.traceparent, caller.recorded, facts = span.traceparent, True, call.facts
        try:
            check_name(request_id, "request_id")
            if kind == "admin":
                self.access.identify(caller.authorization, needs_admin=True)
            elif kind == "work":
                self._take_place(call, caller.has_begun)
                caller.has_begun = True
            yield call
        except RequestError as error:
            facts.failure, error.metadata["request_id"] = error.reason, call.request_id
            raise
        except asyncio.CancelledError:
            if call.interruption is None:
                facts.failure = "CANCELLED"
                raise
            facts.failure, call.interruption.metadata["request_id"] = (
                call.interruption.reason,
                call.request_id,
            )
            raise call.interruption from None
        except Exception:
            log.exception("a call failed", method=method, request_id=call.request_id)
            facts.failure = "FRONTEND_FAILED"
            message = f"the frontend failed: see {call.request_id!r} in its log"
            raise RequestError(facts.failure, message, request_id=call.request_id) from None
        finally:
            self._free_place(call)
            self._metrics.count_call(method, facts.failure)
            end_span(span, method, facts)
            log_call(method, facts, time.monotonic() - call.started, quiet=kind != "work")

    async def watch_readers(self) -> None:
        """One sweep costs less than a timer for every write."""
        limit = self._settings.slow_reader_seconds
        while True:
            await asyncio.sleep(min(limit / 4, 1.0))
            long_ago = time.monotonic() - limit
            for call in [c for c in self._calls if c.writing_since and c.writing_since < long_ago]:
                # Its status can only follow its messages, but its place and its pages are free now.
                self._free_place(call)
                call.interrupt(RequestError("SLOW_READER", f"the client took no message for {limit:g} s"))

    async def drain(self, hurry: asyncio.Event) -> None:
        """Waits for open calls, until time is up or `hurry` is set, and then interrupts the rest."""
        deadline = time.monotonic() + self._settings.drain_seconds
        while self._calls and time.monotonic() < deadline and not hurry.is_set():
            await asyncio.sleep(0.02)
        self._drained = True
        for call in list(self._calls):
            call.interrupt(RequestError("DRAINING", "the frontend stopped before the call was done"))

    def _take_place(self, call: Call, continues: bool) -> None:
        if self._drained or (self.draining and not continues):
            raise RequestError("DRAINING", "this frontend is stopping")
        call.account.check_calls()
        limit = self._settings.max_requests
        if len(self._calls) >= limit:
            raise RequestError("OVERLOADED", f"{limit} requests are in flight, the limit", limit=limit)
        call.holding.grow(CALL_BYTES)
        self._calls.add(call)
        call.account.calls += 1

    def _free_place(self, call: Call) -> None:
        if call in self._calls:
            self._calls.remove(call)
            call.account.calls -= 1
