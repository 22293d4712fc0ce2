"""When to send a failed call again."""

import math
import random
import time

from tokenloom._errors import Retry, TokenloomError

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 8.0


class Attempts:
    """One call's attempts, which share its timeout."""

    def __init__(self, max_retries: int, timeout: float | None) -> None:
        if max_retries < 0:
            raise ValueError(f"max_retries must be 0 or more, not {max_retries}")
        self._retries_left = max_retries
        self._deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self._pause = FIRST_PAUSE_SECONDS
        self._tried_in_doubt = False

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def pause_after(self, error: TokenloomError) -> float:
        """Raises the error if another attempt can't help, or would start after the deadline."""
        # Callers that were refused together must not come back together.
        pause = (error.retry_after or 0) + self._pause * random.uniform(0.5, 1)
        in_doubt = error.retry is Retry.MAYBE
        hopeless = error.retry is Retry.NO or (in_doubt and self._tried_in_doubt)
        if hopeless or not self._retries_left or pause >= self.seconds_left():
            raise error from None
        self._retries_left -= 1
        self._tried_in_doubt |= in_doubt
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        return pause
