"""What an executor remembers of a session besides its handles: each queue's state, and requests' outcomes."""

from array import array
from dataclasses import dataclass

from tokenloom.v1 import session_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.session_limits import REMEMBERED_OUTCOMES

_QUEUE_BYTES = 192


@dataclass(slots=True)
class QueueProgress:
    drawn: int = 0
    last_token: int = 0
    halted_by: int | None = None


class SessionProgress:
    def __init__(self) -> None:
        self._queues: dict[int, QueueProgress] = {}
        # The latest ids that were answered, and for each whether it failed.
        self._answered, self._failed = array("Q"), bytearray()
        self._forgotten: int | None = None
        self._forgotten_failure: int | None = None

    @property
    def size(self) -> int:
        return _QUEUE_BYTES * len(self._queues) + 9 * len(self._answered)

    def last_token(self, queue: int) -> int:
        return self._queues[queue].last_token if queue in self._queues else 0

    def note(self, queue: int, response: session_pb2.OpenResponse, named: bool) -> None:
        """`named` is false for a request whose id was out of order."""
        if (state := self._queues.get(queue)) is None:
            state = self._queues[queue] = QueueProgress()
        if not (failed := response.HasField("failure")):
            # Only resume_queue succeeds on a halted queue.
            state.halted_by = None
        elif state.halted_by is None:
            state.halted_by = response.id
        for output in response.outputs:
            if output.HasField("sample"):
                state.drawn, state.last_token = state.drawn + 1, output.sample.token_id
        if named:
            self._answered.append(response.id)
            self._failed.append(failed)
        if len(self._answered) >= 2 * REMEMBERED_OUTCOMES:
            self._forget(REMEMBERED_OUTCOMES)

    def to_proto(self, session_id: int, last_id: int | None) -> executor_pb2.ResumedSession:
        queues = [
            executor_pb2.QueueState(
                queue=number, drawn=state.drawn, last_token=state.last_token, halted_by=state.halted_by
            )
            for number, state in self._queues.items()
        ]
        return executor_pb2.ResumedSession(
            session_id=session_id,
            last_id=last_id,
            queues=queues,
            answered_ids=self._answered,
            failed_ids=self._failures(len(self._answered)),
            forgotten_id=self._forgotten,
            forgotten_failure_id=self._forgotten_failure,
        )

    def _failures(self, count: int) -> list[int]:
        return [
            number for number, failed in zip(self._answered[:count], self._failed, strict=False) if failed
        ]

    def _forget(self, count: int) -> None:
        self._forgotten = max(self._forgotten or 0, *self._answered[:count])
        if failures := self._failures(count):
            self._forgotten_failure = max(self._forgotten_failure or 0, *failures)
        del self._answered[:count], self._failed[:count]
