"""A session's log, and the limits on its size."""

import heapq
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tokenloom.v1 import session_pb2
from tokenloom_common import executor_pb2
from tokenloom_frontend.core.replay.contents import Effect, SessionContents
from tokenloom_frontend.core.replay.progress import SessionProgress
from tokenloom_frontend.core.replay.values import VALUE_BYTES, SnapshotImport

# For the logs of all sessions together. It is apart from the calls' budget, so that logs refuse no call.
ALL_LOGS_BYTES = 128 << 20
# A log is swept when it has grown by half, or by this much if that is more.
_LEAST_GROWTH_BYTES = 16 << 10


class SentRequest(NamedTuple):
    data: bytes
    queue: int
    # The highest id that the client had used before it.
    last_id: int | None


class SessionLog:
    def __init__(self, page_size: int) -> None:
        self.contents, self.progress = SessionContents(page_size), SessionProgress()
        # Whether the client has been told of a result that only these weights would give.
        self.bound = False
        # Effects that an unanswered request may turn out to precede, each after its place in their order
        # and the serial of the first request that was sent too late to precede it.
        self._early: list[tuple[int, int, int, Effect]] = []
        self._early_bytes = 0
        self._sweep_size = _LEAST_GROWTH_BYTES

    @property
    def size(self) -> int:
        return self.contents.size + self.progress.size + self._early_bytes

    def record(self, request: SentRequest, answer: executor_pb2.SessionResponse, next_serial: int) -> None:
        response = answer.response
        if not response.HasField("failure"):
            effect = Effect(request.data, self.progress.last_token(request.queue), _import_of(answer))
            heapq.heappush(self._early, (answer.order, next_serial, answer.serial, effect))
            self._early_bytes += VALUE_BYTES + len(request.data)
            self.bound |= bool(response.outputs or response.embeddings or response.HasField("snapshot"))
        self.progress.note(request.queue, response, request.last_id is None or response.id > request.last_id)

    def settle(self, oldest_unanswered: int) -> None:
        """Takes a serial. Applies the effects that no request from that one on can have preceded."""
        while self._early and self._early[0][1] <= oldest_unanswered:
            *_, effect = heapq.heappop(self._early)
            self._early_bytes -= VALUE_BYTES + len(effect.request)
            self.contents.apply(effect)

    def compact(self) -> bool:
        """Whether it did, so that `size` is exact. A walk after every request would cost too much."""
        if self.size < self._sweep_size:
            return False
        self.contents.sweep()
        self._sweep_size = self.size + max(self.size // 2, _LEAST_GROWTH_BYTES)
        return True


def _import_of(answer: executor_pb2.SessionResponse) -> SnapshotImport | None:
    if not answer.snapshot_id:
        return None
    snapshot: session_pb2.Snapshot = answer.response.snapshot
    return SnapshotImport(snapshot.name, answer.snapshot_id, snapshot.kind, snapshot.count)


# Makes a session give its log up, and takes the reason.
DropLog = Callable[[str], None]


class LogBudget:
    """When the logs take too much together, the tenant with the most loses its largest."""

    def __init__(self, most_bytes: int = ALL_LOGS_BYTES) -> None:
        self._most_bytes = most_bytes
        self._held = 0
        self._logs: dict[DropLog, tuple[str, int]] = {}

    def count(self, drop: DropLog, tenant: str, size: int) -> None:
        self.forget(drop)
        self._logs[drop] = tenant, size
        self._held += size
        while self._held > self._most_bytes:
            by_tenant: Counter[str] = Counter()
            for owner, held in self._logs.values():
                by_tenant[owner] += held
            victim = max(self._logs, key=lambda each: (by_tenant[self._logs[each][0]], self._logs[each][1]))
            self.forget(victim)
            victim(f"the logs of all sessions had outgrown {self._most_bytes >> 20} MiB")

    def forget(self, drop: DropLog) -> None:
        self._held -= self._logs.pop(drop, ("", 0))[1]
