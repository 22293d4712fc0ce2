"""A histogram cheap enough to take every token or step."""

from bisect import bisect_left
from collections.abc import Sequence

from tokenloom_common import executor_pb2

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)


class Histogram:
    def __init__(self, upper_bounds: Sequence[float] = SECONDS) -> None:
        self._upper_bounds = upper_bounds
        self._counts = [0] * (len(upper_bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._upper_bounds, value)] += 1
        self._sum += value

    def to_proto(self) -> executor_pb2.Histogram:
        return executor_pb2.Histogram(upper_bounds=self._upper_bounds, counts=self._counts, sum=self._sum)
