"""The executors of one model."""

import asyncio
from collections.abc import Callable, Sequence

import structlog

from tokenloom_common import executor_pb2
from tokenloom_common.failures import StartupError
from tokenloom_frontend.executors.dialer import Dialer
from tokenloom_frontend.executors.discovery import Target
from tokenloom_frontend.executors.link import Identity
from tokenloom_frontend.executors.peer import Peer
from tokenloom_frontend.executors.routing import ExecutorRouter

_LOOKUP_SECONDS = 1.0

log = structlog.get_logger()


class ExecutorPool:
    def __init__(
        self, targets: Sequence[Target], router: ExecutorRouter, on_change: Callable[[], None]
    ) -> None:
        self.peers: dict[str, Peer] = {}
        self.ready: list[Peer] = []
        # From the ready executor with the shortest context. It stays when the last executor goes.
        self.welcome: executor_pb2.Welcome | None = None
        # Called, oldest first, whenever an executor may have come or gone.
        self.waiters: dict[Callable[[], object], None] = {}
        self.router = router
        self._addresses: dict[Target, list[str]] = {target: [] for target in targets}
        self._on_change = on_change

    def choose(
        self, scope: bytes, prompt: Sequence[int], length: int, last: Identity | None, same_weights: bool
    ) -> Peer | None:
        """A ready executor whose context holds `length` tokens, as like the work's `last` one as can be."""
        peers = [peer for peer in self.ready if peer.ready and peer.context_length >= length]
        if last is not None:
            kin = [peer for peer in peers if peer.identity.fingerprint == last.fingerprint]
            peers = [peer for peer in kin if peer.identity == last] or kin or ([] if same_weights else peers)
        return self.router.choose(peers, scope, prompt) if peers else None

    @property
    def fingerprints(self) -> list[str]:
        return sorted({peer.identity.fingerprint for peer in self.ready} - {""})

    def has_only_other_weights(self, fingerprint: str) -> bool:
        """False while any executor is down, since it may come back with these."""
        listed = [peer for peer in self.peers.values() if peer.listed]
        return bool(listed) and all(p.ready and p.identity.fingerprint != fingerprint for p in listed)

    async def discover(
        self, snapshot: str = "", tenant: str = ""
    ) -> dict[Peer, executor_pb2.DiscoverResponse]:
        """Asks each ready executor for its adapters, and whether it has the snapshot."""
        request = executor_pb2.DiscoverRequest(snapshot=snapshot, tenant=tenant)
        peers = self.ready
        answers = await asyncio.gather(*(peer.discover(request) for peer in peers))
        return {peer: answer for peer, answer in zip(peers, answers, strict=True) if answer is not None}

    async def run(self, dialer: Dialer) -> None:
        """Keeps a peer for each address that the --executor names resolve to."""
        running: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            for target in self._addresses:
                tasks.create_task(self._follow(target, dialer, tasks, running))

    async def _follow(
        self, target: Target, dialer: Dialer, tasks: asyncio.TaskGroup, running: dict[str, asyncio.Task[None]]
    ) -> None:
        resolved = True
        while True:
            found = await target.resolve()
            # A name server's bad moment is no reason to drop executors that work.
            if found:
                self._addresses[target] = found
            elif resolved:
                log.warning("an executor's name doesn't resolve", name=str(target))
            resolved = bool(found)
            for address in found:
                if address not in self.peers:
                    self.peers[address] = Peer(address, str(target), dialer, self._update)
                    running[address] = tasks.create_task(self.peers[address].run())
            listed = {address for addresses in self._addresses.values() for address in addresses}
            for address, peer in list(self.peers.items()):
                peer.listed = address in listed
                if not (peer.listed or peer.load or peer.open_calls):
                    running.pop(address).cancel()
                    self.router.forget(self.peers.pop(address))
            self._update()
            await asyncio.sleep(_LOOKUP_SECONDS)

    def check_refusals(self) -> None:
        """Raises StartupError if every executor refuses this frontend."""
        peers = list(self.peers.values())
        if peers and all(peer.tokens.refusal for peer in peers):
            raise StartupError(f"executor {peers[0].address} doesn't fit: {peers[0].tokens.refusal}")

    def _update(self) -> None:
        ready = [peer for peer in self.peers.values() if peer.ready]
        if ready != self.ready:
            self._set_ready(ready)
        for waiter in list(self.waiters):
            waiter()

    def _set_ready(self, ready: list[Peer]) -> None:
        for peer in set(self.ready) - set(ready):
            self.router.forget(peer)
        for peer in set(ready) - set(self.ready):
            log.info("an executor is ready", executor=peer.address, **peer.identity._asdict())
        self.ready = ready
        if ready:
            self.welcome = min(ready, key=lambda peer: peer.context_length).tokens.welcome
        self._on_change()
