"""One request's way back to its client: JSON, server-sent events, or an error."""

import asyncio
import contextlib
import math
from collections.abc import Iterator, Mapping

import orjson
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Send

from tokenloom_common.failures import RequestError
from tokenloom_frontend.openai.errors import error_body, status_of

# A long answer goes out in pieces, so that the connection never holds a second copy of it.
_PIECE_BYTES = 256 << 10
_EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    # Or nginx would hold the events back.
    "x-accel-buffering": "no",
}


class HttpReply:
    def __init__(self, receive: Receive, send: Send, request_id: str) -> None:
        self.request_id = request_id
        self._headers = {"x-request-id": request_id}
        self.begun = False
        self._receive, self._send = receive, send
        self._body_pending = True

    async def receive(self) -> Message:
        message = await self._receive()
        self._body_pending = message.get("more_body", False)
        return message

    @contextlib.contextmanager
    def until_disconnect(self) -> Iterator[None]:
        """For after the body has been read. If the client leaves, the block is cancelled where it waits."""
        task = asyncio.current_task()
        assert task is not None
        inside = True

        async def watch() -> None:
            while (await self.receive())["type"] != "http.disconnect":
                pass
            if inside:
                task.cancel()

        watcher = asyncio.create_task(watch())
        try:
            yield
        except asyncio.CancelledError:
            if watcher.done():
                raise ClientDisconnect from None
            raise
        finally:
            inside = False
            watcher.cancel()

    async def whole(self, content: bytes, status: int = 200, content_type: str = "application/json") -> None:
        await self._start(status, {"content-type": content_type, "content-length": str(len(content))})
        for start in range(0, len(content), _PIECE_BYTES):
            await self._write(content[start : start + _PIECE_BYTES])

    async def events(self, content: bytes) -> None:
        if not self.begun:
            await self._start(200, _EVENT_HEADERS)
        await self._write(content)

    async def error(self, error: RequestError) -> None:
        status = status_of(error)
        if status in (429, 503):
            self._headers["retry-after"] = str(math.ceil(error.retry_seconds or 1))
        if status == 401:
            self._headers["www-authenticate"] = "Bearer"
        # The next try should reach another frontend, and a client may never send the rest of its body.
        if error.reason == "DRAINING" or self._body_pending:
            self._headers["connection"] = "close"
        await self.whole(orjson.dumps(error_body(error)), status)

    async def end(self) -> None:
        # Closing on a body that is still arriving would reset the connection, and lose the answer.
        while self._body_pending:
            await self.receive()
        await self._send({"type": "http.response.body"})

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.begun = True
        pairs = [(name.encode(), value.encode()) for name, value in {**self._headers, **headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _write(self, content: bytes) -> None:
        await self._send({"type": "http.response.body", "body": content, "more_body": True})
