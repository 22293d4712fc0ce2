"""Carries one session between its client and its executor, which checks and answers every request.

It keeps each request until it is answered, and a log of what the answered ones did. With both, another
executor can take the session over.
"""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import structlog
from google.rpc import code_pb2

from tokenloom.v1 import common_pb2, inference_pb2, session_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import MAX_MESSAGE_BYTES, MAX_NAME_LENGTH
from tokenloom_frontend.core.call import Call, Writer
from tokenloom_frontend.core.catalog import ServedModel
from tokenloom_frontend.core.replay.failover import SessionFailover
from tokenloom_frontend.core.replay.log import LogBudget, SentRequest, SessionLog
from tokenloom_frontend.executors.link import ExecutorLink
from tokenloom_frontend.executors.peer import Peer
from tokenloom_frontend.executors.receiver import Receiver

# How a door reads the client's next request: None after its last, and RequestError for a damaged one.
Reader = Callable[[], Awaitable[session_pb2.OpenRequest | None]]
# The executor refuses a request whose response would be larger than about this.
_MOST_RESPONSE_BYTES = 8 << 20
_MOST_OUTPUTS = 1 << 14
_USUAL_TOP_K = 32

log = structlog.get_logger()


class _Cost(NamedTuple):
    # Of the request and its response.
    size: int
    # What the tenant is charged if the request succeeds.
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Unanswered(NamedTuple):
    request: SentRequest
    refusal: common_pb2.Failure | None
    cost: _Cost
    # The name that it exports, imports or drops.
    snapshot: str


