"""The executor's end of one frontend's stream."""

import queue
from collections.abc import Iterator
from functools import cached_property
from typing import Protocol

from tokenloom.executor.v1 import executor_pb2
from tokenloom.internal.failures import RequestError
from tokenloom.v1 import common_pb2
from tokenloom_executor.constraints import Grammars, grammars_for


class Work(Protocol):
    """Anything that a frontend has started under an id."""

    def abort(self) -> None:
        """Ends it without a word."""

    def report(self, news: executor_pb2.Step, failure: common_pb2.Failure) -> None:
        """Writes the failure where the frontend expects it, and changes nothing else."""


class Link:
    """Collects what a step did for one frontend, to send as one message.

    The outbox can't grow without bound: sequences pause without credit, and the rest is asked for.
    """

    def __init__(self, hello: executor_pb2.Hello) -> None:
        self.hello = hello
        self.token_count = hello.token_count
        self.work: dict[int, Work] = {}
        # Lists are far cheaper to append to than a message, and every token goes through these two.
        self.sequence_ids: list[int] = []
        self.token_ids: list[int] = []
        self._news: executor_pb2.Step | None = None
        self._outbox: queue.SimpleQueue[executor_pb2.LinkResponse | None] = queue.SimpleQueue()

    @cached_property
    def grammars(self) -> Grammars:
        return grammars_for(self.hello)

    @property
    def news(self) -> executor_pb2.Step:
        """The rest of the next message."""
        if self._news is None:
            self._news = executor_pb2.Step()
        return self._news

    def flush(self) -> None:
        if self._news is None and not self.token_ids:
            return
        response = executor_pb2.LinkResponse(step=self._news)
        response.step.sequence_ids.extend(self.sequence_ids)
        response.step.token_ids.extend(self.token_ids)
        self._news = None
        self.sequence_ids.clear()
        self.token_ids.clear()
        self.send(response)

    def send(self, response: executor_pb2.LinkResponse) -> None:
        self._outbox.put(response)

    def hang_up(self, error: RequestError | None = None) -> None:
        """Ends the stream after what is already queued, failing all open work if there is an error.

        Any thread may call it, even while the engine's is stuck.
        """
        if error is not None:
            response = executor_pb2.LinkResponse()
            for work in list(self.work.values()):
                work.report(response.step, error.to_failure())
            self.send(response)
        self._outbox.put(None)

    def responses(self) -> Iterator[executor_pb2.LinkResponse]:
        return iter(self._outbox.get, None)
