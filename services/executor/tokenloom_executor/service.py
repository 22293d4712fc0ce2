"""The gRPC face of the executor. Its methods run on gRPC's threads."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import asdict
from functools import partial

import grpc

from tokenloom_common import executor_pb2 as pb
from tokenloom_common import executor_pb2_grpc
from tokenloom_common.config_digests import difference
from tokenloom_common.failures import RequestError
from tokenloom_common.statuses import to_status
from tokenloom_common.transport import PROTOCOL_VERSION, protocol_mismatch
from tokenloom_executor.engine import Engine
from tokenloom_executor.intake import Intake
from tokenloom_executor.link import FrontendLink
from tokenloom_kernels.layout import MAX_TOP_LOGPROBS, PAGE_SIZE

_NOT_READY = RequestError("NOT_READY", "the executor is loading its model")


class ExecutorService(executor_pb2_grpc.ExecutorServiceServicer):
    """Exists before the model does, so that the port is bound and health answers while it loads."""

    _engine: Engine
    _intake: Intake

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._ready = threading.Event()
        self._draining = False

    def start(self, engine: Engine, intake: Intake) -> None:
        self._engine, self._intake = engine, intake
        self._ready.set()

    def drain(self) -> None:
        self._draining = True
        for link in list(self._intake.links):
            link.send(pb.LinkResponse(draining=True))

    def Link(
        self, request_iterator: Iterator[pb.LinkRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.LinkResponse]:
        hello = next(request_iterator, pb.LinkRequest()).hello
        while not self._ready.wait(0.2):
            if not context.is_active():
                return
        if self._draining:
            context.abort_with_status(to_status(RequestError("DRAINING", "the executor is stopping")))
        if mismatch := self._mismatch(hello):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, mismatch)
        link = FrontendLink(hello)
        self._engine.post(partial(self._intake.links.add, link))
        threading.Thread(target=self._read, args=[link, request_iterator], daemon=True).start()
        yield pb.LinkResponse(welcome=self._welcome())
        yield from link.responses()

    def GetStats(self, request: pb.GetStatsRequest, context: grpc.ServicerContext) -> pb.GetStatsResponse:
        """Reads the engine's counts from outside, so that it answers during a long or stuck step."""
        self._require_ready(context)
        scheduler, counts = self._engine.scheduler, self._engine.stats
        response = pb.GetStatsResponse(
            queue_seconds=counts.queue_seconds.to_proto(),
            batch_tokens=counts.batch_tokens.to_proto(),
            step_seconds=counts.step_seconds.to_proto(),
            drafted_tokens=counts.drafted_tokens,
            accepted_tokens=counts.accepted_tokens,
        )
        stats, cache = response.stats, scheduler.cache
        stats.model, stats.ready = self._model_name, not self._draining
        stats.fingerprint = self._engine.runner.facts.fingerprint
        stats.steps, stats.computed_tokens = counts.steps, counts.computed_tokens
        stats.running = len(scheduler.decoding) + len(scheduler.prefilling)
        stats.waiting, stats.preemptions = len(scheduler.waiting), scheduler.preemptions
        # The engine may be moving a block between the two counts.
        available = min(cache.available, cache.total)
        stats.total_pages, stats.free_pages = cache.total, min(cache.free, available)
        stats.cached_pages, stats.held_pages = available - stats.free_pages, cache.total - available
        if cache.tiers:
            stats.restored_tokens = cache.tiers.restored_tokens
            response.tiers.extend(pb.TierStats(**asdict(counts)) for counts in cache.tiers.counts)
        self._intake.sessions.add_stats(stats)
        return response

    def Discover(self, request: pb.DiscoverRequest, context: grpc.ServicerContext) -> pb.DiscoverResponse:
        self._require_ready(context)
        adapters, snapshots = self._engine.runner.adapters, self._intake.sessions.shared.snapshots.held
        return pb.DiscoverResponse(
            adapters=adapters.names() if adapters else [],
            has_snapshot=(request.tenant, request.snapshot) in snapshots,
        )

    def Administer(
        self, request: pb.AdministerRequest, context: grpc.ServicerContext
    ) -> pb.AdministerResponse:
        self._require_ready(context)
        engine = self._engine
        try:
            if request.HasField("clear_prefix_cache"):
                self._clear_prefix_cache(context)
                if features := engine.scheduler.features:
                    engine.call(features.forget_unheld)
            elif request.HasField("close_session"):
                engine.call(partial(self._intake.sessions.close, request.close_session.id))
            elif request.HasField("derive_adapter"):
                engine.runner.require_adapters().derive(request.derive_adapter)
        except RequestError as error:
            context.abort_with_status(to_status(error))
        return pb.AdministerResponse()

    def _clear_prefix_cache(self, context: grpc.ServicerContext) -> None:
        cache = self._engine.scheduler.cache

        def clear() -> Future[bool] | None:
            cache.clear()
            return cache.tiers.clear() if cache.tiers else None

        if (cleared := self._engine.call(clear)) is None:
            return
        while not wait([cleared], 0.2).done:
            if not context.is_active():
                return
        if not cleared.result():
            raise RequestError("NOT_READY", "the pool and host memory were cleared, but --kv-store failed")

    def _require_ready(self, context: grpc.ServicerContext) -> None:
        if not self._ready.is_set():
            context.abort_with_status(to_status(_NOT_READY))

    def _read(self, link: FrontendLink, messages: Iterator[pb.LinkRequest]) -> None:
        try:
            with contextlib.suppress(grpc.RpcError):
                for message in messages:
                    self._engine.post(partial(self._intake.receive, link, message))
        finally:
            self._engine.post(partial(self._intake.close, link))

    def _mismatch(self, hello: pb.Hello) -> str | None:
        runner = self._engine.runner
        if hello.protocol_version != PROTOCOL_VERSION:
            return protocol_mismatch(hello.protocol_version, PROTOCOL_VERSION)
        if problem := difference(hello.config_digest, runner.facts.config_digest):
            return f"the executor serves {self._model_name!r}, whose config differs: its {problem}"
        if not 0 < hello.token_count <= runner.limits.vocab_size:
            return (
                f"the tokenizer has {hello.token_count} ids, but the output layer of "
                f"{self._model_name!r} has {runner.limits.vocab_size} rows"
            )
        return None

    def _welcome(self) -> pb.Welcome:
        runner = self._engine.runner
        welcome = pb.Welcome(protocol_version=PROTOCOL_VERSION, arithmetic=runner.facts.arithmetic)
        model, limits = welcome.model, runner.limits
        welcome.reads_images = limits.tower is not None
        model.fingerprints.append(runner.facts.fingerprint)
        model.name, model.reproducible = self._model_name, runner.facts.reproducible
        model.context_length, model.max_batch_tokens = limits.context_length, limits.rows
        model.vocab_size, model.hidden_size = limits.vocab_size, limits.hidden_size
        model.page_size, model.limits.max_top_logprobs = PAGE_SIZE, MAX_TOP_LOGPROBS
        model.capabilities[:], welcome.embedding_size = runner.facts.capabilities, runner.facts.pooler.size
        welcome.session_limits.CopyFrom(self._intake.sessions.shared.describe())
        return welcome
