"""A store as the executor sees it: checked records, by key, with deadlines and no errors."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from enum import StrEnum
from functools import partial
from typing import TypeVar

import structlog

from tokenloom_executor.cache.tiers import records
from tokenloom_executor.cache.tiers.counts import TierCounts
from tokenloom_executor.cache.tiers.lane import StoreLane
from tokenloom_executor.cache.tiers.memory import Address, Bytes
from tokenloom_executor.cache.tiers.store import Record, Store

# The most that is read or written at once, unless one record is larger.
BATCH_BYTES = 16 << 20
# Nothing waits for a write, and one may have to evict, so it gets this many times a read's time.
_WRITE_PATIENCE = 10
# A lookup waits for a thread this many times its deadline. Otherwise a slow store would pace admissions.
_QUEUE_PATIENCE = 3
_CLEAR_SECONDS = 60.0
# Faults that follow each other within this time are one outage, which is logged once.
_OUTAGE_SECONDS = 60.0
# Stands for the group of a record that is neither a block nor a state.
_BLOB = -2

T = TypeVar("T")
log = structlog.get_logger()


class Space(StrEnum):
    PREFIXES = "prefixes"
    # ClearPrefixCache leaves these.
    SESSIONS = "sessions"


class StoreClient:
    """Any thread may use it. Every call returns at once, and its future gives None if the store failed.

    Lookups, reads and writes have a lane each, so a full store is still read, and a large read delays no
    lookup. Whatever changes the store shares one thread, and so keeps its order.
    """

    def __init__(self, store: Store, fingerprint: str, identity: str, timeout: float) -> None:
        """`identity` covers all but the weights that decides a record's bytes."""
        self.counts = TierCounts("store")
        self._store, self._identity, self._timeout = store, identity, timeout
        # It starts every name, so it can't be empty.
        self._fingerprint = fingerprint or "unknown"
        self._lock = threading.Lock()
        self._last_fault = -_OUTAGE_SECONDS
        self._lookups, self._reads, self._writes = self._lanes = [
            StoreLane(name, threads, store.ping, self._report)
            for name, threads in [("lookup", 4), ("read", 2), ("write", 1)]
        ]
        # So that a wrong address or password is in the log at start.
        self._lookups.run(store.ping, timeout)

    @property
    def readable(self) -> bool:
        return self._lookups.up and self._reads.up

    @property
    def writable(self) -> bool:
        return self._writes.up

    @property
    def idle(self) -> bool:
        return all(lane.idle for lane in self._lanes)

    def watch(self) -> None:
        for lane in self._lanes:
            lane.watch(self._timeout)

    def put(self, key: bytes, data: bytes, seconds: float) -> "Future[bool | None]":
        """Keeps a session's bytes for this long."""
        return self.write(Space.SESSIONS, [((key, _BLOB), data)], seconds)

    def get(self, key: bytes, max_bytes: int) -> "Future[bytes | None]":
        def work() -> bytes | None:
            [payload] = self._payloads(Space.SESSIONS, [(key, _BLOB)], [max_bytes], exact=False)
            return None if payload is None else bytes(payload)

        return self._reads.run(work, self._seconds(max_bytes))

    def delete(self, keys: Iterable[bytes]) -> "Future[bool | None]":
        """Undoes `put`."""
        return self.remove(Space.SESSIONS, [(key, _BLOB) for key in keys])

    def search(self, pages: Sequence[Sequence[Address]], least: int) -> "Future[set[Address] | None]":
        """Which of a prompt's records are there. Past `least` pages, it stops at one that has none."""

        def work() -> set[Address]:
            found: set[Address] = set()
            start, end = 0, max(least + 1, 4)
            while addresses := [address for page in pages[start:end] for address in page]:
                there = self._store.contains(self._names(Space.PREFIXES, addresses))
                found.update(address for address, hit in zip(addresses, there, strict=True) if hit)
                if found.isdisjoint(pages[min(end, len(pages)) - 1]):
                    break
                start, end = end, 4 * end
            return found

        return self._lookups.run(work, self._timeout, queue_seconds=_QUEUE_PATIENCE * self._timeout)

    def read(
        self, space: Space, rows: Sequence[tuple[Address, Bytes]], finished: Callable[[], None]
    ) -> "Future[list[bool] | None]":
        """Fills rows, and says which. A row may be written until `finished` is called, even if it is late."""
        addresses, sizes = [address for address, _ in rows], [len(row) for _, row in rows]

        def work() -> list[bool]:
            payloads = self._payloads(space, addresses, sizes, exact=True)
            for (_, row), payload in zip(rows, payloads, strict=True):
                if payload is not None:
                    row[:] = payload
            return [payload is not None for payload in payloads]

        return self._reads.run(work, self._seconds(sum(sizes)), finished)

    def write(
        self,
        space: Space,
        rows: Sequence[tuple[Address, Bytes | bytes]],
        seconds: float | None = None,
        finished: Callable[[], None] = lambda: None,
    ) -> "Future[bool | None]":
        """The rows must not change until `finished` is called."""
        payloads = [memoryview(row) if isinstance(row, bytes) else row.data for _, row in rows]
        size = sum(map(len, payloads))

        def work() -> bool:
            named = zip(self._names(space, [address for address, _ in rows]), payloads, strict=True)
            batch = [Record(name, records.preamble(name, data, seconds), data) for name, data in named]
            self._store.write(batch, seconds)
            self.counts.written_bytes += size
            return True

        return self._writes.run(work, _WRITE_PATIENCE * self._seconds(size), finished)

    def touch(self, addresses: Sequence[Address]) -> "Future[list[bool] | None]":
        return self._change(lambda: self._store.touch(self._names(Space.PREFIXES, addresses)))

    def remove(self, space: Space, addresses: Sequence[Address]) -> "Future[bool | None]":
        """Like `clear`, it is tried even on a full store."""

        def work() -> bool:
            self._store.delete(self._names(space, addresses))
            return True

        return self._writes.run(work, _WRITE_PATIENCE * self._timeout, even_if_down=True)

    def clear(self) -> "Future[bool | None]":
        """Deletes the prefixes of these weights, under any arithmetic."""

        def work() -> bool:
            self._store.clear(f"{self._fingerprint}/{Space.PREFIXES}")
            return True

        return self._writes.run(work, _CLEAR_SECONDS, even_if_down=True)

    def _change(self, work: Callable[[], T]) -> "Future[T | None]":
        return self._writes.run(work, _WRITE_PATIENCE * self._timeout)

    def _payloads(
        self, space: Space, addresses: Sequence[Address], sizes: Sequence[int], exact: bool
    ) -> list[memoryview | None]:
        names = self._names(space, addresses)
        # One byte more shows a record that is too long.
        found = self._store.read(names, [records.OVERHEAD + size + 1 for size in sizes])
        payloads: list[memoryview | None] = []
        for name, record, size in zip(names, found, sizes, strict=True):
            try:
                payload = None if record is None else records.payload_of(name, record)
                if payload is not None and (len(payload) != size if exact else len(payload) > size):
                    raise records.DamagedRecord(f"record {name} has the wrong size for this model")
            except records.DamagedRecord as damage:
                payload = None
                self._report(str(damage))
                self._change(partial(self._store.delete, [name]))
            if payload is not None:
                with self._lock:
                    self.counts.hits += 1
                    self.counts.read_bytes += len(payload)
            payloads.append(payload)
        return payloads

    def _names(self, space: Space, addresses: Iterable[Address]) -> list[str]:
        folder = f"{self._fingerprint}/{space}"
        return [records.record_name(folder, self._identity, key, group) for key, group in addresses]

    def _seconds(self, size: int) -> float:
        return self._timeout * max(1, size / BATCH_BYTES)

    def _report(self, cause: str) -> None:
        with self._lock:
            self.counts.errors += 1
            previous, self._last_fault = self._last_fault, time.monotonic()
            is_new = self._last_fault - previous >= _OUTAGE_SECONDS
        if is_new:
            log.warning(
                "the KV store failed, which costs only misses", store=self._store.location, cause=cause
            )