class SessionRelay(Receiver):
    def __init__(self, call: Call, model: ServedModel, peer: Peer, logs: LogBudget) -> None:
        assert peer.bulk.welcome is not None
        self._call, self._name = call, uuid.uuid4().hex
        # None while the session is moving, and once it has ended.
        self._link: ExecutorLink | None = peer.bulk
        self._id = peer.bulk.attach(self)
        self._max_in_flight = peer.bulk.welcome.session_limits.max_in_flight
        self._idle_seconds = peer.bulk.welcome.session_limits.idle_timeout_seconds
        self._model = peer.bulk.welcome.model
        # By serial, oldest first.
        self._unanswered: dict[int, _Unanswered] = {}
        self._next_serial = 0
        self._last_id: int | None = None
        # A request counts until its response is written. So if a client stops reading, we stop too.
        self._unwritten = self._unwritten_bytes = 0
        self._written = asyncio.Event()
        self._half_closed = False
        # Responses with the bytes that they hold. None stands for the client's half-close.
        self._events: asyncio.Queue[tuple[session_pb2.OpenResponse, int] | Exception | None] = asyncio.Queue()
        self._tasks: dict[str, asyncio.Task[None]] = {}

        self._logs, self._log_megabytes = logs, model.settings.session_log_megabytes
        self._log: SessionLog | None = SessionLog(self._model.page_size)
        self._why_no_log = ""
        self._failover = SessionFailover(model, call, self._name, peer.identity)
        # The first serial that its last executor was the first to see.
        self._first_fresh = 0

    async def run(self, first: list[session_pb2.OpenRequest], reader: Reader, writer: Writer) -> None:
        """Takes the first request out of its list, so that a long session doesn't keep it."""
        assert self._link is not None
        new = executor_pb2.NewSession(id=self._id, name=self._name, tenant=self._call.account.to_proto())
        self._link.send(executor_pb2.LinkRequest(new_sessions=[new]))
        if not self._log_megabytes:
            self._drop_log("--session-log-megabytes is 0")
        self._call.on_interrupt = self._end
        self._tasks["forward"] = asyncio.create_task(self._forward(first.pop(), reader))
        try:
            while self._unwritten or not self._half_closed:
                event = await self._events.get()
                if isinstance(event, Exception):
                    raise event
                if event is not None:
                    response, size = event
                    await self._call.write(writer, response)
                    self._call.holding.grow(-size)
                    self._unwritten -= 1
                    self._unwritten_bytes -= size
                    self._written.set()
        except RequestError as error:
            # The client pays for what it left running, but not for what the service lost.
            self._bill_all(failed=error.code == code_pb2.UNAVAILABLE)
            raise
        finally:
            self._bill_all(failed=False)
            self._call.on_interrupt = None
            self._stop()

    def responded(self, answer: executor_pb2.SessionResponse) -> None:
        request, _, cost, _ = self._unanswered.pop(answer.serial)
        self._bill(cost, answer.response.HasField("failure"))
        self._events.put_nowait((answer.response, cost.size))
        oldest = next(iter(self._unanswered), self._next_serial)
        if oldest >= self._first_fresh:
            self._failover.losses = 0
        if self._log is not None:
            self._log.record(request, answer, self._next_serial)
            self._settle_log(self._log, oldest)

    def failed(self, error: RequestError) -> None:
        # The executor is about to exit, or a lower tier has lost the session's pages.
        if error.reason in ("NO_PROGRESS", "EXECUTOR_LOST"):
            self.lost(crashed=error.reason == "NO_PROGRESS")
        else:
            self._end(error)

    def lost(self, crashed: bool) -> None:
        self._link = None
        if self._log is not None:
            self._settle_log(self._log, self._next_serial)
        if self._log is None:
            self._end(self._failover.lost(f"it had no log, since {self._why_no_log}"))
        else:
            self._tasks["move"] = asyncio.create_task(self._move(self._log, crashed))

    def _end(self, error: Exception) -> None:
        self._stop()
        self._events.put_nowait(error)

    def _stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        if self._link is not None:
            self._link.abort(self._id)
        self._logs.forget(self._drop_log)
        self._link = self._log = None

    async def _move(self, session_log: SessionLog, crashed: bool) -> None:
        timeout = time.monotonic() + self._idle_seconds
        try:
            self._link, self._id = await self._failover.move(
                session_log, crashed, idle=lambda: not self._unanswered and time.monotonic() < timeout
            )
        except Exception as error:
            self._end(error)
            return
        self._link.receivers[self._id] = self
        resumed = session_log.progress.to_proto(self._id, self._last_id)
        unlogged = [] if self._log else [self._id]
        self._link.send(executor_pb2.LinkRequest(resumed_sessions=[resumed], unlogged_session_ids=unlogged))
        for serial, (request, refusal, *_) in self._unanswered.items():
            resent = executor_pb2.Resent(last_id=request.last_id)
            self._transmit(serial, session_pb2.OpenRequest.FromString(request.data), refusal, resent)
        self._first_fresh = self._next_serial
        if not self._unanswered:
            self._failover.losses = 0

    def _settle_log(self, session_log: SessionLog, oldest_unanswered: int) -> None:
        try:
            session_log.settle(oldest_unanswered)
        except (LookupError, ValueError):
            self._drop_log("the executor accepted a request that the log can't follow")
            return
        if session_log.compact() and session_log.size > self._log_megabytes * 2**20:
            self._drop_log(f"it had outgrown --session-log-megabytes, {self._log_megabytes:g}")
        else:
            self._logs.count(self._drop_log, self._call.account.name, session_log.size)

    def _drop_log(self, reason: str) -> None:
        if self._log_megabytes:
            log.warning("a session can no longer move", session=self._name, cause=reason)
        self._logs.forget(self._drop_log)
        self._log, self._why_no_log = None, reason
        if self._link is not None:
            self._link.send(executor_pb2.LinkRequest(unlogged_session_ids=[self._id]))

    async def _forward(self, request: session_pb2.OpenRequest | None, reader: Reader) -> None:
        while request is not None:
            while self._would_change_an_answer(request):
                self._written.clear()
                await self._written.wait()
            self._accept(request)
            del request
            while self._unwritten >= self._max_in_flight or self._unwritten_bytes > MAX_MESSAGE_BYTES:
                self._written.clear()
                await self._written.wait()
            if self._link is not None:
                await self._link.wait_for_room()
            try:
                request = await reader()
            except RequestError as error:
                self._end(error)
                return
        self._half_closed = True
        self._events.put_nowait(None)

    def _would_change_an_answer(self, request: session_pb2.OpenRequest) -> bool:
        """An unanswered request may be sent again, and must then find its snapshot as it did before."""
        if not (request.HasField("export_snapshot") or request.HasField("drop_snapshot")):
            return False
        name = _snapshot_of(request)
        return bool(name) and any(each.snapshot == name for each in self._unanswered.values())

    def _accept(self, request: session_pb2.OpenRequest) -> None:
        account, refusal = self._call.account, None
        try:
            request.priority = account.priority(request.priority)
            if request.HasField("forward"):
                account.check_adapter(request.forward.adapter, "forward.adapter")
                account.check_tokens()
                self._call.facts.adapter = request.forward.adapter.name[:MAX_NAME_LENGTH]
            cost = _cost(request, self._model)
            self._call.holding.grow(cost.size)
        except RequestError as error:
            # The executor reports it in the request's turn, and halts the queue as for any other failure.
            request, cost = session_pb2.OpenRequest(id=request.id, queue=request.queue), _Cost(0)
            refusal = error.to_failure()
        account.spend(cost.prompt_tokens + cost.completion_tokens)
        self._unwritten += 1
        self._unwritten_bytes += cost.size
        sent = SentRequest(request.SerializeToString(), request.queue, self._last_id)
        self._unanswered[self._next_serial] = _Unanswered(sent, refusal, cost, _snapshot_of(request))
        self._transmit(self._next_serial, request, refusal)
        self._next_serial += 1
        self._last_id = max(request.id, self._last_id or 0)

    def _transmit(
        self,
        serial: int,
        request: session_pb2.OpenRequest,
        refusal: common_pb2.Failure | None,
        resent: executor_pb2.Resent | None = None,
    ) -> None:
        if self._link is not None:
            entry = executor_pb2.SessionRequest(
                session_id=self._id, request=request, refusal=refusal, serial=serial, resent=resent
            )
            self._link.send(executor_pb2.LinkRequest(session_requests=[entry]))

    def _bill(self, cost: _Cost, failed: bool) -> None:
        _, prompt, completion = cost
        if prompt or completion:
            usage = inference_pb2.Usage(prompt_tokens=prompt, completion_tokens=completion)
            self._call.bill(inference_pb2.Usage() if failed else usage, prompt + completion)

    def _bill_all(self, failed: bool) -> None:
        while self._unanswered:
            self._bill(self._unanswered.popitem()[1].cost, failed)


