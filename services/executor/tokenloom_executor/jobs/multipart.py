"""A request that is answered once, when the jobs for all of its parts have finished."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from tokenloom.v1 import common_pb2, inference_pb2
from tokenloom_executor.jobs.cached import CachedJob
from tokenloom_executor.jobs.encoding import EncodingJob
from tokenloom_executor.jobs.request import Request

PartJob = CachedJob | EncodingJob
Parts = Sequence[common_pb2.TokenIds]
Response = TypeVar("Response", inference_pb2.ScoreResponse, inference_pb2.EmbedResponse)


class Multipart(ABC, Generic[Response]):
    """Only a few steps' worth of parts stand in line at once, so that later requests get their turns."""

    # Each part holds a copy of its prompt.
    most_open = 64

    def __init__(self, request: Request, work_id: int, parts: int, response: Response) -> None:
        self.request, self.id = request, work_id
        self.response: Response = response
        self._parts, self._opened = parts, 0
        # The jobs that haven't finished, with the rows that each has to run by itself.
        self._open: dict[PartJob, int] = {}
        self._open_more()

    @abstractmethod
    def new_part(self, index: int) -> PartJob:
        """Called for each index in order."""

    def start(self) -> None:
        for part in self._open:
            if not part.done:
                part.start()

    def finish(self, part: PartJob) -> None:
        del self._open[part]
        for new in self._open_more():
            new.start()
        if not self._open:
            self.request.results.ended[self.id] = self.response
        self.request.scheduler.remove(part)

    def abort(self) -> None:
        for part in self._open:
            self.request.scheduler.remove(part)

    def _open_more(self) -> list[PartJob]:
        parts, most_rows = [], 2 * self.request.scheduler.limits.rows
        rows = sum(self._open.values())
        while self._opened < self._parts and len(self._open) < self.most_open and rows < most_rows:
            parts.append(part := self.new_part(self._opened))
            shared = part.prompt_length - 1 if isinstance(part, CachedJob) and part.shares_prompt else 0
            self._open[part] = len(part.tokens) - shared
            rows += self._open[part]
            self._opened += 1
        return parts
