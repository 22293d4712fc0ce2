"""An executor with no model, in the test's own process, so that a test can dictate and see the link."""

import contextlib
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc

from tests.support.processes import Service
from tests.support.tiny_models import VOCAB_SIZE
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common import executor_pb2 as link
from tokenloom_common import executor_pb2_grpc
from tokenloom_common.failures import RequestError
from tokenloom_common.statuses import to_status
from tokenloom_common.transport import MAX_LINK_MESSAGE_BYTES, PROTOCOL_VERSION, server_options

MAX_TOP_LOGPROBS = 20
MAX_IN_FLIGHT = 8
QUEUE_SECONDS = 0.25
# In a script: the sequence gets no further token.
HOLD = "hold"


def drawn(seed, choice, count):
    """What a sequence with no script yields."""
    return [_draw(seed, choice, position) for position in range(count)]


def _draw(seed, choice, position):
    return 3 + hash((seed, choice, position)) % (VOCAB_SIZE - 3)


@dataclass
class Running:
    work: link.Generation
    choice: int
    length: int
    credit: int
    started: bool = False


class ScriptedExecutor(executor_pb2_grpc.ExecutorServiceServicer):
    """`scripts[request_id]` lists each choice's tokens, HOLDs and RequestErrors. Remove it to go on."""

    def __init__(
        self,
        host="127.0.0.1",
        port=0,
        context_length=512,
        hidden_size=64,
        step_seconds=0.001,
        refusal=None,
        fingerprint="fp_a",
        arithmetic="cpu",
        max_top_logprobs=MAX_TOP_LOGPROBS,
    ):
        self.scripts, self.generations, self.questions, self.orders, self.session_requests = (
            {},
            [],
            [],
            [],
            [],
        )
        self.stats = link.GetStatsResponse(stats={"ready": True, "total_pages": 64, "fingerprint": "f"})
        self.refusal, self.admin_error = refusal, None
        self.obeying = threading.Event()
        self.obeying.set()
        self.answering = True
        self.new_sessions = []
        self.adapters, self.snapshots = [], set()
        self._model = pb.Model(
            context_length=context_length,
            vocab_size=VOCAB_SIZE,
            hidden_size=hidden_size,
            reproducible=True,
            max_batch_tokens=512,
            page_size=16,
            fingerprints=[fingerprint],
            limits=pb.Limits(max_top_logprobs=max_top_logprobs),
        )
        self._arithmetic = arithmetic
        self._step_seconds = step_seconds
        self._streams = []
        self._server = grpc.server(ThreadPoolExecutor(16), options=server_options(MAX_LINK_MESSAGE_BYTES))
        executor_pb2_grpc.add_ExecutorServiceServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port(f"{host}:{port}")
        self.address = f"{host}:{self.port}"
        self._server.start()

    @property
    def running(self):
        return [work for stream in list(self._streams) for work in list(stream.running.values())]

    @property
    def sessions(self):
        return [session for stream in list(self._streams) for session in list(stream.sessions.values())]

    @property
    def owed(self):
        return [work for stream in list(self._streams) for work in list(stream.owed)]

    def announce(self, response):
        for stream in list(self._streams):
            stream.inbox.put(response)

    def end_sessions(self, error):
        for stream in list(self._streams):
            while stream.sessions:
                end = link.SessionEnd(session_id=stream.sessions.popitem()[0], failure=error.to_failure())
                stream.inbox.put(link.LinkResponse(step={"session_ends": [end]}))

    def drop_links(self):
        self.announce(None)

    def stop(self):
        self._server.stop(None).wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def Link(self, requests, context):
        next(requests)
        if self.refusal:
            context.abort(*self.refusal)
        stream = _Stream(self, requests)
        self._streams.append(stream)
        try:
            limits = {"max_in_flight": MAX_IN_FLIGHT, "idle_timeout_seconds": 2}
            welcome = link.Welcome(
                protocol_version=PROTOCOL_VERSION,
                model=self._model,
                session_limits=limits,
                arithmetic=self._arithmetic,
            )
            yield link.LinkResponse(welcome=welcome)
            yield from stream.responses()
        finally:
            self._streams.remove(stream)

    def GetStats(self, request, context):
        return self.stats

    def Discover(self, request, context):
        found = (request.tenant, request.snapshot) in self.snapshots
        return link.DiscoverResponse(adapters=self.adapters, has_snapshot=found)

    def Administer(self, request, context):
        self.orders.append(request)
        self.obeying.wait(30)
        if self.admin_error:
            context.abort_with_status(to_status(self.admin_error))
        return link.AdministerResponse()


