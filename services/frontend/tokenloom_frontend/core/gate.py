"""What every call goes through: access, admission, and its log line, metrics and span."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Iterator
from typing import Literal

import structlog

from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import MAX_NAME_LENGTH, check_name
from tokenloom_common.settings import FrontendSettings
from tokenloom_common.tracing import TraceSpan
from tokenloom_frontend.core.access import Access
from tokenloom_frontend.core.call import Call, Caller
from tokenloom_frontend.core.metrics import Metrics

log = structlog.get_logger()


class Gate:
    def __init__(self, settings: FrontendSettings, metrics: Metrics) -> None:
        self.draining = False
        self._settings = settings
        self._access = Access(settings.auth_file)
        self._metrics = metrics
        self._calls: set[Call] = set()
        metrics.in_flight.set_function(lambda: len(self._calls))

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
        call = Call(request_id[:MAX_NAME_LENGTH] or uuid.uuid4().hex, self._metrics)
        span = TraceSpan(caller.traceparent[:MAX_NAME_LENGTH], method, call.started)
        call.traceparent = span.traceparent
        try:
            call.tenant = self._access.identify(caller.authorization, kind == "admin")
            check_name(request_id, "request_id")
            if kind == "work":
                self._take_place(call)
            yield call
        except RequestError as error:
            call.failure = error.reason
            raise
        except asyncio.CancelledError:
            if call.interruption is None:
                call.failure = "CANCELLED"
                raise
            call.failure = call.interruption.reason
            raise call.interruption from None
        except Exception:
            log.exception("a call failed", method=method, request_id=call.request_id)
            call.failure = "FRONTEND_FAILED"
            raise RequestError(
                call.failure, f"the frontend failed: see {call.request_id!r} in its log"
            ) from None
        finally:
            self._calls.discard(call)
            self._record(call, method, span, quiet=kind != "work")

    async def watch_readers(self) -> None:
        """One sweep costs less than a timer for every write."""
        limit = self._settings.slow_reader_seconds
        while True:
            await asyncio.sleep(min(limit / 4, 1.0))
            long_ago = time.monotonic() - limit
            for call in [c for c in self._calls if c.writing_since and c.writing_since < long_ago]:
                # Its status can only follow its messages, but its place and its pages are free now.
                self._calls.discard(call)
                call.interrupt(RequestError("SLOW_READER", f"the client took no message for {limit:g} s"))

    async def drain(self, hurry: asyncio.Event) -> None:
        """Waits for open calls, until time is up or `hurry` is set, and then interrupts the rest."""
        deadline = time.monotonic() + self._settings.drain_seconds
        while self._calls and time.monotonic() < deadline and not hurry.is_set():
            await asyncio.sleep(0.02)
        for call in list(self._calls):
            call.interrupt(RequestError("DRAINING", "the frontend stopped before the call was done"))

    def _take_place(self, call: Call) -> None:
        if self.draining:
            raise RequestError("DRAINING", "this frontend is stopping")
        limit = self._settings.max_requests
        if len(self._calls) >= limit:
            raise RequestError("OVERLOADED", f"{limit} requests are in flight, the limit", limit=limit)
        self._calls.add(call)

    def _record(self, call: Call, method: str, span: TraceSpan, quiet: bool) -> None:
        """Without the failure's message, which may quote the request."""
        now = time.monotonic()
        facts = {"request_id": call.request_id, "tenant": call.tenant}
        facts |= {field.name: count for field, count in call.usage.ListFields()}
        self._metrics.count_call(method, call.failure, call.usage)
        span.end(now, facts, call.failure)
        report = log.debug if quiet and not call.failure else log.info
        report(method, outcome=call.failure or "OK", seconds=round(now - call.started, 4), **facts)
