"""Carries one session between its client and its executor, which checks and answers every request."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from google.rpc import code_pb2

from tokenloom.v1 import inference_pb2, session_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import MAX_MESSAGE_BYTES, MAX_NAME_LENGTH
from tokenloom_frontend.core.call import Call, Writer
from tokenloom_frontend.executors.link import ExecutorLink
from tokenloom_frontend.executors.receiver import Receiver

# How a door reads the client's next request: None after its last, and RequestError for a damaged one.
Reader = Callable[[], Awaitable[session_pb2.OpenRequest | None]]
# The executor refuses a request whose response would be larger than about this.
_MOST_RESPONSE_BYTES = 8 << 20
_MOST_OUTPUTS = 1 << 14
_USUAL_TOP_K = 32


class _Unanswered(NamedTuple):
    # Of the request and its response.
    size: int
    # What the tenant is charged if the request succeeds.
    prompt_tokens: int = 0
    completion_tokens: int = 0


class SessionRelay(Receiver):
    def __init__(self, call: Call, link: ExecutorLink) -> None:
        assert link.welcome is not None
        self._call = call
        self._link = link
        self._id = link.attach(self)
        self._max_in_flight = link.welcome.session_limits.max_in_flight
        self._model = link.welcome.model
        self._answered = asyncio.Event()
        # A request counts until its response is written. So if a client stops reading, we stop too.
        self._unanswered = 0
        self._unanswered_bytes = 0
        # A client may use an id twice. The executor answers both, and refuses the second.
        self._by_id: dict[int, list[_Unanswered]] = {}
        self._half_closed = False
        # None stands for the client's half-close.
        self._events: asyncio.Queue[session_pb2.OpenResponse | RequestError | None] = asyncio.Queue()

    async def run(self, first: list[session_pb2.OpenRequest], reader: Reader, writer: Writer) -> None:
        """Takes the first request out of its list, so that a long session doesn't keep it."""
        new = executor_pb2.NewSession(
            id=self._id, name=uuid.uuid4().hex, tenant=self._call.account.to_proto()
        )
        self._link.send(executor_pb2.LinkRequest(new_sessions=[new]))
        self._call.on_interrupt = self.failed
        forwarding = asyncio.create_task(self._forward(first.pop(), reader))
        try:
            while self._unanswered or not self._half_closed:
                event = await self._events.get()
                if isinstance(event, RequestError):
                    raise event
                if event is not None:
                    size = self._settle(event.id, event.HasField("failure"))
                    await self._call.write(writer, event)
                    self._call.holding.grow(-size)
                    self._unanswered -= 1
                    self._unanswered_bytes -= size
                    self._answered.set()
        except RequestError as error:
            # The client pays for what it left running, but not for what the service lost.
            self._settle_all(failed=error.code == code_pb2.UNAVAILABLE)
            raise
        finally:
            self._settle_all(failed=False)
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
            self._send(request)
            del request
            while self._unanswered >= self._max_in_flight or self._unanswered_bytes > MAX_MESSAGE_BYTES:
                self._answered.clear()
                await self._answered.wait()
            await self._link.wait_for_room()
            try:
                request = await reader()
            except RequestError as error:
                self.failed(error)
                return
        if request is None:
            self._half_closed = True
            self._events.put_nowait(None)

    def _send(self, request: session_pb2.OpenRequest) -> None:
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
            request, cost = session_pb2.OpenRequest(id=request.id, queue=request.queue), _Unanswered(0)
            refusal = error.to_failure()
        account.spend(cost.prompt_tokens + cost.completion_tokens)
        self._unanswered += 1
        self._unanswered_bytes += cost.size
        self._by_id.setdefault(request.id, []).append(cost)
        entry = executor_pb2.SessionRequest(session_id=self._id, request=request, refusal=refusal)
        self._link.send(executor_pb2.LinkRequest(session_requests=[entry]))

    def _settle(self, request_id: int, failed: bool) -> int:
        """Bills a request, and returns the bytes that it holds."""
        costs = self._by_id[request_id]
        size, prompt, completion = costs.pop(-1 if failed else 0)
        if not costs:
            del self._by_id[request_id]
        if prompt or completion:
            usage = inference_pb2.Usage(prompt_tokens=prompt, completion_tokens=completion)
            self._call.bill(inference_pb2.Usage() if failed else usage, prompt + completion)
        return size

    def _settle_all(self, failed: bool) -> None:
        for request_id in [number for number, costs in self._by_id.items() for _ in costs]:
            self._settle(request_id, failed)


def _cost(request: session_pb2.OpenRequest, model: inference_pb2.Model) -> _Unanswered:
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
    return _Unanswered(size, min(prompt, model.max_batch_tokens), sum(o.HasField("sample") for o in outputs))
