"""Turns what frontends send into jobs. Runs on the engine's thread."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from tokenloom.v1 import common_pb2, inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.capabilities import require_capability
from tokenloom_common.failures import RequestError
from tokenloom_common.settings import ExecutorSettings
from tokenloom_common.tracing import Attributes, TraceSpan
from tokenloom_executor.cache.keys import PrefixKeys
from tokenloom_executor.constraints.constraint import Constraint
from tokenloom_executor.constraints.grammars import is_constrained
from tokenloom_executor.engine import Engine
from tokenloom_executor.image_intake import take_images
from tokenloom_executor.jobs.embedding import EmbedParams, EmbedWork
from tokenloom_executor.jobs.generation import GenerationJob, GenerationParams
from tokenloom_executor.jobs.request import Request, token_array
from tokenloom_executor.jobs.scoring import ScoreWork
from tokenloom_executor.link import FrontendLink
from tokenloom_executor.pooling import PoolingMode
from tokenloom_executor.running.interface import ModelFacts
from tokenloom_executor.scheduling.job import Flow
from tokenloom_executor.scheduling.sampling import DrawSpec, draw_record, has_penalties, pack_bias
from tokenloom_executor.session_intake import receive_sessions
from tokenloom_executor.sessions.registry import SessionRegistry
from tokenloom_executor.speculation.generation import SpeculativeJob
from tokenloom_executor.speculation.speculator import Speculator

WorkMessage = executor_pb2.Generation | executor_pb2.Scoring | executor_pb2.Embedding
Then = Callable[[Any], None]
_POOLING_MODES = {
    inference_pb2.POOLING_LAST: PoolingMode.LAST,
    inference_pb2.POOLING_MEAN: PoolingMode.MEAN,
    inference_pb2.POOLING_FIRST: PoolingMode.FIRST,
}


class Intake:
    def __init__(self, engine: Engine, settings: ExecutorSettings) -> None:
        self._engine = engine
        facts = engine.runner.facts
        # Heads every chain of cache keys, so that a page is never taken for another model's.
        self._identity = f"{facts.fingerprint}\n{facts.arithmetic}\n".encode()
        self.links: set[FrontendLink] = set()
        self.sessions = SessionRegistry(engine, settings)
        self._job_class = SpeculativeJob if settings.speculate else GenerationJob
        engine.flush = self._flush
        if settings.speculate:
            engine.speculate = Speculator(engine.scheduler, engine.runner)

    def close(self, link: FrontendLink) -> None:
        while link.work:
            link.work.popitem()[1].abort()
        self.links.discard(link)
        link.hang_up()

    def receive(self, link: FrontendLink, message: executor_pb2.LinkRequest) -> None:
        link.pixels.extend(message.pixels)
        for generation in message.generations:
            self._generate(link, generation)
        for scoring in message.scorings:
            request, prompt = self._new_request(link, scoring, "executor.score"), token_array(scoring.prompt)
            score = ScoreWork(request, scoring.id, prompt, scoring.continuations, scoring.top_logprobs)
            link.work[scoring.id] = score
            if self._take_images(link, request, scoring.crops):
                self._with_adapter(request, scoring.adapter, scoring.cache_scope, score.start)
        for embedding in message.embeddings:
            self._embed(link, embedding)
        receive_sessions(self.sessions, link, message)
        for sequence_id, credit in zip(message.credit_ids, message.credits, strict=True):
            if isinstance(work := link.work.get(sequence_id), GenerationJob):
                work.grant(credit)
        for work_id in message.abort_ids:
            if (work := link.work.pop(work_id, None)) is not None:
                link.results.ended.pop(work_id, None)
                work.abort()

    def _flush(self) -> None:
        for link in self.links:
            link.flush()

    def _new_request(self, link: FrontendLink, work: WorkMessage, span: str) -> Request:
        scheduler, stats = self._engine.scheduler, self._engine.stats
        flow = Flow(work.tenant.name, work.tenant.weight or 1.0, work.priority)
        request = Request(scheduler, stats, link.results, link.token_range, work.request_id, flow)
        request.cleanups.append(partial(_trace, request, work.traceparent, span))
        return request

    def _generate(self, link: FrontendLink, message: executor_pb2.Generation) -> None:
        request, ids = self._new_request(link, message, "executor.generate"), link.token_range
        sampling, jobs = message.sampling, []
        bias, mask_size = pack_bias(sampling.logit_bias, ids), -(-ids.count // 32) * is_constrained(message)
        params = GenerationParams(
            prompt=token_array(message.prompt),
            max_tokens=message.max_tokens if message.HasField("max_tokens") else 1 << 32,
            min_tokens=message.min_tokens,
            ending_ids=frozenset(message.ending_ids),
            logprobs=message.logprobs if message.HasField("logprobs") else None,
            early_bias=pack_bias(sampling.logit_bias, ids, message.ending_ids if message.min_tokens else ()),
        )
        for sequence in message.sequences:
            record = draw_record(sampling, sequence.choice, ids.count, params.logprobs)
            spec = DrawSpec(record, bias, has_penalties(sampling), mask_size)
            job = self._job_class(request, sequence.id, params, spec, sequence.output)
            link.work[sequence.id] = job
            job.grant(sequence.credit)
            jobs.append(job)
        if not self._take_images(link, request, message.crops):
            return

        def start(constraint: Constraint | None) -> None:
            for job in jobs:
                if not job.done:
                    job.start(constraint and constraint.fork())

        def load_adapter(constraint: Constraint | None = None) -> None:
            self._with_adapter(request, message.adapter, message.cache_scope, partial(start, constraint))

        if is_constrained(message):
            compiling = link.grammars.compile(message)
            request.cleanups.append(compiling.cancel)
            self._after(request, compiling, load_adapter)
        else:
            load_adapter()

    def _take_images(
        self, link: FrontendLink, request: Request, crops: Sequence[executor_pb2.ImageCrop]
    ) -> bool:
        """False if they have failed the request."""
        try:
            request.images = take_images(crops, link.pixels, request.scheduler) if crops else None
        except RequestError as error:
            request.fail(error)
        return request.error is None

    def _embed(self, link: FrontendLink, message: executor_pb2.Embedding) -> None:
        try:
            params = _embed_params(message, self._engine.runner.facts)
        except RequestError as error:
            link.results.ended[message.id] = error
            return
        request = self._new_request(link, message, "executor.rerank" if message.rerank else "executor.embed")
        link.work[message.id] = embed = EmbedWork(request, message.id, params)
        self._with_adapter(request, common_pb2.Adapter(), message.cache_scope, embed.start)

    def _with_adapter(
        self, request: Request, adapter: common_pb2.Adapter, scope: bytes, start: Callable[[], None]
    ) -> None:
        """Starts the request once its adapter, if any, is loaded, since its cache keys cover the adapter."""

        def go_on(lease: Any = None) -> None:
            if lease:
                request.adapter_slot = lease.slot
                request.cleanups.append(lease.release)
            digest, crops = lease.digest if lease else b"", []
            if images := request.images:
                if lease and lease.image_refusal:
                    raise RequestError("BAD_ADAPTER", lease.image_refusal, adapter=adapter.name)
                images.scope = scope + digest
                crops = [(each.slots.start, each.digest) for each in images.crops]
            request.keys = PrefixKeys.start(self._identity + scope, digest, crops)
            start()

        if adapter.name:
            future = self._engine.runner.lease(adapter)
            request.cleanups.append(future.cancel)
            self._after(request, future, go_on, lambda lease: lease.release())
        else:
            go_on()

    def _after(self, request: Request, future: Future[Any], then: Then, drop: Then = lambda _: None) -> None:
        """Goes on when another thread has a result, unless the request has ended by then."""

        def resume() -> None:
            try:
                (then if any(not job.done for job in request.jobs) else drop)(future.result())
            except RequestError as error:
                request.fail(error)

        future.add_done_callback(lambda _: None if future.cancelled() else self._engine.post(resume))


def _embed_params(message: executor_pb2.Embedding, facts: ModelFacts) -> EmbedParams:
    # The frontend has checked, but against one executor, and a model's executors may hold different weights.
    needed = inference_pb2.CAPABILITY_RERANK if message.rerank else inference_pb2.CAPABILITY_EMBED
    require_capability(needed, facts.capabilities, "the executor's model")
    pooler = facts.pooler
    if mode := _POOLING_MODES.get(message.pooling):
        if mode is PoolingMode.FIRST and not facts.encoder:
            problem = "pooling can't be POOLING_FIRST: a decoder's first token sees no other"
            raise RequestError("UNSUPPORTED", problem, field="pooling")
        if len(pooler.modes) > 1:
            problem = "pooling must be unset: this model joins the results of several kinds"
            raise RequestError("UNSUPPORTED", problem, field="pooling")
        pooler = replace(pooler, modes=(mode,))
    lists = message.prefix_lengths, message.second_segments
    return EmbedParams(message.inputs, pooler, facts.encoder, message.normalize, message.dimensions, *lists)


def _trace(request: Request, traceparent: str, span: str) -> None:
    attributes: Attributes = {"request_id": request.id, "cached_tokens": request.cached_tokens or 0}
    failure = request.error.reason if request.error else ""
    TraceSpan({"traceparent": traceparent}, span, request.arrived).end(time.monotonic(), attributes, failure)
