"""How a session's requests have fared, for those that name them in `after`."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from tokenloom_common.failures import RequestError, bad_field
from tokenloom_common.session_limits import REMEMBERED_OUTCOMES
from tokenloom_executor.sessions.transaction import NotYet, bounded

REMEMBERED = REMEMBERED_OUTCOMES
NO_ID = -1


class History:
    def __init__(self) -> None:
        self.last_id = NO_ID
        self._open: set[int] = set()
        self._succeeded: OrderedDict[int, bool] = OrderedDict()
        # The highest id that has been forgotten, and the highest of those that failed.
        self._forgotten = self._forgotten_failure = NO_ID

    def restore(
        self, last_id: int, answered: Iterable[int], failed: set[int], forgotten: int, forgotten_failure: int
    ) -> None:
        """Replaces all with what another executor had. No request is open."""
        self._succeeded.clear()
        self.last_id, self._forgotten, self._forgotten_failure = last_id, forgotten, forgotten_failure
        for number in answered:
            self.open(number)
            self.close(number, number not in failed)

    def check_known(self, after: Sequence[int], last_id: int) -> None:
        for earlier in bounded(after, REMEMBERED, "after"):
            known = earlier in self._open or earlier in self._succeeded or earlier <= self._forgotten
            if not known or earlier > last_id:
                raise bad_field("after", f"names {earlier}, which isn't the id of an earlier request")

    def open(self, number: int) -> None:
        self.last_id = max(self.last_id, number)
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
