"""Sends the load to any server of OpenAI's API. A general client would cost more CPU than the server does."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlsplit

import httptools
import orjson

import tokenloom
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_cli.bench.report import Trace

_OUTPUT_KEYS = ("text", "content", "reasoning_content", "reasoning", "tool_calls")


class HttpFailure(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(f"{reason}: {message}")
        self.reason, self.message = reason, message


class HttpStreams:
    """`address` is a URL, with or without its /v1. Connections are kept for the next request."""

    def __init__(self, address: str, token: str | None = None, tls: tokenloom.Tls | None = None) -> None:
        url = urlsplit(address)
        if not url.hostname or url.username or (tls and url.scheme != "https"):
            raise ValueError(
                f"--address must be like http://HOST:PORT, and https:// with TLS, not {address!r}."
            )
        self._place = url.hostname, url.port or (443 if url.scheme == "https" else 80)
        self._root = quote(url.path.rstrip("/").removesuffix("/v1"), "/%") + "/v1"
        self._headers = f"Host: {url.netloc}\r\nContent-Type: application/json\r\n"
        if token is not None:
            if not ((token := token.strip("\ufeff \t\r\n")).isascii() and token.isprintable()):
                raise ValueError("the token must be printable ASCII")
            self._headers += f"Authorization: Bearer {token}\r\n"
        self._tls = _context(tls or tokenloom.Tls()) if url.scheme == "https" else None
        self._server_name = tls.server_name if tls else None
        self._idle: list[_ClientConnection] = []

    async def open(self, connections: int) -> None:
        self._idle += [await self._connect() for _ in range(connections)]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.close()

    async def models(self) -> list[dict[str, Any]]:
        body = bytearray()
        await self._exchange(self._request("GET", "/models", b""), body.extend)
        try:
            return [card for card in orjson.loads(body)["data"] if card["id"]]
        except (ValueError, LookupError, TypeError):
            raise HttpFailure("BAD_ANSWER", f"{self._root}/models gave no list of models") from None

    def encode(self, request: pb.GenerateRequest) -> bytes:
        """Only the prompt, the token limit, the temperature, the model and the salt."""
        prompt = request.prompt
        body: dict[str, Any] = {
            "model": request.model,
            "max_tokens": request.stopping.max_tokens,
            "ignore_eos": request.stopping.ignore_eos,
            "temperature": request.sampling.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if request.cache_salt:
            body["cache_salt"] = request.cache_salt
        if prompt.HasField("chat"):
            path, body["messages"] = "/chat/completions", [_message(each) for each in prompt.chat.messages]
        else:
            path, body["prompt"] = "/completions", prompt.text or list(prompt.tokens.ids)
        return self._request("POST", path, orjson.dumps(body))

    async def send(self, request: bytes, trace: Trace) -> None:
        rest = b""

        def read_events(data: bytes) -> None:
            nonlocal rest
            *lines, rest = (rest + data).split(b"\n")
            payloads = [line[5:].strip() for line in lines if line.startswith(b"data:")]
            if sum(_note(orjson.loads(each), trace) for each in payloads if each != b"[DONE]"):
                trace.arrivals.append(time.perf_counter())

        try:
            await self._exchange(request, read_events)
            if not trace.counted_tokens:
                raise HttpFailure("BAD_ANSWER", "the stream ended with no usage, so its tokens are unknown")
        except HttpFailure as failure:
            trace.reason, trace.message = failure.reason, failure.message

    def _request(self, method: str, path: str, body: bytes) -> bytes:
        head = f"{method} {self._root}{path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n\r\n"
        return head.encode() + body

    async def _connect(self) -> "_ClientConnection":
        loop = asyncio.get_running_loop()
        try:
            return (
                await loop.create_connection(
                    _ClientConnection, *self._place, ssl=self._tls, server_hostname=self._server_name
                )
            )[1]
        except OSError as error:
            raise HttpFailure(
                "UNAVAILABLE", "can't connect to {}:{}: {}".format(*self._place, error)
            ) from None

    async def _exchange(self, request: bytes, on_body: Callable[[bytes], None]) -> None:
        reused = bool(self._idle)
        connection = self._idle.pop() if reused else await self._connect()
        try:
            await connection.exchange(request, on_body)
        except HttpFailure:
            connection.transport.close()
            if connection.status or not reused:
                raise
            # The server had closed it while it was idle.
            await self._exchange(request, on_body)
        else:
            self._idle.append(connection)


class _ClientConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.status = 0
        self._parser = httptools.HttpResponseParser(self)
        self._refusal = bytearray()
        self._on_body: Callable[[bytes], None] = self._refusal.extend
        self._outcome: asyncio.Queue[HttpFailure | None] = asyncio.Queue()

    async def exchange(self, request: bytes, on_body: Callable[[bytes], None]) -> None:
        self.status, self._on_body = 0, on_body
        if not self.transport.is_closing():
            self.transport.write(request)
        if failure := await self._outcome.get():
            raise failure

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, _: Exception | None) -> None:
        self._outcome.put_nowait(HttpFailure("UNAVAILABLE", "the connection closed before the answer ended"))

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            cause = error.__context__ or error
            other = HttpFailure("BAD_ANSWER", f"the answer isn't OpenAI's over HTTP/1.1: {cause}")
            self._outcome.put_nowait(cause if isinstance(cause, HttpFailure) else other)

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        if self.status != 200:
            self._on_body = self._refusal.extend

    def on_body(self, data: bytes) -> None:
        self._on_body(data)

    def on_message_complete(self) -> None:
        if self.status == 200:
            self._outcome.put_nowait(None)
            return
        message = self._refusal[:300].decode(errors="replace")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = orjson.loads(self._refusal)["error"]["message"]
        self._outcome.put_nowait(HttpFailure(f"HTTP {self.status}", message))


def _note(chunk: dict[str, Any], trace: Trace) -> bool:
    """Takes the chunk's usage. True if it holds output, which one that only names the role doesn't."""
    if error := chunk.get("error"):
        raise HttpFailure(str(error.get("code") or "STREAM_FAILED").upper(), str(error.get("message")))
    if usage := chunk.get("usage"):
        trace.prompt_tokens, trace.counted_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return any(any(map(choice.get("delta", choice).get, _OUTPUT_KEYS)) for choice in chunk.get("choices", ()))


def _message(message: pb.ChatMessage) -> dict[str, Any]:
    fields = {
        "reasoning_content": message.reasoning,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments_json}}
            for c in message.tool_calls
        ],
    }
    content = message.content or "".join(part.text for part in message.parts)
    return {"role": message.role, "content": content} | {key: value for key, value in fields.items() if value}


def _context(tls: tokenloom.Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca)
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    return context
