"""Which executor gets a prompt."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

from tokenloom_frontend.executors.peer import Peer

_BLOCK_TOKENS = 32
# For each executor: half a million tokens, in about 2 MB.
_REMEMBERED_BLOCKS = 16384
# Every chat starts with its template's opening. A match that saves so little isn't worth a longer queue.
_LEAST_MATCHED_SHARE = 0.25


class ExecutorRouter:
    """Round robin."""

    def __init__(self) -> None:
        self._turns = itertools.count()

    def choose(self, peers: Sequence[Peer], scope: bytes, prompt: Sequence[int]) -> Peer:
        return peers[next(self._turns) % len(peers)]

    def forget(self, peer: Peer) -> None:
        """The executor's cache is gone."""


class PrefixRouter(ExecutorRouter):
    """Prefers the executor that was sent the longest start of this prompt, unless it is much busier.

    It only remembers what it sent, so it may be wrong. That costs a prefill, and changes no answer.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sent: dict[Peer, OrderedDict[int, None]] = {}

    def choose(self, peers: Sequence[Peer], scope: bytes, prompt: Sequence[int]) -> Peer:
        if len(peers) == 1:
            return peers[0]
        keys = _block_keys(scope, prompt)
        least = min(peer.load for peer in peers)
        matches = {peer: self._match(peer, keys) for peer in peers if peer.load <= 1.5 * least + 8}
        best = max(matches.values())
        if best > _LEAST_MATCHED_SHARE * len(keys):
            chosen = min((peer for peer in matches if matches[peer] == best), key=lambda peer: peer.load)
        else:
            chosen = super().choose([peer for peer in peers if peer.load == least], scope, prompt)
        self._remember(chosen, keys)
        return chosen

    def forget(self, peer: Peer) -> None:
        self._sent.pop(peer, None)

    def _match(self, peer: Peer, keys: list[int]) -> int:
        sent = self._sent.get(peer, ())
        return next((index for index, key in enumerate(keys) if key not in sent), len(keys))

    def _remember(self, peer: Peer, keys: list[int]) -> None:
        sent = self._sent.setdefault(peer, OrderedDict())
        # Backwards, so that a prompt's tail is forgotten before its start.
        for key in reversed(keys):
            sent[key] = None
            sent.move_to_end(key)
        while len(sent) > _REMEMBERED_BLOCKS:
            sent.popitem(last=False)


def _block_keys(scope: bytes, prompt: Sequence[int]) -> list[int]:
    """Each key stands for its block and all before it."""
    key, keys = hash(scope), []
    for start in range(0, len(prompt), _BLOCK_TOKENS):
        key = hash((key, *prompt[start : start + _BLOCK_TOKENS]))
        keys.append(key)
    return keys