class _Stream:
    def __init__(self, executor, requests):
        self.executor, self.inbox = executor, queue.SimpleQueue()
        self.running, self.sessions, self.owed = {}, {}, []
        threading.Thread(target=self._read, args=[requests], daemon=True).start()

    def _read(self, requests):
        with contextlib.suppress(grpc.RpcError):
            for request in requests:
                self.inbox.put(request)
        self.inbox.put(None)

    def responses(self):
        due = time.monotonic()
        while True:
            try:
                busy = self.running or self.owed
                message = self.inbox.get(timeout=max(due - time.monotonic(), 0) if busy else None)
            except queue.Empty:
                due = time.monotonic() + self.executor._step_seconds
                if (step := self._step()).ByteSize():
                    yield link.LinkResponse(step=step)
                continue
            if message is None:
                return
            if isinstance(message, link.LinkResponse):
                yield message
            else:
                self._apply(message)

    def _apply(self, request):
        executor = self.executor
        for work in request.generations:
            executor.generations.append(work)
            for entry in work.sequences:
                self.running[entry.id] = Running(work, entry.choice, len(entry.output), entry.credit)
        self.sessions |= {session.id: session for session in request.new_sessions}
        executor.new_sessions += request.new_sessions
        executor.questions += [*request.scorings, *request.embeddings]
        executor.session_requests += request.session_requests
        self.owed += [*request.scorings, *request.embeddings, *request.session_requests]
        for number, credit in zip(request.credit_ids, request.credits, strict=True):
            if number in self.running:
                self.running[number].credit = credit
        for number in request.abort_ids:
            self.running.pop(number, None)
            self.sessions.pop(number, None)
            self.owed = [work for work in self.owed if getattr(work, "id", None) != number]

    def _step(self):
        step = link.Step()
        for number, sequence in list(self.running.items()):
            if sequence.length < sequence.credit and self._advance(number, sequence, step):
                del self.running[number]
        while self.owed and self.executor.answering:
            self._answer(self.owed.pop(0), step)
        return step

    def _advance(self, number, sequence, step):
        work, at = sequence.work, sequence.length
        scripts = self.executor.scripts.get(work.request_id, ())
        script = scripts[sequence.choice] if sequence.choice < len(scripts) else ()
        token = script[at] if at < len(script) else _draw(work.sampling.seed, sequence.choice, at)
        if token == HOLD:
            return False
        if isinstance(token, RequestError):
            step.failed_ids.append(number)
            step.failures.append(token.to_failure())
            return True
        if not sequence.started:
            sequence.started = True
            step.started_ids.append(number)
            step.cached_tokens.append(len(work.prompt) if sequence.choice or at else 1)
            step.queue_seconds.append(QUEUE_SECONDS)
        if work.HasField("logprobs"):
            top_ids = random.Random(token).sample(range(VOCAB_SIZE), work.logprobs)
            ranks = [-1.0 - rank for rank in range(work.logprobs)]
            step.scores.add(entry=len(step.token_ids), logprob=-token, top_ids=top_ids, top_logprobs=ranks)
        step.sequence_ids.append(number)
        step.token_ids.append(token)
        sequence.length += 1
        if token in work.ending_ids:
            reason = pb.FINISH_REASON_STOP
        elif sequence.length == work.max_tokens:
            reason = pb.FINISH_REASON_LENGTH
        elif len(work.prompt) + sequence.length == self.executor._model.context_length:
            reason = pb.FINISH_REASON_CONTEXT_FULL
        else:
            return False
        step.finished_ids.append(number)
        step.finish_reasons.append(reason)
        return True

    def _answer(self, work, step):
        if isinstance(work, link.SessionRequest):
            failure = work.refusal if work.HasField("refusal") else None
            response = {"id": work.request.id, "failure": failure}
            step.session_responses.add(session_id=work.session_id, response=response, serial=work.serial)
        elif isinstance(work, link.Scoring):
            rows = [[{"token_id": id, "top": [{"token_id": 40}]} for id in c.ids] for c in work.continuations]
            usage = {"prompt_tokens": len(work.prompt), "completion_tokens": sum(map(len, rows))}
            step.answers.add(id=work.id, score={"results": [{"tokens": row} for row in rows], "usage": usage})
        else:
            size = self.executor._model.hidden_size
            vectors = [{"values": [len(row.ids)] * size} for row in work.inputs]
            usage = {"prompt_tokens": sum(len(row.ids) for row in work.inputs)}
            step.answers.add(id=work.id, embed={"embeddings": vectors, "usage": usage})


def frontend(model, executors, *flags, **options):
    """A real frontend's process, not yet ready. An executor is anything with an address, or an address."""
    addresses = [f"--executor={getattr(executor, 'address', executor)}" for executor in executors]
    return Service("frontend", model, *addresses, *flags, **options)
