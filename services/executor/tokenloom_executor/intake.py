"""Turns what a frontend sends into jobs. Runs on the engine's thread."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from tokenloom.executor.v1 import executor_pb2
from tokenloom.internal.failures import RequestError
from tokenloom.internal.tracing import Attributes, record_span
from tokenloom.v1 import common_pb2, inference_pb2
from tokenloom_executor.engine import Engine
from tokenloom_executor.jobs.embedding import Embedding
from tokenloom_executor.jobs.generation import Generation, Rules
from tokenloom_executor.jobs.request import Request
from tokenloom_executor.jobs.scoring import Scoring
from tokenloom_executor.link import Link
from tokenloom_executor.sessions.registry import SessionLimits, Sessions
from tokenloom_executor.speculation.generation import SpeculativeGeneration
from tokenloom_executor.speculation.speculator import Speculator

if TYPE_CHECKING:
    from tokenloom_executor.adapters import Lease
    from tokenloom_executor.constraints import Constraint

Work = executor_pb2.Generation | executor_pb2.Scoring | executor_pb2.Embedding


class Intake:
    def __init__(
        self, engine: Engine, speculate: bool = False, sessions: SessionLimits | None = None
    ) -> None:
        self._engine = engine
        self.sessions = Sessions(engine, sessions or SessionLimits())
        self._new_generation = SpeculativeGeneration if speculate else Generation
        if speculate:
            engine.chores.append(Speculator(engine.scheduler, engine.runner))

    def open(self, link: Link) -> None:
        self._engine.links.add(link)

    def close(self, link: Link) -> None:
        for work in list(link.work.values()):
            work.abort()
        self._engine.links.discard(link)
        link.hang_up()

    def receive(self, link: Link, message: executor_pb2.LinkRequest) -> None:
        for generation in message.generations:
            self._generate(link, generation)
        for scoring in message.scorings:
            request = self._new_request(link, scoring, "executor.score")
            Scoring(request, scoring)
            self._with_adapter(request, scoring.adapter, partial(request.start, scoring.cache_scope))
        for embedding in message.embeddings:
            request = self._new_request(link, embedding, "executor.embed")
            by_default = not embedding.pooling and self._engine.runner.facts.pools_by_mean
            Embedding(request, embedding, by_default or embedding.pooling == inference_pb2.POOLING_MEAN)
            request.start(embedding.cache_scope, b"")
        self.sessions.receive(link, message)
        for sequence_id, credit in zip(message.credit_ids, message.credits, strict=True):
            if isinstance(work := link.work.get(sequence_id), Generation):
                work.grant(credit)
        for work_id in message.abort_ids:
            if (work := link.work.get(work_id)) is not None:
                work.abort()

    def _new_request(self, link: Link, work: Work, span: str) -> Request:
        request = Request(self._engine.scheduler, self._engine.stats, link, work.request_id, work.priority)
        request.cleanups.append(partial(_trace, request, work.traceparent, span))
        return request

    def _generate(self, link: Link, message: executor_pb2.Generation) -> None:
        request = self._new_request(link, message, "executor.generate")
        rules = Rules(message, link.hello)
        choices = [self._new_generation(request, rules, sequence) for sequence in message.sequences]

        def start(adapter_digest: bytes, constraint: "Constraint | None" = None) -> None:
            for choice in choices:
                if constraint is not None and not choice.done:
                    choice.constrain(constraint.fork())
                if not choice.done:
                    choice.finish_if_over()
            request.start(message.cache_scope, adapter_digest)

        def constrain(constraint: "Constraint") -> None:
            self._with_adapter(request, message.adapter, lambda digest: start(digest, constraint))

        if message.grammar:
            self._after(request, link.grammars.compile(message), constrain)
        else:
            self._with_adapter(request, message.adapter, start)

    def _with_adapter(
        self, request: Request, adapter: common_pb2.Adapter, then: Callable[[bytes], None]
    ) -> None:
        """Goes on, with the adapter's digest, once it is loaded."""

        def hold(lease: "Lease") -> None:
            request.adapter_slot = lease.slot
            request.cleanups.append(lease.release)
            then(lease.digest)

        if adapter.name:
            future = self._engine.runner.lease(adapter)
            request.cleanups.append(future.cancel)
            self._after(request, future, hold, lambda lease: lease.release())
        else:
            then(b"")

    def _after(
        self,
        request: Request,
        future: Future[Any],
        then: Callable[[Any], None],
        discard: Callable[[Any], None] = lambda _: None,
    ) -> None:
        """Goes on when another thread has a result, unless the request has ended by then."""

        def resume() -> None:
            try:
                (then if request.jobs else discard)(future.result())
            except RequestError as error:
                request.fail(error)

        future.add_done_callback(lambda _: None if future.cancelled() else self._engine.post(resume))


def _trace(request: Request, traceparent: str, span: str) -> None:
    attributes: Attributes = {"request_id": request.id, "cached_tokens": request.cached_tokens or 0}
    failure = request.error.reason if request.error else ""
    record_span(traceparent, span, request.arrived, time.monotonic(), attributes, failure)
