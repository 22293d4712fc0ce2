"""The HTTP port: uvicorn's connections on the frontend's own event loop, with limits on slow clients."""

import asyncio
import logging
import socket
import ssl
import sys
from http import HTTPStatus
from typing import Any

import h11
import orjson
import structlog
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from tokenloom_common.ports import check_port, join_address
from tokenloom_common.settings import FrontendSettings
from tokenloom_frontend.core import limits
from tokenloom_frontend.core.catalog import Catalog
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.http.app import make_app
from tokenloom_frontend.http.origins import OriginGuard
from tokenloom_frontend.openai.errors import error_body, refusal

MAX_HEADER_BYTES = 64 << 10
# Longer than clients and proxies keep an idle connection, so that it is they who close it.
IDLE_SECONDS = 620
# After the core has given a slow reader up, it has this long to come back for the error.
_GRACE_SECONDS = 10

log = structlog.get_logger()


class HttpServer:
    def __init__(self, settings: FrontendSettings, catalog: Catalog, gate: Gate) -> None:
        self._settings = settings
        self._config = Config(
            OriginGuard(make_app(catalog, gate), settings.allow_origin),
            interface="asgi3",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            access_log=False,
            log_config=None,
            # Its warnings are about clients' faults, and the core logs each call.
            log_level=logging.CRITICAL,
            timeout_keep_alive=IDLE_SECONDS,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        )
        self._state = ServerState()

    async def start(self, port: int, tls: ssl.SSLContext | None) -> None:
        settings = self._settings
        check_port(settings.host, port)
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: _TimedConnection(settings, self._config, self._state),
            settings.host.strip("[]"),
            port,
            backlog=socket.SOMAXCONN,
            ssl=tls,
        )
        log.info("listening for HTTP", address=join_address(settings.host, port))

    async def stop(self, seconds: float) -> None:
        """For after the drain. The last answers get this long to leave."""
        self._listener.close()
        for connection in list(self._state.connections):
            connection.shutdown()
        deadline = asyncio.get_running_loop().time() + seconds
        while self._state.connections and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.02)
        for connection in list(self._state.connections):
            connection.transport.abort()


class _TimedConnection(H11Protocol):
    """Ends a connection whose request trickles in, or whose answer isn't read.

    uvicorn's other parser has no limit on headers, and loses the body of a request that offers to upgrade
    to HTTP/2, as those of Java's client do.
    """

    def __init__(self, settings: FrontendSettings, config: Config, state: ServerState) -> None:
        super().__init__(config, state, {})
        self._settings = settings
        self._arrival: asyncio.TimerHandle | None = None
        self._departure: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_request(True)
        if sys.platform == "linux":
            # A caller whose machine has vanished closes nothing, and its work must still be dropped.
            connection = transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (
                (socket.TCP_KEEPIDLE, 15),
                (socket.TCP_KEEPINTVL, 15),
                (socket.TCP_KEEPCNT, 3),
            ):
                connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._await_request(False)
        self.resume_writing()

    def handle_events(self) -> None:
        super().handle_events()
        state = self.conn.their_state
        self._await_request(
            state is h11.SEND_BODY or (state is h11.IDLE and bool(self.conn.trailing_data[0]))
        )

    def pause_writing(self) -> None:
        super().pause_writing()
        seconds = self._settings.slow_reader_seconds + _GRACE_SECONDS
        self._departure = self._departure or self.loop.call_later(seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._departure is not None:
            self._departure.cancel()
            self._departure = None

    def send_400_response(self, msg: str) -> None:
        problem = f"the request isn't valid HTTP/1.1, or its headers have over {MAX_HEADER_BYTES} bytes"
        self._hang_up(HTTPStatus.BAD_REQUEST, problem)

    def _await_request(self, waiting: bool) -> None:
        if waiting and self._arrival is None:
            seconds = limits.ARRIVAL_SECONDS
            problem = f"the request didn't arrive within {seconds:g} s"
            self._arrival = self.loop.call_later(seconds, self._hang_up, HTTPStatus.REQUEST_TIMEOUT, problem)
        elif not waiting and self._arrival is not None:
            self._arrival.cancel()
            self._arrival = None

    def _hang_up(self, status: HTTPStatus, problem: str) -> None:
        if self.cycle is not None:
            self.cycle.disconnected = True
        # A client that has sent nothing would take an answer for that of its first request.
        asked = self.conn.their_state is not h11.IDLE or self.conn.trailing_data[0]
        if asked and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = orjson.dumps(error_body(refusal(status, problem)))
            headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(
                f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n\r\n".encode() + body
            )
        self.transport.close()
