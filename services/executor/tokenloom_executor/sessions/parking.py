"""An idle session's pages leave the pool for the store, and come back with its next request.

A parked page's blocks stay cached until their space is needed, so in a pool with room nothing is read back.
If the store loses a page, the session ends here, and its frontend replays it. So a session is parked only
while it could be replayed without the store.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from tokenloom.v1 import common_pb2
from tokenloom_common.failures import RequestError
from tokenloom_executor.cache.resources import PageRecord, Resource
from tokenloom_executor.scheduling.job import Flow
from tokenloom_executor.sessions.command import Command
from tokenloom_executor.sessions.room import wait_for_pages
from tokenloom_executor.sessions.state import SessionState
from tokenloom_executor.sessions.stored_pages import StoredPages
from tokenloom_executor.sessions.tasks import result, spawn
from tokenloom_executor.sessions.transaction import NotYet

# How long a request waits for other sessions to leave room for its own session's pages.
WAKE_SECONDS = 30.0
_MOST_RECORD_SECONDS = 86_400


class Parking:
    """One session's. Only pages that nobody else has are parked."""

    def __init__(self, session: SessionState, stored: StoredPages, on_loss: Callable[[], None]) -> None:
        self._session, self._table, self._shared = session, session.pages, session.shared
        self._stored, self._on_loss = stored, on_loss
        # A record lives twice this long, so it outlasts a session that is parked in the first half of that.
        self._fresh_seconds = min(session.shared.idle_seconds, _MOST_RECORD_SECONDS) + WAKE_SECONDS
        self._has_parked = self._closed = False
        # The keys of its pages' records, and the rows whose recurrent states are stored under `_id`.
        self._keys: set[bytes] = set()
        self._id, self._states = b"", list[int]()
        self._parking: Future[None] | None = None
        # The start of the silence in which it last tried to park, and when to try again in that one.
        self._retry = (0.0, 0.0)
        self._waking: Future[None] | None = None
        self._waiting: set[Command] = set()

    def park_if_due(self, now: float, silent_since: float, still_idle: Callable[[], bool]) -> None:
        if not self._replayable:
            if self._has_parked and (self._waking is None or self._waking.done()):
                self._start_waking(self._session.flow(common_pb2.PRIORITY_NORMAL))
            return
        due = self._retry[1] if self._retry[0] == silent_since else silent_since + self._shared.park_seconds
        if now >= due and (self._parking is None or self._parking.done()):
            # It tries again, ever less often, since a snapshot may go or the store come back.
            self._retry = silent_since, now + (now - silent_since) / 2
            self._parking = spawn(self._shared.engine, self._park(still_idle))

    def require_pages(self, command: Command) -> None:
        """Raises NotYet until they are back. The requests that waited together fail together."""
        if not self._has_parked:
            return
        waking = self._waking
        if waking is None or (waking.done() and command not in self._waiting):
            waking = self._start_waking(command.flow)
        if not waking.done():
            self._waiting.add(command)
            raise NotYet
        waking.result()

    def close(self) -> None:
        """After its handles have been freed."""
        self._closed = True
        self._session.imports.let_go()
        self._delete_unused()
        self._delete_states()

    @property
    def _replayable(self) -> bool:
        return self._session.logged and self._session.imports.intact

    def _start_waking(self, flow: Flow) -> "Future[None]":
        self._waiting = set()
        self._waking = spawn(self._shared.engine, self._wake(flow))
        return self._waking

    async def _park(self, still_idle: Callable[[], bool]) -> None:
        if not (pages := self._own_pages()):
            return
        now = time.monotonic()
        changed = [page for page in pages if page.written and not self._is_saved(page, now)]
        for page in changed:
            page.record = PageRecord(secrets.token_bytes(16), now + self._fresh_seconds)
        self._delete_unused()
        keyed = [(page.record.key, page) for page in changed if page.record]
        self._keys.update(key for key, _ in keyed)
        for page in pages:
            page.users += 1
        if not (saved := await self._stored.save(keyed, 2 * self._fresh_seconds)):
            for page in changed:
                page.record = None
        elif not self._states:
            self._id = secrets.token_bytes(16)
            self._states = await self._stored.save_states(self._id, pages, 2 * self._fresh_seconds)
        for page in pages:
            page.stop_using()
        if self._closed:
            self.close()
        elif saved and still_idle() and self._replayable:
            self._session.imports.keep()
            # The last first, so that a sequence is evicted from its end.
            for page in reversed(pages):
                page.park()
            self._has_parked = True
        elif not self._has_parked:
            self._delete_states()

    async def _wake(self, flow: Flow) -> None:
        pages = await self._reserve()
        for page in pages:
            page.users += 1
        try:
            if evicted := [page for page in pages if not page.reclaim()]:
                await wait_for_pages(
                    self._shared.scheduler, flow, len(evicted), partial(_take_blocks, evicted)
                )
        except RequestError:
            for page in pages:
                page.park()
            raise
        else:
            if await self._stored.load([(page.record.key, page) for page in evicted if page.record]):
                await self._stored.load_states(self._id, self._states)
                self._delete_states()
                self._session.imports.let_go()
                self._has_parked, self._waiting = False, set()
            else:
                self._session.imports.keep_for_replay()
                self._on_loss()
        finally:
            for page in pages:
                page.stop_using()

    def _is_saved(self, page: Resource, now: float) -> bool:
        """A record that another session wrote goes with that session."""
        return page.record is not None and page.record.key in self._keys and now < page.record.fresh

    def _own_pages(self) -> list[Resource]:
        handles = Counter(self._table.resources.values())
        return [p for p, count in handles.items() if p.owners == count and not (p.parked or p.users)]

    async def _reserve(self) -> list[Resource]:
        """Waits until sessions may hold that many more pages."""
        deadline = time.monotonic() + WAKE_SECONDS
        while True:
            pages = [page for page in dict.fromkeys(self._table.resources.values()) if page.parked]
            try:
                if pages:
                    self._table.pool.require_share(len(pages))
                break
            except RequestError:
                if time.monotonic() >= deadline:
                    raise
            await result(self._shared.next_sweep)
        for page in pages:
            page.unpark()
        return pages

    def _delete_unused(self) -> None:
        used = {page.record.key for page in self._table.resources.values() if page.record}
        self._stored.delete(self._keys - used)
        self._keys &= used

    def _delete_states(self) -> None:
        self._stored.delete_states(self._id, self._states)
        self._states = []


def _take_blocks(pages: list[Resource]) -> None:
    for page in pages:
        page.take_blocks()