def _snapshot_of(request: session_pb2.OpenRequest) -> str:
    named = request.export_snapshot.name or request.import_snapshot.name or request.drop_snapshot.name
    return (named or request.start.near_snapshot)[: MAX_NAME_LENGTH + 1]


def _cost(request: session_pb2.OpenRequest, model: inference_pb2.Model) -> _Cost:
    """A sampled token counts once, as it does in Generate: not again when `last_sampled` feeds it back."""
    # The executor refuses a pass with more of either, and looking at them all would stall the event loop.
    inputs, outputs = (
        request.forward.inputs[: model.max_batch_tokens],
        request.forward.outputs[:_MOST_OUTPUTS],
    )
    prompt = sum(len(part.tokens.ids) or part.HasField("embedding") for part in inputs)
    specs = [output.distribution for output in outputs if output.HasField("distribution")]
    listed = sum(min(spec.top_k or _USUAL_TOP_K, model.vocab_size) + len(spec.token_ids) for spec in specs)
    values = len(request.read_embeddings.handles) * model.hidden_size + 2 * listed + 16 * len(outputs)
    size = request.ByteSize() + min(4 * values, _MOST_RESPONSE_BYTES)
    return _Cost(size, min(prompt, model.max_batch_tokens), sum(o.HasField("sample") for o in outputs))
