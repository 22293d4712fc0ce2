"""One executor, as a frontend sees it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

import grpc

from tokenloom_common import executor_pb2, executor_pb2_grpc
from tokenloom_common.failures import RequestError
from tokenloom_common.settings import FrontendSettings
from tokenloom_common.statuses import from_status
from tokenloom_common.tls import executor_credentials
from tokenloom_common.transport import PROTOCOL_VERSION, keepalive_options
from tokenloom_frontend.executors.link import ExecutorLink
from tokenloom_frontend.text.model import TextModel

_QUERY_SECONDS = 8.0


class Dialer:
    """What all links to one model's executors have in common."""

    def __init__(self, settings: FrontendSettings, text: TextModel) -> None:
        hello = executor_pb2.Hello(
            protocol_version=PROTOCOL_VERSION,
            config_digest=text.config_digest,
            token_count=len(text.pieces),
            missing_token_ids=text.missing_ids,
        )
        self.bulk_hello = executor_pb2.LinkRequest(hello=hello).SerializeToString()
        hello.token_pieces.extend(text.pieces)
        hello.special_token_ids.extend(text.special_ids)
        self.tokens_hello = executor_pb2.LinkRequest(hello=hello).SerializeToString()
        self._credentials = executor_credentials(settings)
        self._options: list[tuple[str, int | str]] = [
            # An answer's size is limited where it is asked for. A limit here would end everyone's link.
            ("grpc.max_receive_message_length", -1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            # Each channel gets a connection of its own.
            ("grpc.use_local_subchannel_pool", 1),
            *keepalive_options(settings.executor_timeout_seconds),
        ]

    def dial(self, address: str, name: str) -> grpc.aio.Channel:
        """The executor's certificate must be for `name`, the HOST:PORT that led to `address`."""
        if self._credentials is None:
            return grpc.aio.insecure_channel(address, self._options)
        options = [*self._options, ("grpc.ssl_target_name_override", name)]
        return grpc.aio.secure_channel(address, self._credentials, options)


class Peer:
    def __init__(self, address: str, name: str, dialer: Dialer, on_change: Callable[[], None]) -> None:
        self.address = address
        # False once its name no longer leads to it. It then only finishes the work that it has.
        self.listed = True
        # Unary calls in flight. Closing the channel would cancel the tasks that wait for them.
        self.open_calls = 0
        self._channels = [dialer.dial(address, name) for _ in range(2)]
        self.tokens = ExecutorLink(self._channels[0], address, dialer.tokens_hello, on_change)
        self.bulk = ExecutorLink(self._channels[1], address, dialer.bulk_hello, on_change)
        self._stub = executor_pb2_grpc.ExecutorServiceStub(self._channels[1])

    @property
    def ready(self) -> bool:
        return self.listed and self.tokens.ready and self.bulk.ready

    @property
    def load(self) -> int:
        return len(self.tokens.receivers) + len(self.bulk.receivers)

    @property
    def context_length(self) -> int:
        return self.tokens.welcome.model.context_length if self.tokens.welcome else 0

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.tokens.run())
                tasks.create_task(self.bulk.run())
        finally:
            for channel in self._channels:
                await channel.close()

    async def stats(self) -> executor_pb2.GetStatsResponse:
        """Empty, but for the address, if the executor doesn't answer."""
        answer = executor_pb2.GetStatsResponse()
        if self.bulk.welcome is not None:
            with self._calling(), contextlib.suppress(grpc.RpcError):
                answer = await self._stub.GetStats(executor_pb2.GetStatsRequest(), timeout=_QUERY_SECONDS)
        answer.stats.address = self.address
        answer.stats.ready &= self.ready
        return answer

    async def discover(self, request: executor_pb2.DiscoverRequest) -> executor_pb2.DiscoverResponse | None:
        """None if the executor doesn't answer."""
        answer: executor_pb2.DiscoverResponse | None = None
        with self._calling(), contextlib.suppress(grpc.RpcError):
            answer = await self._stub.Discover(request, timeout=_QUERY_SECONDS)
        return answer

    async def administer(self, request: executor_pb2.AdministerRequest) -> None:
        try:
            with self._calling():
                await self._stub.Administer(request)
        except grpc.aio.AioRpcError as error:
            lost = RequestError("EXECUTOR_LOST", f"executor {self.address} failed: {error.details()}")
            raise from_status(error) or lost from error

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self.open_calls += 1
        try:
            yield
        finally:
            self.open_calls -= 1
