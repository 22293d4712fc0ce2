"""What a tenant may do, and how much of its quotas it has used at this frontend."""

import math
import time
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from tokenloom.v1 import common_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError

# There is no telling when one of a tenant's calls will end.
_RETRY_FULL_SECONDS = 1


class TenantLimits(BaseModel):
    """A [limits.TENANT] table of the auth file."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    weight: float = Field(default=1.0, ge=0.001, le=1e6)
    tokens_per_minute: int | None = Field(default=None, ge=1, lt=2**63)
    max_requests: int | None = Field(default=None, ge=1)
    session_pages: int | None = Field(default=None, ge=0, lt=2**32)
    max_priority: Literal["low", "normal", "high"] = "high"
    adapters: list[str] | None = None


class Account:
    """Outlives a reload of the auth file, so that a reload forgives nothing."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.limits = TenantLimits()
        self.calls = 0
        # Tokens spent and not yet earned back. A call that was let in is never cut, so it can pass the quota.
        self._owed = 0.0
        self._owed_at = time.monotonic()

    def set_limits(self, limits: TenantLimits) -> None:
        self.spend(0)
        self.limits = limits

    def to_proto(self) -> executor_pb2.Tenant:
        limits = self.limits
        return executor_pb2.Tenant(name=self.name, weight=limits.weight, session_pages=limits.session_pages)

    def spend(self, tokens: int) -> None:
        """A negative count is a refund."""
        now, quota = time.monotonic(), self.limits.tokens_per_minute
        left = max(self._owed - (now - self._owed_at) * quota / 60, 0) + tokens if quota else 0
        self._owed, self._owed_at = max(left, 0), now

    def check_tokens(self) -> None:
        self.spend(0)
        quota = self.limits.tokens_per_minute
        # A whole token must be left, or the first instant's refill would let one more call in.
        if quota and (short := self._owed + 1 - quota) > 0:
            seconds = math.ceil(short * 60 / quota * 1000) / 1000
            raise self._over("tokens_per_minute", quota, f"has used its {quota} tokens a minute", seconds)

    def check_calls(self) -> None:
        limit = self.limits.max_requests
        if limit and self.calls >= limit:
            raise self._over("max_requests", limit, f"has its {limit} calls in flight", _RETRY_FULL_SECONDS)

    def priority(self, asked: common_pb2.Priority) -> common_pb2.Priority:
        """The one to run at. Work that names none is low if its tenant can have no other."""
        name = self.limits.max_priority
        if name == "high":
            return asked
        highest = common_pb2.PRIORITY_LOW if name == "low" else common_pb2.PRIORITY_NORMAL
        if asked > highest:
            message = f"priority must be at most PRIORITY_{name.upper()} for tenant {self.name!r}"
            raise RequestError("NOT_ALLOWED", message, field="priority")
        return asked or highest

    def may_use(self, adapter: str) -> bool:
        return self.limits.adapters is None or adapter in self.limits.adapters

    def check_adapter(self, adapter: common_pb2.Adapter, field: str = "adapter") -> None:
        if adapter.name and not self.may_use(adapter.name):
            message = f"{field}.name is {adapter.name[:256]!r}, which tenant {self.name!r} may not use"
            raise RequestError("NOT_ALLOWED", message, field=f"{field}.name")

    def _over(self, quota: str, limit: int, problem: str, seconds: float) -> RequestError:
        message = f"tenant {self.name!r} {problem}: try again in {seconds:g} s"
        return RequestError("QUOTA", message, quota=quota, limit=limit, retry_seconds=seconds)
