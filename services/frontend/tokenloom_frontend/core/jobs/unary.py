"""A scoring or an embedding: one request and one response."""

import asyncio

from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.call import Call
from tokenloom_frontend.core.catalog import ServedModel
from tokenloom_frontend.core.jobs.job import ResumableJob
from tokenloom_frontend.executors.link import ExecutorLink
from tokenloom_frontend.executors.peer import Peer
from tokenloom_frontend.executors.receiver import Receiver


class UnaryJob(ResumableJob, Receiver):
    def __init__(
        self, model: ServedModel, call: Call, work: executor_pb2.Scoring | executor_pb2.Embedding
    ) -> None:
        if isinstance(work, executor_pb2.Scoring):
            prompt = work.prompt
            self._tokens = len(prompt) + max(len(continuation.ids) for continuation in work.continuations)
        else:
            prompt = max((row.ids for row in work.inputs), key=len)
            self._tokens = len(prompt)
        super().__init__(model, call, work.cache_scope, prompt)
        self._work = work
        self._outcome: asyncio.Queue[executor_pb2.Answer | RequestError] = asyncio.Queue()

    async def run(self) -> executor_pb2.Answer:
        with self:
            outcome = await self._outcome.get()
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def answered(self, answer: executor_pb2.Answer) -> None:
        self._outcome.put_nowait(answer)

    def _length(self) -> int:
        return self._tokens

    def _submit(self, peer: Peer) -> tuple[ExecutorLink, list[int]]:
        work = self._work
        work.id = peer.bulk.attach(self)
        if isinstance(work, executor_pb2.Scoring):
            peer.bulk.send(executor_pb2.LinkRequest(scorings=[work]))
        else:
            peer.bulk.send(executor_pb2.LinkRequest(embeddings=[work]))
        return peer.bulk, [work.id]

    def _end(self, error: RequestError) -> None:
        self._outcome.put_nowait(error)
