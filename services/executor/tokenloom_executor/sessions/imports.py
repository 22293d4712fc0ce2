"""The snapshots that a replay of a session would import again.

A store that loses a parked session's pages has probably lost these too, so the executor keeps them meanwhile.
"""

import time

from tokenloom_executor.sessions.snapshots import Snapshot

# How long they wait for the replay of a session whose pages were lost.
REPLAY_SECONDS = 10.0


class ImportedSnapshots:
    def __init__(self) -> None:
        self._snapshots: set[Snapshot] = set()

    @property
    def intact(self) -> bool:
        """Whether this executor still has them all."""
        return all(snapshot.resources for snapshot in self._snapshots)

    def add(self, snapshot: Snapshot) -> None:
        # One that is gone settles the matter, and the set mustn't grow for ever.
        if self.intact:
            self._snapshots.add(snapshot)

    def clear(self) -> None:
        self.let_go()
        self._snapshots.clear()

    def keep(self) -> None:
        """Until `let_go`, they stay even if they are dropped or expire."""
        for snapshot in self._snapshots:
            snapshot.keepers.add(self)

    def keep_for_replay(self) -> None:
        for snapshot in self._snapshots:
            snapshot.kept_until = time.monotonic() + REPLAY_SECONDS

    def let_go(self) -> None:
        for snapshot in self._snapshots:
            snapshot.keepers.discard(self)
