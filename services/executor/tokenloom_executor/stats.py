"""What the executor counts."""

from tokenloom_common.histogram import Histogram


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
