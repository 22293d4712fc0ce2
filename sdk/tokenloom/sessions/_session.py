"""One session: raw requests, and the contexts that are built on them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import grpc

from tokenloom._requests import naming
from tokenloom.sessions._context import Context
from tokenloom.sessions._lane import Lane
from tokenloom.sessions._stream import Reply, SessionStream
from tokenloom.v1 import common_pb2, inference_pb2, session_pb2


class Session:
    """Threads may share it. When it closes, the server frees all that it holds but snapshots."""

    def __init__(
        self,
        channel: grpc.Channel,
        call_arguments: Mapping[str, Any],
        models: Sequence[inference_pb2.Model],
        model: str,
        near_snapshot: str,
    ) -> None:
        self._stream = SessionStream(channel, call_arguments)
        try:
            self.info = self.send(start={"model": model, "near_snapshot": near_snapshot}).result().session
        except BaseException:
            self._stream.close(wait=False)
            raise
        self.model = self._stream.model = next((each for each in models if each.name == model), models[0])
        self._stream.max_in_flight = self.info.max_in_flight

    def send(self, *, after: Iterable[Reply] = (), **fields: Any) -> Reply:
        """Sends an OpenRequest with these fields, as messages or dicts, and doesn't wait for it."""
        return self._stream.send(after, **fields)

    def context(
        self,
        tokens: Iterable[int] = (),
        *,
        snapshot: str | None = None,
        adapter: str | common_pb2.Adapter | None = None,
        priority: Literal["low", "normal", "high"] = "normal",
    ) -> Context:
        """A new sequence: what `Context.export` stored as `snapshot`, if anything, and then `tokens`."""
        with naming("priority"):
            level = session_pb2.OpenRequest(priority=f"PRIORITY_{priority.upper()}").priority
        adapter = common_pb2.Adapter(name=adapter) if isinstance(adapter, str) else adapter
        context = Context(Lane(self._stream, level), adapter)
        try:
            if snapshot is not None:
                context._restore(snapshot)
            context.fill(tokens)
        except BaseException:
            context.close()
            raise
        return context

    def drop_snapshot(self, name: str) -> None:
        with self.context() as context:
            context._lane.wait(context._lane.send(0, drop_snapshot={"name": name}))

    def close(self) -> None:
        """Waits for the requests that have been sent."""
        self._stream.close(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._stream.close(wait=error_type is None)
