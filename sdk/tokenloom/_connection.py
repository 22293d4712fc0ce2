"""What the two clients share: their settings, their channel, and starting a call on it."""

import math
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

import grpc

from tokenloom._calls import UnaryCall
from tokenloom._errors import DeadlineExceededError, TokenloomError, UnavailableError
from tokenloom._tls import Tls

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
    ) -> None:
        """Connects on the first call. `timeout` and `metadata` are the defaults for every call."""
        self.address = address
        self._timeout = timeout
        self._metadata = dict(metadata or {})
        if token is not None:
            self._metadata["authorization"] = _bearer(token)
        self._credentials = tls.credentials() if isinstance(tls, Tls) else tls
        self._channel_options = list({**_CHANNEL_OPTIONS, **(channel_options or {})}.items())
        self._lock = threading.Lock()
        self._closed = False
        self._channel: Any = None
        self._channel_pid = 0

    def _connect(self) -> Any:
        with self._lock:
            if self._closed:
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
            self._closed = True
            return self._channel if self._channel_pid == os.getpid() else None

    def _start(self, call: UnaryCall[Any], *, streaming: bool = False) -> Any:
        channel = self._connect()
        method = (channel.unary_stream if streaming else channel.unary_unary)(
            call.method, type(call.request).SerializeToString, call.response_type.FromString
        )
        return method(call.request, **self.call_arguments(call.options))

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
