"""Work that outlives its executor: the frontend holds all that another one needs to go on."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence

import structlog

from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.call import Call
from tokenloom_frontend.core.catalog import ServedModel
from tokenloom_frontend.executors.link import ExecutorLink
from tokenloom_frontend.executors.peer import Peer

log = structlog.get_logger()


class ResumableJob(ABC):
    """Runs for the length of a `with` block."""

    def __init__(self, model: ServedModel, call: Call, scope: bytes, prompt: Sequence[int]) -> None:
        """`scope` and `prompt` let the router find the executor that has them cached."""
        self.model = model
        self.call = call
        self._affinity = scope, prompt
        self._link: ExecutorLink | None = None
        self._ids: list[int] = []
        self._losses = 0
        self._failover_timer: asyncio.TimerHandle | None = None

    @abstractmethod
    def _length(self) -> int:
        """The shortest context that it can go on in."""

    @abstractmethod
    def _submit(self, peer: Peer) -> tuple[ExecutorLink, list[int]]:
        """Sends what is left to do. Returns the link and the ids that it took."""

    @abstractmethod
    def _end(self, error: RequestError) -> None:
        """Hands the caller what there is, and the error."""

    def __enter__(self) -> None:
        if not self._place():
            raise self.model.not_ready()
        self.call.on_interrupt = self._fail

    def __exit__(self, *_: object) -> None:
        self.call.on_interrupt = None
        self._withdraw()

    def failed(self, error: RequestError) -> None:
        if error.reason == "DRAINING" and self._link is not None:
            # It may have crossed the executor's own announcement.
            self._link.draining = True
            self.lost(crashed=False)
        else:
            self._fail(error)

    def lost(self, crashed: bool) -> None:
        self._withdraw()
        settings = self.model.settings
        self._losses += crashed
        if self._losses > settings.max_resubmissions:
            message = f"{self._losses} executors were lost under this request, so it isn't tried again"
            self._fail(RequestError("EXECUTOR_LOST", message, losses=self._losses))
            return
        log.info("resubmitting", request_id=self.call.request_id)
        self.call.metrics.resubmissions.inc()
        if not self._place():
            message = f"the executor was lost, and no other was ready within {settings.failover_seconds:g} s"
            error = RequestError("EXECUTOR_LOST", message, losses=self._losses)
            loop = asyncio.get_running_loop()
            self._failover_timer = loop.call_later(settings.failover_seconds, self._fail, error)
            self.model.pool.waiters[self._place] = None

    def _fail(self, error: RequestError) -> None:
        self._withdraw()
        self._end(error)

    def _place(self) -> bool:
        peer = self.model.pool.choose(*self._affinity, self._length())
        if peer is not None:
            self._withdraw()
            self._link, self._ids = self._submit(peer)
        return peer is not None

    def _withdraw(self) -> None:
        """From its executor, or from the wait for one."""
        if self._link is not None:
            for number in self._ids:
                self._link.abort(number)
        if self._failover_timer is not None:
            self._failover_timer.cancel()
            del self.model.pool.waiters[self._place]
        self._link = self._failover_timer = None
