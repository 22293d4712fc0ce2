"""What every call goes through: access, admission, its status, and its log line, metrics and span."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator
from typing import Literal

import grpc
import structlog

from tokenloom.internal.failures import RequestError
from tokenloom.internal.field_checks import MAX_NAME_LENGTH, check_name
from tokenloom.internal.frontend_settings import FrontendSettings
from tokenloom.internal.tracing import Span
from tokenloom_frontend.metrics import Metrics
from tokenloom_frontend.rpc.access import Access
from tokenloom_frontend.rpc.call import Call, Context

log = structlog.get_logger()


class Gate:
    def __init__(self, settings: FrontendSettings, metrics: Metrics) -> None:
        self.draining = False
        self._settings = settings
        self._access = Access(settings.auth_file)
        self._metrics = metrics
        self._calls: set[Call] = set()
        metrics.in_flight.set_function(lambda: len(self._calls))

    @contextlib.asynccontextmanager
    async def admit(
        self,
        context: Context,
        method: str,
        request_id: str = "",
        kind: Literal["work", "look", "admin"] = "work",
    ) -> AsyncIterator[Call]:
        """Turns a RequestError in its block into the call's status.

        Only work is limited: operators must be able to look into a frontend that is full or draining.
        """
        call = Call(context, request_id[:MAX_NAME_LENGTH] or uuid.uuid4().hex, self._metrics)
        headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
        span = Span(headers.get("traceparent", "")[:MAX_NAME_LENGTH], method, call.started)
        call.traceparent = span.traceparent
        error = None
        try:
            call.tenant = self._access.identify(headers.get("authorization", ""), kind == "admin")
            check_name(request_id, "request_id")
            if kind == "work":
                self._take_place(call)
            yield call
        except RequestError as raised:
            error = raised.to_status()
            call.failure = raised.reason
        except asyncio.CancelledError:
            if call.interruption is None:
                call.failure = "CANCELLED"
                raise
            error = call.interruption.to_status()
            call.failure = call.interruption.reason
        except Exception:
            log.exception("a call failed", method=method, request_id=call.request_id)
            call.failure = "FRONTEND_FAILED"
            error = RequestError(
                call.failure, f"the frontend failed: see {call.request_id!r} in its log"
            ).to_status()
        finally:
            self._calls.discard(call)
            self._record(call, method, span, quiet=kind != "work")
        if error is not None:
            # gRPC logs a traceback if the client has gone in the meantime.
            try:
                await context.abort(error.code, error.details, error.trailing_metadata)
            except grpc.aio.InternalError as gone:
                raise asyncio.CancelledError from gone

    async def watch_readers(self) -> None:
        """One sweep costs less than a timer for every write."""
        limit = self._settings.slow_reader_seconds
        while True:
            await asyncio.sleep(min(limit / 4, 1.0))
            long_ago = time.monotonic() - limit
            for call in [
                c for c in self._calls if c.writing_since is not None and c.writing_since < long_ago
            ]:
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
            raise RequestError(
                "OVERLOADED", f"{limit} requests are in flight, which is the limit", limit=limit
            )
        self._calls.add(call)

    def _record(self, call: Call, method: str, span: Span, quiet: bool) -> None:
        """Without the failure's message, which may quote the request."""
        now = time.monotonic()
        facts = {"request_id": call.request_id, "tenant": call.tenant}
        facts |= {field.name: count for field, count in call.usage.ListFields()}
        self._metrics.count_call(method, call.failure, call.usage)
        span.end(now, facts, call.failure)
        report = log.debug if quiet and not call.failure else log.info
        report(method, outcome=call.failure or "OK", seconds=round(now - call.started, 4), **facts)
