"""Recurrent states, and where they are checkpointed.

A state can't be cut back to a prefix. So a pass also leaves copies, *checkpoints*, at the lengths where
another prompt is likely to part from this one. A checkpoint is never written again. It has the key of the
page that ends where it does, and is evicted like a page.
"""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from tokenloom_executor.cache.keys import PrefixKeys
from tokenloom_executor.cache.pool import BlockPool
from tokenloom_executor.cache.restoring import IN_TIER
from tokenloom_kernels.layout import PAGE_SIZE

# A chat's next turn may write the generation prompt differently, such as without its `<think>`.
TAIL_TOKENS = 20
# A session's pass needs a state to read and one to write, whatever else runs.
_SESSION_STATES = 2


@dataclass(frozen=True)
class RecurrentSpec:
    """All of a model's recurrent layers together keep one state for a sequence."""

    states: int
    # How many pages take as much memory as a state, as a power of two.
    state_pages: int


class Recurrence(NamedTuple):
    """The state that a pass starts from, and for each row the state that it goes to."""

    source: int
    targets: list[int]

    @classmethod
    def of(cls, source: int, start: int, states_by_length: dict[int, int]) -> "Recurrence":
        targets: list[int] = []
        for length in sorted(states_by_length):
            targets += [states_by_length[length]] * (length - start - len(targets))
        return cls(source, targets)


