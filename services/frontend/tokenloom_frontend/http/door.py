"""What every request with a token goes through: access, its body, the core, and the answer or the error."""

import contextlib
import uuid
from collections.abc import Awaitable, Callable, Iterator
from http import HTTPStatus
from typing import Any

import orjson
import structlog
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import MAX_MESSAGE_BYTES, MAX_NAME_LENGTH
from tokenloom_frontend.core import limits
from tokenloom_frontend.core.call import Caller
from tokenloom_frontend.core.catalog import Catalog
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.core.inference import InferenceCalls
from tokenloom_frontend.core.workers import Workers
from tokenloom_frontend.http.backend import CoreBackend
from tokenloom_frontend.http.replies import HttpReply
from tokenloom_frontend.openai.backend import NamedWeights
from tokenloom_frontend.openai.errors import refusal
from tokenloom_frontend.openai.exchange import Exchange, StreamableExchange
from tokenloom_frontend.text.json_fields import parse_json
from tokenloom_frontend.text.limits import check_count

# Room for the most ids that a request may hold.
MAX_BODY_VALUES = 1_100_000
# Each becomes a pydantic model, at many times the cost of a value.
MAX_BODY_OBJECTS = 200_000
_BYTES_A_VALUE = 64
# A shorter body is read in less time than the trip to a thread and back.
_INLINE_BYTES = 4 << 10
# A larger answer outweighs the message that the core counted, and stays until its client has read it.
_LARGE_ANSWER_BYTES = 1 << 20

log = structlog.get_logger()


class AsgiEndpoint:
    """Starlette gives an object, unlike a function, the connection itself."""

    def __init__(self, serve: Callable[[Request, HttpReply], Awaitable[None]]) -> None:
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = HttpReply(receive, send, _request_id(Headers(scope=scope)))
        with contextlib.suppress(ClientDisconnect):
            try:
                with _own_faults(reply):
                    await self._serve(Request(scope, reply.receive), reply)
            except RequestError as error:
                if reply.begun:
                    # Left unfinished, the connection closes, and the client can't take a part for the whole.
                    return
                # The traceback's frames would keep the body until the cycle collector ran.
                await reply.error(error.with_traceback(None))
            await reply.end()


class HttpDoor:
    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        self._gate = gate
        self._calls = InferenceCalls(catalog, gate)
        self._names = {model.name: NamedWeights(model.name) for model in catalog}

    def endpoint(self, kind: type[Exchange], **arguments: Any) -> AsgiEndpoint:
        """`arguments` go to each exchange, after the body and the request's id."""

        async def serve(request: Request, reply: HttpReply) -> None:
            with (
                self._gate.receive(request.headers, kind.rpc, request_id=reply.request_id) as caller,
                _own_faults(reply),
            ):
                backend = CoreBackend(self._calls, self._gate.workers, caller, self._names)

                def translate(value: object) -> Exchange:
                    return kind(kind.schema.read(value), reply.request_id, **arguments)

                if request.method == "POST":
                    exchange = await _read(request, caller, self._gate.workers, translate)
                else:
                    exchange = translate(request.path_params)
                with reply.until_disconnect():
                    await _answer(exchange, backend, caller, reply)

        return AsgiEndpoint(serve)


@contextlib.contextmanager
def _own_faults(reply: HttpReply) -> Iterator[None]:
    try:
        yield
    except (RequestError, ClientDisconnect):
        raise
    except Exception:
        log.exception("a call failed", request_id=reply.request_id)
        raise RequestError(
            "FRONTEND_FAILED", f"the frontend failed: see {reply.request_id!r} in its log"
        ) from None


def _request_id(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    # It goes back in a header, so one that couldn't is replaced.
    usable = 0 < len(given) <= MAX_NAME_LENGTH and given.isascii() and given.isprintable()
    return given if usable else uuid.uuid4().hex


async def _read(
    request: Request, caller: Caller, workers: Workers, translate: Callable[[object], Exchange]
) -> Exchange:
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "the body can't have a Content-Encoding")
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        _check_size(len(body) + len(chunk))
        # Once as it came, and once as a message.
        caller.holding.grow(2 * len(chunk))
        body += chunk
    if len(body) < _INLINE_BYTES:
        return translate(_parse(body))
    values = await workers.run(len(body), lambda: _count_values(body))
    caller.holding.grow(values * _BYTES_A_VALUE)
    return await workers.run(len(body), lambda: translate(_parse(body)))


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        message = f"the body has more than {MAX_MESSAGE_BYTES} bytes, the limit"
        raise refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def _count_values(body: bytearray) -> int:
    check_count("body", body.count(b"{"), MAX_BODY_OBJECTS, "opening braces")
    return limits.check_json_size([body], "body", MAX_BODY_VALUES)


def _parse(body: bytearray) -> object:
    try:
        return parse_json(body.decode())
    except UnicodeEncodeError:
        problem = "a string holds half of a surrogate pair"
    except ValueError as error:
        problem = str(error)
    raise RequestError("BAD_FIELD", f"the body isn't valid JSON: {problem}")


async def _answer(exchange: Exchange, backend: CoreBackend, caller: Caller, reply: HttpReply) -> None:
    if not (isinstance(exchange, StreamableExchange) and exchange.streamed):
        with exchange.naming_fields():
            content = orjson.dumps(await exchange.answer(backend))
        if len(content) > _LARGE_ANSWER_BYTES:
            caller.holding.grow(len(content))
        await reply.whole(content)
        return
    try:
        with exchange.naming_fields():
            await exchange.stream(backend, reply.events)
    except RequestError as error:
        if not reply.begun:
            raise
        await reply.events(exchange.failure_events(error))
