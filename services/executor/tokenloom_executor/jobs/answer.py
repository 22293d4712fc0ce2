"""A request that is answered once, when all of its parts have finished."""

from abc import ABC, abstractmethod
from array import array

from tokenloom.executor.v1 import executor_pb2
from tokenloom.internal.failures import RequestError
from tokenloom.v1 import common_pb2
from tokenloom_executor.jobs.cached import CachedJob
from tokenloom_executor.jobs.request import Request

# Each holds a copy of its prompt.
MAX_OPEN_PARTS = 64


class Question(ABC):
    """Only a few steps' worth of parts stand in line at once, so that later requests get their turns."""

    def __init__(self, request: Request, answer_id: int, parts: int) -> None:
        self.request = request
        self.answer = executor_pb2.Answer(id=answer_id)
        self._parts = parts
        self._opened = self._open_parts = self._open_rows = 0
        request.link.work[answer_id] = self
        self._open_more()

    @abstractmethod
    def new_part(self, index: int) -> "Part":
        """Called for each index in order."""

    def finish(self, part: "Part") -> None:
        self._open_parts -= 1
        self._open_rows -= part.own_rows
        for new in self._open_more():
            self.request.enqueue(new)
        if not self._open_parts:
            del self.request.link.work[self.answer.id]
            self.request.link.news.answers.append(self.answer)
        self.request.scheduler.remove(part)

    def abort(self) -> None:
        del self.request.link.work[self.answer.id]
        for job in list(self.request.jobs):
            self.request.scheduler.remove(job)

    def report(self, news: executor_pb2.Step, failure: common_pb2.Failure) -> None:
        news.answers.add(id=self.answer.id, failure=failure)

    def _open_more(self) -> list["Part"]:
        parts, rows = [], 2 * self.request.scheduler.limits.rows
        while self._opened < self._parts and self._open_parts < MAX_OPEN_PARTS and self._open_rows < rows:
            parts.append(self.new_part(self._opened))
            self._opened += 1
            self._open_parts += 1
            self._open_rows += parts[-1].own_rows
        return parts


class Part(CachedJob):
    """One continuation or input."""

    def __init__(self, question: Question, tokens: "array[int]", prompt_length: int, wanted: int) -> None:
        super().__init__(question.request, tokens, prompt_length, wanted)
        self.question = question
        self.own_rows = len(tokens) - (prompt_length - 1 if self.shares_prompt else 0)

    def failed(self, error: RequestError) -> None:
        link = self.request.link
        if link.work.pop(self.question.answer.id, None):
            self.question.report(link.news, error.to_failure())