class StatePool(BlockPool):
    def __init__(self, spec: RecurrentSpec) -> None:
        super().__init__(spec.states)
        self._state_pages = spec.state_pages
        # Zeros that are never written: the state of an empty sequence.
        self.empty_state = spec.states
        # The checkpoints that prompts last met at, oldest first. Every request leaves several that nobody
        # will use, and in a small pool those would push out a system prompt's.
        self._favoured: dict[int, None] = {}
        # Hears the key of each checkpoint that is worth keeping in the tiers.
        self.write_behind: Callable[[bytes], None] = lambda _: None

    def favour(self, checkpoint: int) -> None:
        """It is evicted after all others, until an eighth of the pool has been favoured since."""
        self._favoured.pop(checkpoint, None)
        self._favoured[checkpoint] = None
        if len(self._favoured) > max(1, self.total // 8):
            del self._favoured[next(iter(self._favoured))]

    def take(self) -> int:
        if not self._free:
            # Those that it passes move to the back, so that no later call has to pass them again.
            for state in list(takewhile(self._favoured.__contains__, self._cached)):
                self._cached.move_to_end(state)
        self._favoured.pop(state := super().take(), None)
        return state

    def forget_prefixes(self) -> None:
        """Sessions' states stay, since a pass withdraws those that its lost steps were to write."""
        self.forget([state for key, state in self._block_by_key.items() if isinstance(key, bytes)])

    @property
    def spare(self) -> int:
        """How many states may go to checkpoints and drafts, which a job can do without."""
        return max(0, self.available - _SESSION_STATES)

    def admits(self, checkpoint: int | None) -> bool:
        """Running jobs leave some states alone, or there would be none for checkpoints."""
        needed = 1 + (checkpoint is not None and (checkpoint == IN_TIER or not self.holders(checkpoint)))
        return self.available - needed >= _SESSION_STATES + self.total // 8

    def is_spaced(self, length: int) -> bool:
        """Four checkpoints for each doubling of the length, in no more memory than the pages between them."""
        pages, rest = divmod(length, PAGE_SIZE)
        spacing = max(self._state_pages, 1 << pages.bit_length() >> 3) if self._state_pages > 1 else 1
        return not rest and not pages % spacing


def page_ends(start: int, end: int) -> range:
    """The lengths above `start`, and up to `end`, that are whole pages."""
    return range(start - start % PAGE_SIZE + PAGE_SIZE, end + 1, PAGE_SIZE)


def tail_start(length: int) -> int:
    """From here on, every page's end is a checkpoint of a prompt of this length."""
    return (length - TAIL_TOKENS) // PAGE_SIZE * PAGE_SIZE


class SequenceStates:
    """One sequence's states. It updates a working state in place, so it never lacks one once admitted."""

    def __init__(self, pool: StatePool, keys: PrefixKeys) -> None:
        self.pool, self._keys = pool, keys
        self._working: int | None = None
        # How many tokens the working state will have seen when the planned steps have run.
        self._working_length = 0
        # By length: checkpoints, and the states after drafted tokens, that it may yet publish or start from.
        self._held: dict[int, int] = {}
        self._prompt_length = self._committed = 0
        self._prompt_key = b""
        # Where it found pages and no state. Two prompts part there, so a third is likely to.
        self._junction = 0
        # The key and state of the checkpoint at the end of its answer so far.
        self._latest: tuple[bytes, int] | None = None
        self._lost_a_step = False

    def last_checkpoint(
        self, tokens: "array[int]", pages: int, find: Callable[[bytes], int | None]
    ) -> tuple[int, int | None]:
        """The most pages, up to `pages`, that have a checkpoint at their end, and that checkpoint."""
        self._junction = pages * PAGE_SIZE
        for page in reversed(range(pages)):
            if (state := find(self._keys.page(tokens, page))) is not None:
                return page + 1, state
        return 0, None

    def admit(self, tokens: "array[int]", prompt_length: int, length: int, checkpoint: int | None) -> None:
        self._prompt_length, self._prompt_key = prompt_length, self._keys.end(tokens, prompt_length)
        if checkpoint == IN_TIER:
            checkpoint = self.pool.take()
        elif checkpoint is not None:
            self.pool.share(checkpoint)
        if checkpoint is not None:
            self.pool.favour(checkpoint)
            self._held[length] = checkpoint
        self._working, self._working_length, self._committed = self.pool.take(), 0, length

    def checkpoint_at(self, length: int) -> int:
        return self._held[length]

    def has(self, length: int) -> bool:
        """Whether a pass can start here."""
        return length in self._held or length == self._working_length

    def advance(self, start: int, end: int, known: int) -> Recurrence:
        """Plans a pass. Rows past `known` tokens are drafts, and each takes one of the spare states."""
        assert self._working is not None and self.has(start)
        pool, held = self.pool, self._held
        source = held.get(start, self._working) if start else pool.empty_state
        self.drop_after(start)
        sure = min(end, known)
        targets = {length: pool.take() for length in range(max(start, sure) + 1, end + 1)}
        for length in self._checkpoints(start, sure, known):
            if pool.spare:
                targets[length] = pool.take()
        if self._lost_a_step and sure > start and sure not in targets and pool.spare:
            targets[sure] = pool.take()
        held |= targets
        if sure > start and sure not in targets:
            targets[sure], self._working_length = self._working, sure
        return Recurrence.of(source, start, targets)

    def drop_after(self, length: int) -> None:
        """The drafts past this length were rejected."""
        self._release([each for each in self._held if each > length])

    def rewind(self) -> bool:
        """Its steps in flight were lost. False if they were updating its only state in place.

        From now on it keeps each pass's source if it can. Starting again at every loss, it might never end.
        """
        self.drop_after(self._committed)
        self._working_length, self._lost_a_step = 0, True
        return self.has(self._committed)

    def commit(self, tokens: "array[int]", end: int) -> None:
        """The steps that ran the first `end` tokens have retired."""
        for length, state in sorted(self._held.items()):
            if self._committed < length <= end:
                self._publish(tokens, length, state)
        self._committed = end
        self._release([length for length in self._held if length < end])

    def discard(self, page_keys: Iterable[bytes]) -> None:
        for key in [*page_keys, self._prompt_key]:
            self.pool.forget_key(key)

    def free(self) -> None:
        if self._latest:
            self.pool.write_behind(self._latest[0])
        self.drop_after(0)
        if self._working is not None:
            self.pool.release([self._working])
        self._working = None

    def _checkpoints(self, start: int, end: int, known: int) -> list[int]:
        """The most useful first, in case there aren't states for all."""
        prompt, tail = self._prompt_length, tail_start(self._prompt_length)
        lengths = [prompt] if start < prompt <= end and prompt % PAGE_SIZE else []
        for length in reversed(page_ends(start, end)):
            ends_answer = length + PAGE_SIZE > known
            if (
                ends_answer
                or tail <= length <= prompt
                or length == self._junction
                or self.pool.is_spaced(length)
            ):
                lengths.append(length)
        return sorted(lengths, key=lambda length: length != self._junction)

    def _publish(self, tokens: "array[int]", length: int, state: int) -> None:
        pool = self.pool
        if length == self._prompt_length:
            pool.publish(self._prompt_key, state)
        if length % PAGE_SIZE:
            return
        pool.publish(key := self._keys.page(tokens, length // PAGE_SIZE - 1), state)
        if length == self._junction <= self._prompt_length:
            pool.favour(state)
        if length > self._prompt_length:
            # An answer keeps only its newest, for the next turn or to resume from after preemption.
            if self._latest and pool.find(self._latest[0]) == self._latest[1]:
                pool.forget([self._latest[1]])
            self._latest = None if pool.is_spaced(length) else (key, state)
        # The newest goes to the tiers only when the sequence leaves the pool.
        if self._latest != (key, state):
            pool.write_behind(key)

    def _release(self, lengths: list[int]) -> None:
        if lengths:
            self.pool.release([self._held.pop(length) for length in sorted(lengths)])
