"""What the two clients share: their settings, their channel, and starting a call on it."""

import math
import os
import threading
import time
from collections.abc import Mapping
from typing import Any, TypeVar

import grpc

from tokenloom._addresses import is_loopback
from tokenloom._calls import UnaryCall
from tokenloom._errors import DeadlineExceededError, TokenloomError, UnavailableError
from tokenloom._retries import Attempts
from tokenloom._streams import AsyncStream, Restart, Stream
from tokenloom._tls import Tls

S = TypeVar("S", Stream, AsyncStream)

DEFAULT_ADDRESS = "127.0.0.1:50051"

_CHANNEL_OPTIONS: dict[str, int | str] = {
    # The server limits requests; an answer is as large as the request asked for.
    "grpc.max_receive_message_length": -1,
    # A long Generate is silent, and a proxy or a dead peer must not leave it hanging.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
    # By default gRPC backs off to two minutes, and shares that state between channels.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 2000,
    "grpc.use_local_subchannel_pool": 1,
}
# gRPC takes a deadline that overflows for one that has passed.
_LONGEST_TIMEOUT_SECONDS = 1e8


class BaseClient:
    # `grpc` or `grpc.aio`, whose channels are made and called alike.
    _grpc: Any

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        metadata: Mapping[str, str | bytes] | None = None,
        token: str | None = None,
        tls: Tls | grpc.ChannelCredentials | None = None,
        channel_options: Mapping[str, int | str] | None = None,
        max_retries: int = 0,
    ) -> None:
        """Connects on the first call. A call may set its own `timeout`, `metadata` and `max_retries`."""
        self.address = address
        self._timeout = timeout
        self._max_retries = max_retries
        self._metadata = dict(metadata or {})
        if token is not None:
            self._metadata["authorization"] = _bearer(token)
        self._credentials = tls.credentials() if isinstance(tls, Tls) else tls
        options = dict(_CHANNEL_OPTIONS)
        if is_loopback(address):
            # A proxy would take it for its own machine.
            options["grpc.enable_http_proxy"] = 0
        if isinstance(tls, Tls) and tls.server_name:
            options["grpc.ssl_target_name_override"] = tls.server_name
        self._channel_options = list({**options, **(channel_options or {})}.items())
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._channel: Any = None
        self._channel_pid = 0

    def _connect(self) -> Any:
        with self._lock:
            if self._closed.is_set():
                raise RuntimeError("the client is closed")
            if self._channel is None:
                self._channel, self._channel_pid = self._open_channel(), os.getpid()
            elif self._channel_pid != os.getpid():
                # The two processes would share one connection, and hang or read each other's answers.
                raise RuntimeError(
                    "this client was used before the process forked: spawn workers, or fork before any call"
                )
            return self._channel

    def _open_channel(self) -> Any:
        if self._credentials is None:
            return self._grpc.insecure_channel(self.address, self._channel_options)
        return self._grpc.secure_channel(self.address, self._credentials, self._channel_options)

    def _release(self) -> Any:
        """Closes the client to new calls. Returns the channel, if this process has one to close."""
        with self._lock:
            self._closed.set()
            return self._channel if self._channel_pid == os.getpid() else None

    def _attempts(self, options: Mapping[str, Any]) -> Attempts:
        retries = options.get("max_retries")
        return Attempts(
            self._max_retries if retries is None else retries, self.call_arguments(options)["timeout"]
        )

    def _attempt_arguments(self, options: Mapping[str, Any], attempts: Attempts) -> dict[str, Any]:
        return self.call_arguments({**options, "timeout": attempts.seconds_left()})

    def _start(self, call: UnaryCall[Any], attempts: Attempts, *, streaming: bool = False) -> Any:
        channel = self._connect()
        method = (channel.unary_stream if streaming else channel.unary_unary)(
            call.method, type(call.request).SerializeToString, call.response_type.FromString
        )
        return method(call.request, **self._attempt_arguments(call.options, attempts))

    def call_arguments(self, options: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The `timeout` and `metadata` keywords, token included, for a stub's call on `channel`."""
        options = options or {}
        timeout = options.get("timeout")
        timeout = _seconds(self._timeout if timeout is None else timeout)
        pairs = [*self._metadata.items(), *(options.get("metadata") or {}).items()]
        # gRPC takes only lower-case keys.
        metadata = {key.lower(): value for key, value in pairs}
        return {
            "timeout": timeout if timeout < _LONGEST_TIMEOUT_SECONDS else None,
            "metadata": tuple(metadata.items()),
        }

    def _stream(self, kind: type[S], call: UnaryCall[None]) -> S:
        attempts = self._attempts(call.options)

        def start() -> Any:
            return None if self._closed.is_set() else self._start(call, attempts, streaming=True)

        restart = Restart(lambda error: attempts.pause_after(call.refine(error)), start)
        return kind(self._start(call, attempts, streaming=True), call.options.get("n") or 1, restart)


class ReadinessWait:
    """The pacing of `wait_until_ready`."""

    def __init__(self, timeout: float | None) -> None:
        self._deadline = time.monotonic() + _seconds(timeout)

    def check_seconds(self) -> float:
        """Even the last check gets time to be answered."""
        return min(max(self._deadline - time.monotonic(), 1.0), 10.0)

    def pause_after(self, error: TokenloomError) -> float:
        """Raises the error if waiting can't mend it, or time is up."""
        remaining = self._deadline - time.monotonic()
        if remaining <= 0 or not isinstance(error, UnavailableError | DeadlineExceededError):
            raise error
        return min(remaining, 0.1)


def _bearer(token: str) -> str:
    # A token read from a file brings its line ending along. gRPC's own refusal would quote the token.
    token = token.strip("\ufeff \t\r\n")
    if not (token and token.isascii() and token.isprintable()):
        raise ValueError("the token must be printable ASCII, and not empty")
    return f"Bearer {token}"


def _seconds(timeout: float | None) -> float:
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout is NaN")
    return math.inf if timeout is None else timeout
