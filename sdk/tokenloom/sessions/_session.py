"""One session: raw requests, and the contexts that are built on them."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

from tokenloom._naming import naming
from tokenloom.sessions._context import AsyncContext
from tokenloom.sessions._lane import Lane
from tokenloom.sessions._opening import opens
from tokenloom.sessions._stream import Reply, SessionStream
from tokenloom.v1 import common_pb2, inference_pb2, session_pb2


class AsyncSession:
    """Tasks may share it. When it closes, the server frees all that it holds but snapshots."""

    def __init__(self, stream: SessionStream, info: session_pb2.SessionInfo) -> None:
        self._stream = stream
        self.info = info
        self.model = stream.model

    @classmethod
    async def _start(
        cls, stream: SessionStream, models: Sequence[inference_pb2.Model], model: str, near_snapshot: str
    ) -> Self:
        try:
            reply = await stream.send(start={"model": model, "near_snapshot": near_snapshot})
            await stream.failure(reply)
            info = reply.result().session
        except BaseException:
            await stream.close(wait=False)
            raise
        stream.model = next((each for each in models if each.name == model), models[0])
        stream.max_in_flight = info.max_in_flight
        return cls(stream, info)

    async def send(self, *, after: Iterable[Reply] = (), **fields: Any) -> Reply:
        """Sends an OpenRequest with these fields, as messages or dicts. Await the reply for its response."""
        return await self._stream.send(after, **fields)

    @opens
    async def context(
        self,
        tokens: Iterable[int] = (),
        *,
        snapshot: str | None = None,
        adapter: str | common_pb2.Adapter | None = None,
        priority: Literal["low", "normal", "high"] = "normal",
    ) -> AsyncContext:
        """A new sequence: what a context exported as `snapshot`, if anything, and then `tokens`."""
        with naming("priority"):
            level = session_pb2.OpenRequest(priority=f"PRIORITY_{priority.upper()}").priority
        adapter = common_pb2.Adapter(name=adapter) if isinstance(adapter, str) else adapter
        context = AsyncContext(Lane(self._stream, level), adapter)
        try:
            if snapshot is not None:
                await context._restore(snapshot)
            await context.fill(tokens)
        except BaseException:
            await context.aclose()
            raise
        return context

    async def drop_snapshot(self, name: str) -> None:
        async with self.context() as context:
            await context._lane.wait(await context._lane.send(0, drop_snapshot={"name": name}))

    async def aclose(self) -> None:
        """Waits for the requests that have been sent."""
        await self._stream.close(wait=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        await self._stream.close(wait=error_type is None)
