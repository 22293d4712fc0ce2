"""Work that outlives its executor: the frontend holds all that another one needs to go on."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence

import structlog

from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.call import Call
from tokenloom_frontend.core.catalog import ServedModel
from tokenloom_frontend.executors.link import ExecutorLink, Identity
from tokenloom_frontend.executors.peer import Peer

log = structlog.get_logger()


class ResumableJob(ABC):
    """Runs for the length of a `with` block."""

    def __init__(self, model: ServedModel, call: Call, scope: bytes, prompt: Sequence[int]) -> None:
        """`scope` and `prompt` let the router find the executor that has them cached."""
        self.model = model
        self.call = call
        # Set by its first output: from then on, only the weights that made that may go on with it.
        self.bound = False
        self._affinity = scope, prompt
        # Of the executor that had it last.
        self._identity: Identity | None = None
        self._link: ExecutorLink | None = None
        self._ids: list[int] = []
        self._losses = 0
        self._prepaid = 0
        self._failover_timer: asyncio.TimerHandle | None = None

    @abstractmethod
    def _usage(self) -> inference_pb2.Usage:
        """What the tenant is charged if the job ends now."""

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
        # Here, with no await before the charge, so that calls that come together don't all pass.
        self.call.account.check_tokens()
        if not self._place():
            raise self.model.not_ready()
        self.call.on_interrupt = self._fail
        usage = self._usage()
        self._prepay(usage.prompt_tokens + usage.completion_tokens)

    def __exit__(self, *_: object) -> None:
        self.call.on_interrupt = None
        self._withdraw()
        self.call.bill(self._usage(), self._prepaid)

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
        message = f"the executor was lost, and no other could go on within {settings.failover_seconds:g} s"
        error = RequestError("EXECUTOR_LOST", message, losses=self._losses)
        loop = asyncio.get_running_loop()
        self._failover_timer = loop.call_later(settings.failover_seconds, self._fail, error)
        self.model.pool.waiters[self._resume] = None
        self._resume()

    def _resume(self) -> None:
        if self._place() or not self.bound:
            return
        fingerprint = self.call.facts.fingerprint
        if self.model.pool.has_only_other_weights(fingerprint):
            message = f"the executor was lost, and those that are left have other weights than {fingerprint}"
            self._fail(RequestError("EXECUTOR_LOST", message, losses=self._losses, fingerprint=fingerprint))

    def _prepay(self, tokens: int) -> None:
        self._prepaid += tokens
        self.call.account.spend(tokens)

    def _fail(self, error: RequestError) -> None:
        self._withdraw()
        self._end(error)

    def _place(self) -> bool:
        peer = self.model.pool.choose(*self._affinity, self._length(), self._identity, self.bound)
        if peer is not None:
            self._withdraw()
            self._identity = peer.identity
            self.call.facts.executor, self.call.facts.fingerprint = peer.address, peer.identity.fingerprint
            self._link, self._ids = self._submit(peer)
        return peer is not None

    def _withdraw(self) -> None:
        """From its executor, or from the wait for one."""
        if self._link is not None:
            for number in self._ids:
                self._link.abort(number)
        if self._failover_timer is not None:
            self._failover_timer.cancel()
            del self.model.pool.waiters[self._resume]
        self._link = self._failover_timer = None
