"""Finds a session another executor, and replays its log there."""

import asyncio
import time
from collections.abc import Callable

import structlog

from tokenloom.v1 import common_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.call import Call
from tokenloom_frontend.core.catalog import ServedModel
from tokenloom_frontend.core.replay.log import SessionLog
from tokenloom_frontend.core.replay.script import ReplayScript
from tokenloom_frontend.executors.link import ExecutorLink, Identity
from tokenloom_frontend.executors.peer import Peer
from tokenloom_frontend.executors.receiver import Receiver

_RETRY_SECONDS = 0.1
_IDLE_RETRY_SECONDS = 1.0
# An executor that fails a replay for one of these may have room later.
_PASSING_REASONS = ("OUT_OF_PAGES", "QUOTA", "OVERLOADED")

log = structlog.get_logger()


class _LinkLost(Exception):
    def __init__(self, crashed: bool) -> None:
        self.crashed = crashed


class _Replay(Receiver):
    """One try, on one executor."""

    def __init__(self, link: ExecutorLink) -> None:
        self._link = link
        self.id = link.attach(self)
        self._unanswered = 0
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    async def run(self, script: ReplayScript, call: Call, name: str) -> None:
        link, priority = self._link, call.account.priority(common_pb2.PRIORITY_UNSPECIFIED)
        welcome = link.welcome
        assert welcome is not None
        new = executor_pb2.NewSession(id=self.id, name=name, tenant=call.account.to_proto())
        link.send(executor_pb2.LinkRequest(new_sessions=[new]))
        try:
            for entry in script.requests(welcome.model.max_batch_tokens):
                entry.session_id, entry.request.priority = self.id, priority
                link.send(executor_pb2.LinkRequest(session_requests=[entry]))
                self._unanswered += 1
                await link.wait_for_room()
                await self._wait_until_below(welcome.session_limits.max_in_flight)
            await self._wait_until_below(1)
        except BaseException:
            link.abort(self.id)
            raise

    def responded(self, answer: executor_pb2.SessionResponse) -> None:
        self._unanswered -= 1
        self._changed.set()
        if answer.response.HasField("failure"):
            self._end(RequestError.from_failure(answer.response.failure))

    def failed(self, error: RequestError) -> None:
        self._end(_LinkLost(crashed=True) if error.reason == "NO_PROGRESS" else error)

    def lost(self, crashed: bool) -> None:
        self._end(_LinkLost(crashed))

    def _end(self, error: Exception) -> None:
        self._error = self._error or error
        self._changed.set()

    async def _wait_until_below(self, count: int) -> None:
        while self._unanswered >= count and not self._error:
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error


class SessionFailover:
    def __init__(self, model: ServedModel, call: Call, name: str, identity: Identity) -> None:
        self._model, self._call, self._name = model, call, name
        # Of the executor that had the session last.
        self._identity = identity
        # Executors that have crashed under it since it last got past what they were running.
        self.losses = 0

    async def move(
        self, session_log: SessionLog, crashed: bool, idle: Callable[[], bool]
    ) -> tuple[ExecutorLink, int]:
        """Returns a link, and the id of a session there that has the log's contents. Raises EXECUTOR_LOST.

        Parked sessions can be many times what a pool holds, and are rebuilt a few at a time. So the wait for
        room doesn't count while the session is `idle`.
        """
        deadline = self._count_loss(crashed)
        script = await asyncio.to_thread(ReplayScript, session_log.contents)
        refusing: set[Peer] = set()
        cause = "none was ready"
        while True:
            crowded = False
            for peer in self._candidates(session_log.bound):
                if peer in refusing or not peer.ready:
                    continue
                try:
                    return await self._replay(script, peer)
                except _LinkLost as loss:
                    deadline = self._count_loss(loss.crashed)
                except RequestError as error:
                    if error.reason == "CLOSED":
                        raise
                    cause = error.message
                    if error.reason in _PASSING_REASONS:
                        crowded = True
                    else:
                        refusing.add(peer)
            if refusing and refusing.issuperset(self._candidates(session_log.bound)):
                raise self.lost(f"its log can't be replayed: {cause}")
            fingerprint = self._identity.fingerprint
            if session_log.bound and self._model.pool.has_only_other_weights(fingerprint):
                raise self.lost(f"those that are left have other weights than {fingerprint}")
            seconds = self._model.settings.failover_seconds
            if crowded and idle():
                await asyncio.sleep(_IDLE_RETRY_SECONDS)
                deadline = time.monotonic() + seconds
            elif time.monotonic() < deadline:
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                raise self.lost(f"no other could go on within {seconds:g} s: {cause}")

    def lost(self, cause: str) -> RequestError:
        return RequestError(
            "EXECUTOR_LOST", f"the session's executor was lost, and {cause}", losses=self.losses
        )

    def _count_loss(self, crashed: bool) -> float:
        """Returns how long to wait for the next executor."""
        settings = self._model.settings
        self.losses += crashed
        if self.losses > settings.max_resubmissions:
            raise self.lost(f"that makes {self.losses} in a row, so it isn't tried again")
        log.info("replaying a session", request_id=self._call.request_id, session=self._name)
        self._call.metrics.resubmissions.inc()
        return time.monotonic() + settings.failover_seconds

    def _candidates(self, same_weights: bool) -> list[Peer]:
        """Those most like the last one first, and then the least busy."""
        last = self._identity
        peers = [peer for peer in self._model.pool.ready if peer.ready]
        kin = [peer for peer in peers if peer.identity.fingerprint == last.fingerprint]
        return sorted(kin if kin or same_weights else peers, key=lambda p: (p.identity != last, p.load))

    async def _replay(self, script: ReplayScript, peer: Peer) -> tuple[ExecutorLink, int]:
        await (replay := _Replay(peer.bulk)).run(script, self._call, self._name)
        facts, self._identity = self._call.facts, peer.identity
        facts.executor, facts.fingerprint = peer.address, peer.identity.fingerprint
        return peer.bulk, replay.id
