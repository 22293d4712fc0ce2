"""The frontend's real sessions and links, over toy executors that are turned by hand and can be killed."""

import asyncio
import itertools
import time
from types import SimpleNamespace

from tests.support.toy_runner import Rig
from tokenloom.v1 import session_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.settings import FrontendSettings
from tokenloom_frontend.core.budget import ByteBudget, Holding
from tokenloom_frontend.core.call import Call, Caller
from tokenloom_frontend.core.jobs.session import SessionRelay
from tokenloom_frontend.core.metrics import Metrics
from tokenloom_frontend.core.replay.log import LogBudget
from tokenloom_frontend.core.tenants import Account
from tokenloom_frontend.executors.link import ExecutorLink, Identity
from tokenloom_frontend.executors.pool import ExecutorPool
from tokenloom_frontend.executors.receiver import deliver
from tokenloom_kernels.layout import PAGE_SIZE

_DIALER = SimpleNamespace(
    dial=lambda *_: None, certificates=SimpleNamespace(credentials=None), bulk_hello=b""
)


class ToyPeer:
    """Messages wait in both directions, so a kill loses requests that weren't seen and answers that were."""

    listed = ready = True

    def __init__(self, rig, number, fingerprint):
        self.rig, self.address, self.identity = rig, f"toy-{number}", Identity(fingerprint)
        self.bulk = ExecutorLink(_DIALER, self.address, self.address, False, lambda: None)
        model = {"page_size": PAGE_SIZE, "max_batch_tokens": rig.runner.limits.rows}
        self.bulk.welcome = executor_pb2.Welcome(model=model, session_limits=rig.shared.describe())
        # So that the rig can send generations of its own.
        self.answers, rig._last_id = [], 1 << 20
        rig.link.send = self.answers.append

    @property
    def load(self):
        return len(self.bulk.receivers)

    def turn(self):
        while self.bulk._outbox:
            message = executor_pb2.LinkRequest.FromString(self.bulk._outbox.popleft())
            self.rig.intake.receive(self.rig.link, message)
        self.bulk._outbox_bytes = 0
        self.rig.turn()

    def answer(self):
        while self.answers:
            deliver(step := self.answers.pop(0).step, self.bulk.receivers, 0)
            Rig._receive(self.rig, step)


class FleetSession:
    def __init__(self, fleet, peer, tenant):
        self.fleet, self.last_id = fleet, 0
        # In the order in which they came, and by id.
        self.arrivals, self.responses = [], {}
        self.sent, self.ending = 0, None
        self._requests = asyncio.Queue()
        self._caller = Caller(Account(tenant), Holding(fleet.budget, tenant), "", {})
        self._task = fleet.loop.create_task(self._run(peer))

    async def _run(self, peer):
        async def write(response):
            self.arrivals.append(response)
            self.responses[response.id] = response

        first = [await self._requests.get()]
        self.call = Call("", self._caller, Metrics(None))
        peer = peer if peer and peer.ready else self.fleet.pool.ready[0]
        self.relay = SessionRelay(self.call, self.fleet, peer, self.fleet.logs)
        try:
            await self.relay.run(first, self._requests.get, write)
        except RequestError as error:
            self.ending = error

    @property
    def waiting(self):
        if self._task.done() and not self._task.cancelled():
            self._task.result()
        moving = hasattr(self, "relay") and self.relay._link is None
        return not self._task.done() and (moving or len(self.arrivals) < self.sent)

    @property
    def served(self):
        """The executor's side of it."""
        [peer] = (peer for peer in self.fleet.pool.ready if peer.bulk is self.relay._link)
        return peer.rig, peer.rig.link.work[self.relay._id]

    def send(self, **fields):
        request = session_pb2.OpenRequest(**{"id": self.last_id + 1, **fields})
        self.last_id, self.sent = max(self.last_id, request.id), self.sent + 1
        self._requests.put_nowait(request)
        return request.id

    def attempt(self, **fields):
        self.send(**fields)
        self.fleet.settle()
        assert self.ending is None, self.ending
        return self.arrivals[-1]

    def run(self, **fields):
        response = self.attempt(**fields)
        assert not response.HasField("failure"), response.failure
        return response

    def close(self):
        self._task.cancel()


class Fleet:
    """Stands in for a ServedModel. `new_rig` makes each executor."""

    def __init__(self, new_rig, logs=None, **settings):
        self.settings = FrontendSettings(model="toy", **{"max_resubmissions": 1000, **settings})
        self.pool = ExecutorPool([], None, lambda: None)
        self.loop, self.budget, self.logs = asyncio.new_event_loop(), ByteBudget(), logs or LogBudget()
        self.sessions, self._new_rig, self._numbers = [], new_rig, itertools.count()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for session in self.sessions:
            session.close()
        self.turn(3)
        self.loop.close()

    @property
    def rig(self):
        return self.pool.ready[0].rig

    def start(self, rig=None, fingerprint="fp"):
        peer = ToyPeer(rig or self._new_rig(), next(self._numbers), fingerprint)
        self.pool.peers[peer.address] = peer
        self.pool.ready.append(peer)
        return peer

    def kill(self, replace=True):
        """The oldest."""
        self.turn(answering=False)
        peer = self.pool.ready.pop(0)
        del self.pool.peers[peer.address]
        peer.ready = False
        if replace:
            self.start()
        self.loop.call_soon(peer.bulk._reset)
        self._run_tasks()

    def open(self, tenant="", peer=None):
        self.sessions.append(session := FleetSession(self, peer, tenant))
        return session

    def turn(self, count=1, answering=True):
        for _ in range(count):
            self._run_tasks()
            for peer in self.pool.ready:
                peer.turn()
                if answering:
                    self.loop.call_soon(peer.answer)

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "it never came true"
            self.turn()
            if not any(peer.rig.scheduler.in_flight or peer.bulk._outbox for peer in self.pool.ready):
                # Other threads plan replays and talk to the store.
                time.sleep(0.0002)

    def settle(self):
        self.until(lambda: not any(session.waiting for session in self.sessions))
        self.turn(2)

    def _run_tasks(self):
        self.loop.call_soon(self.loop.stop)
        self.loop.run_forever()
