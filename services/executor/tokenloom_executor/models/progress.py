"""Shows how far loading has got: a bar on a terminal, and a log line now and then elsewhere."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import structlog
from rich.console import Console
from rich.progress import Progress

from tokenloom_executor.checkpoints.interface import Entry

_SECONDS_BETWEEN_LINES = 5


@contextlib.contextmanager
def loading_progress(entries: Sequence[Entry]) -> Iterator[Callable[[Entry], None]]:
    total = sum(math.prod(entry.shape) for entry in entries)
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("Loading weights", total=total)
            yield lambda entry: bar.advance(task, math.prod(entry.shape))
        return
    done, last_line = 0, time.monotonic()

    def advance(entry: Entry) -> None:
        nonlocal done, last_line
        done += math.prod(entry.shape)
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            structlog.get_logger().info("loading weights", percent=100 * done // total)

    yield advance
