"""Threads for compiling grammars, shared between tenants so that none can take them all."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_THREADS = 3
_THREADS_OF_A_TENANT = 2


class TenantQueue:
    """A free thread goes to the tenant that has the fewest, and then to the one that waited longest."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "grammar-compiler")
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[Callable[[], None]]] = {}
        self._running: Counter[str] = Counter()

    def put(self, tenant: str, task: Callable[[], None]) -> None:
        with self._lock:
            self._waiting.setdefault(tenant, deque()).append(task)
            self._start_more()

    def _start_more(self) -> None:
        while self._waiting and self._running.total() < _THREADS:
            tenant = min(self._waiting, key=self._running.__getitem__)
            if self._running[tenant] == _THREADS_OF_A_TENANT:
                return
            tasks = self._waiting.pop(tenant)
            self._running[tenant] += 1
            self._threads.submit(self._run, tenant, tasks.popleft())
            if tasks:
                self._waiting[tenant] = tasks

    def _run(self, tenant: str, task: Callable[[], None]) -> None:
        try:
            task()
        finally:
            with self._lock:
                self._running -= Counter([tenant])
                self._start_more()
