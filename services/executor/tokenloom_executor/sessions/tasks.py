"""Coroutines on the engine's thread, for work that waits for the store or a step several times in a row."""

from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from types import coroutine
from typing import Any, TypeVar

from tokenloom_executor.engine import Engine

T = TypeVar("T")


@coroutine
def result(future: "Future[T]") -> Generator["Future[T]", None, T]:
    if not future.done():
        yield future
    return future.result()


def callback(start: Callable[[Callable[[T], None]], object]) -> "Future[T]":
    """Calls a function that takes a callback, and returns what that will be given."""
    future: Future[T] = Future()
    start(future.set_result)
    return future


def spawn(engine: Engine, work: Coroutine[Any, None, T]) -> "Future[T]":
    """Runs it up to its first wait before returning. It may only await `result`."""
    outcome: Future[T] = Future()

    def resume() -> None:
        try:
            awaited = work.send(None)
        except StopIteration as stop:
            outcome.set_result(stop.value)
        except Exception as error:
            outcome.set_exception(error)
        else:
            awaited.add_done_callback(lambda _: engine.post(resume))

    resume()
    return outcome
