"""How a session's requests have fared, for those that name them in `after`."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from tokenloom_common.failures import RequestError, bad_field
from tokenloom_executor.sessions.transaction import NotYet, bounded

REMEMBERED = 4096


class History:
    def __init__(self) -> None:
        self.last_id = -1
        self._open: set[int] = set()
        self._succeeded: OrderedDict[int, bool] = OrderedDict()
        # The highest id that has been forgotten, and the highest of those that failed.
        self._forgotten = self._forgotten_failure = -1

    def check_known(self, after: Sequence[int]) -> None:
        for earlier in bounded(after, REMEMBERED, "after"):
            if not (earlier in self._open or earlier in self._succeeded or earlier <= self._forgotten):
                raise bad_field("after", f"names {earlier}, which isn't the id of an earlier request")

    def open(self, number: int) -> None:
        self.last_id = number
        self._open.add(number)

    def close(self, number: int, succeeded: bool) -> None:
        self._open.remove(number)
        self._succeeded[number] = succeeded
        if len(self._succeeded) > REMEMBERED:
            oldest, succeeded = self._succeeded.popitem(last=False)
            self._forgotten = max(self._forgotten, oldest)
            if not succeeded:
                self._forgotten_failure = max(self._forgotten_failure, oldest)

    def require(self, after: Iterable[int]) -> None:
        """Raises unless all of them have succeeded."""
        for earlier in after:
            if earlier in self._open:
                raise NotYet
            if earlier not in self._succeeded and earlier <= self._forgotten_failure:
                raise bad_field("after", f"names {earlier}, but only the last {REMEMBERED} outcomes are kept")
            if not self._succeeded.get(earlier, True):
                message = f"request {earlier}, which this one was to follow, failed"
                raise RequestError("QUEUE_HALTED", message, failed_id=earlier)
