"""One executor, as a frontend sees it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

import grpc

from tokenloom_common import executor_pb2, executor_pb2_grpc
from tokenloom_common.failures import RequestError
from tokenloom_common.statuses import from_status
from tokenloom_frontend.executors.dialer import Dialer
from tokenloom_frontend.executors.link import ExecutorLink, Identity

_QUERY_SECONDS = 8.0


class Peer:
    def __init__(self, address: str, name: str, dialer: Dialer, on_change: Callable[[], None]) -> None:
        self.address = address
        # False once its name no longer leads to it. It then only finishes the work that it has.
        self.listed = True
        # Unary calls in flight. Closing the channel would cancel the tasks that wait for them.
        self.open_calls = 0
        self.tokens = ExecutorLink(dialer, address, name, for_tokens=True, on_change=on_change)
        self.bulk = ExecutorLink(dialer, address, name, for_tokens=False, on_change=on_change)

    @property
    def ready(self) -> bool:
        # For a moment after a restart, one link may still be to the old process.
        linked = self.tokens.ready and self.bulk.ready and self.tokens.identity == self.bulk.identity
        return self.listed and linked

    @property
    def identity(self) -> Identity:
        return self.tokens.identity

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
            for link in (self.tokens, self.bulk):
                await link.channel.close()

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

    @property
    def _stub(self) -> executor_pb2_grpc.ExecutorServiceStub:
        return executor_pb2_grpc.ExecutorServiceStub(self.bulk.channel)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self.open_calls += 1
        try:
            yield
        finally:
            self.open_calls -= 1
