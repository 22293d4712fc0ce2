"""Follows an output through its reasoning, up to where the grammar takes over.

It goes by bytes, since a tag that isn't one token can be split in many ways. The frontend's
output/reasoning.py finds the same boundary in the same bytes: change them together.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from tokenloom_executor.constraints.token_table import Mask, TokenTable

# Models leave a blank line after the closing tag, which isn't part of the answer.
_GAP = b"\n\n"


class Phase(Enum):
    # The output so far is the start of the opening tag, and perhaps of an answer too.
    UNDECIDED = auto()
    THINKING = auto()
    GAP = auto()
    ANSWER = auto()


class Place(NamedTuple):
    phase: Phase
    # As much of the opening tag, the closing tag or the gap as has just been written.
    seen: bytes = b""


class ReasoningTags:
    def __init__(self, table: TokenTable, start_ids: Sequence[int], end_ids: Sequence[int]) -> None:
        pieces = self._pieces = table.pieces
        self._opening = b""
        self._extra: dict[Place, Mask] = {}
        for token_id in start_ids:
            self._extra[Place(Phase.UNDECIDED, self._opening)] = table.mask_of([token_id])
            self._opening += pieces[token_id]
        self._closing = b"".join(pieces[token_id] for token_id in end_ids)

        # A token may not run on from the reasoning or the gap into the answer, past the grammar.
        last_byte = self._closing[-1:]
        closers = [token_id for token_id, piece in enumerate(pieces) if last_byte in piece]
        specials = table.mask_of(i for i, piece in enumerate(pieces) if piece.startswith(b"\xff"))
        for length in range(len(self._closing)):
            place = Place(Phase.THINKING, self._closing[:length])
            overruns = table.mask_of(i for i in closers if self.after(place, i).phase is Phase.ANSWER)
            # The frontend doesn't see special tokens, so for it one would not break the tag, as it does here.
            self._extra[place] = table.everything & ~overruns & ~(specials if length else 0)
        newlines = [token_id for token_id, piece in enumerate(pieces) if piece.startswith(b"\n")]
        self._without_newline = ~table.mask_of(newlines)
        for length in range(len(_GAP)):
            place = Place(Phase.GAP, _GAP[:length])
            self._extra[place] = table.mask_of(i for i in newlines if self.after(place, i).phase is Phase.GAP)

    def after(self, place: Place, token_id: int) -> Place:
        phase, seen = place.phase, place.seen + self._pieces[token_id]
        if phase is Phase.UNDECIDED:
            if not seen.startswith(self._opening):
                return Place(phase, seen) if self._opening.startswith(seen) else Place(Phase.ANSWER)
            phase, seen = Phase.THINKING, seen[len(self._opening) :]
        if phase is Phase.THINKING:
            before, closed, seen = seen.partition(self._closing)
            if not closed:
                tails = (before[-length:] for length in range(len(self._closing) - 1, 0, -1))
                return Place(phase, next(filter(self._closing.startswith, tails), b""))
        return Place(Phase.GAP, seen) if _GAP.startswith(seen) else Place(Phase.ANSWER)

    def widen(self, place: Place, by_grammar: Mask) -> Mask:
        """All that may come next, given what the grammar would allow as the answer's next token."""
        extra = self._extra.get(place)
        if extra is None:
            return by_grammar
        if place.phase is Phase.THINKING:
            return extra
        return extra | (by_grammar & self._without_newline if place.phase is Phase.GAP else by_grammar)
