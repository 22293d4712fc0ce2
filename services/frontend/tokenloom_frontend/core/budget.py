"""One budget for the memory that calls hold, whichever door they came by: requests, and unsent output."""

from collections import Counter

from tokenloom_common.failures import RequestError

BUDGET_BYTES = 320 << 20
# Large calls together, and any one tenant, get only this share, so that neither can shut the rest out.
_SHARE = 0.75
_LARGE_BYTES = 256 << 10
# So that an operator can still look into a frontend whose budget is spent.
_NEVER_REFUSED_BYTES = 4 << 10
# A call within the limits can take more than the budget. Counted as this, such calls run one at a time.
_MOST_COUNTED_BYTES = 128 << 20

# What the frontend's memory grows by, about, for each of these.
CALL_BYTES = 16 << 10
TOKEN_BYTES = 64
LOGPROB_BYTES = 128


class ByteBudget:
    """Only for the event loop."""

    def __init__(self) -> None:
        self.held = 0
        self._by_tenant: Counter[str] = Counter()

    def room(self, tenant: str, large: bool) -> float:
        limit = BUDGET_BYTES * (_SHARE if large else 1)
        return min(limit - self.held, limit * _SHARE - self._by_tenant[tenant])

    def count(self, tenant: str, size: int) -> None:
        self.held += size
        self._by_tenant[tenant] += size


class Holding:
    """One call's part of the budget."""

    def __init__(self, budget: ByteBudget, tenant: str) -> None:
        self.size = 0
        self._counted = 0
        self._budget, self._tenant = budget, tenant
        self._released = False

    @property
    def room(self) -> float:
        return self._budget.room(self._tenant, large=True)

    def sibling(self) -> "Holding":
        """Another of the same tenant, for bytes that are given back sooner."""
        return Holding(self._budget, self._tenant)

    def grow(self, more: int) -> None:
        """Raises OVERLOADED, and then holds what it held. A negative count gives bytes back."""
        if self._released:
            return
        size = self.size + more
        added = min(size, _MOST_COUNTED_BYTES) - self._counted
        if size > _NEVER_REFUSED_BYTES and added > max(
            self._budget.room(self._tenant, size > _LARGE_BYTES), 0
        ):
            message = f"calls in flight hold {self._budget.held} bytes, which leaves no room for {size} more"
            raise RequestError("OVERLOADED", message)
        self._budget.count(self._tenant, added)
        self.size, self._counted = size, self._counted + added

    def release(self) -> None:
        """For good: a task that outlives its call by a moment changes nothing."""
        self.grow(-self.size)
        self._released = True
