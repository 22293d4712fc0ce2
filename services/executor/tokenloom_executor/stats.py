"""What the executor counts."""

from tokenloom.executor.v1 import executor_pb2
from tokenloom.internal.histogram import Histogram


class Stats:
    def __init__(self) -> None:
        self.steps = 0
        self.computed_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.queue_seconds = Histogram()
        self.step_seconds = Histogram()
        self.batch_tokens = Histogram([2.0**power for power in range(15)])

    def count_step(self, rows: int, seconds: float) -> None:
        self.steps += 1
        self.computed_tokens += rows
        self.batch_tokens.observe(rows)
        self.step_seconds.observe(seconds)

    def to_message(self) -> executor_pb2.GetStatsResponse:
        response = executor_pb2.GetStatsResponse(
            queue_seconds=self.queue_seconds.to_proto(),
            batch_tokens=self.batch_tokens.to_proto(),
            step_seconds=self.step_seconds.to_proto(),
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
        )
        response.stats.steps = self.steps
        response.stats.computed_tokens = self.computed_tokens
        return response
