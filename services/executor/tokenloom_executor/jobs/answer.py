"""A request that is answered once, when all of its jobs have finished."""

from abc import ABC, abstractmethod
from array import array

from tokenloom.executor.v1 import executor_pb2
from tokenloom.internal.failures import RequestError
from tokenloom.v1 import common_pb2
from tokenloom_executor.jobs.cached import CachedJob
from tokenloom_executor.jobs.request import Request


class Question(ABC):
    def __init__(self, request: Request, answer_id: int) -> None:
        self.request = request
        self.id = answer_id
        self._finished = 0
        request.link.work[answer_id] = self

    @abstractmethod
    def write(self, answer: executor_pb2.Answer) -> None: ...

    def finish(self, part: "Part") -> None:
        self._finished += 1
        if self._finished == len(self.request.jobs):
            del self.request.link.work[self.id]
            self.write(self.request.link.news.answers.add(id=self.id))
        self.request.scheduler.remove(part)

    def abort(self) -> None:
        del self.request.link.work[self.id]
        for job in self.request.jobs:
            self.request.scheduler.remove(job)

    def report(self, news: executor_pb2.Step, failure: common_pb2.Failure) -> None:
        news.answers.add(id=self.id, failure=failure)


class Part(CachedJob):
    """One continuation or input."""

    def __init__(self, question: Question, tokens: "array[int]", prompt_length: int, wanted: int) -> None:
        super().__init__(question.request, tokens, prompt_length, wanted)
        self.question = question

    def failed(self, error: RequestError) -> None:
        link = self.request.link
        if link.work.pop(self.question.id, None):
            self.question.report(link.news, error.to_failure())
