"""A scoring or an embedding: one request and one response."""

import asyncio
from collections.abc import Sequence

from tokenloom.v1 import inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.budget import LOGPROB_BYTES
from tokenloom_frontend.core.call import Call
from tokenloom_frontend.core.catalog import ServedModel
from tokenloom_frontend.core.images import routing_ids
from tokenloom_frontend.core.jobs.job import ResumableJob
from tokenloom_frontend.executors.link import ExecutorLink
from tokenloom_frontend.executors.peer import Peer
from tokenloom_frontend.executors.receiver import Receiver

# A float, in the link's message, in the answer and on its way out.
_VALUE_BYTES = 12


class UnaryJob(ResumableJob, Receiver):
    def __init__(
        self,
        model: ServedModel,
        call: Call,
        work: executor_pb2.Scoring | executor_pb2.Embedding,
        pixels: Sequence[bytes] = (),
    ) -> None:
        if isinstance(work, executor_pb2.Scoring):
            prompt, lengths = (
                routing_ids(work),
                [len(continuation.ids) for continuation in work.continuations],
            )
            self._tokens = len(prompt) + max(lengths)
            self._charge = inference_pb2.Usage(prompt_tokens=len(prompt), completion_tokens=sum(lengths))
            self.answer_bytes = sum(lengths) * (work.top_logprobs + 1) * LOGPROB_BYTES
        else:
            prompt = max((row.ids for row in work.inputs), key=len)
            self._tokens = len(prompt)
            self._charge = inference_pb2.Usage(prompt_tokens=sum(len(row.ids) for row in work.inputs))
            self.answer_bytes = len(work.inputs) * (work.dimensions or model.embedding_size) * _VALUE_BYTES
        super().__init__(model, call, work.cache_scope, prompt)
        call.holding.grow(self.answer_bytes)
        self._work, self._pixels = work, pixels
        self._outcome: asyncio.Queue[executor_pb2.Answer | RequestError] = asyncio.Queue()

    async def run(self) -> executor_pb2.Answer:
        with self:
            answer = await self._outcome.get()
            if isinstance(answer, RequestError):
                self._charge = inference_pb2.Usage()
                raise answer
            response = answer.score if answer.HasField("score") else answer.embed
            self._charge, self.call.facts.queue_seconds = response.usage, answer.queue_seconds
            response.fingerprint = self.call.facts.fingerprint
        return answer

    def answered(self, answer: executor_pb2.Answer) -> None:
        self._outcome.put_nowait(answer)

    def _usage(self) -> inference_pb2.Usage:
        return self._charge

    def _length(self) -> int:
        return self._tokens

    def _submit(self, peer: Peer) -> tuple[ExecutorLink, list[int]]:
        work = self._work
        work.id = peer.bulk.attach(self)
        if isinstance(work, executor_pb2.Scoring):
            peer.bulk.send(executor_pb2.LinkRequest(scorings=[work]), self._pixels)
        else:
            peer.bulk.send(executor_pb2.LinkRequest(embeddings=[work]))
        return peer.bulk, [work.id]

    def _end(self, error: RequestError) -> None:
        self._outcome.put_nowait(error)
