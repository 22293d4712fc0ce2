"""Which tokens may come before the answer starts and the grammar takes over.

It goes by bytes, since a tag that isn't one token can be split in many ways.
"""

from collections.abc import Sequence

from tokenloom_common.grammars import SPECIAL_MARK
from tokenloom_common.reasoning import GAP, Phase, ReasoningState, ReasoningTags
from tokenloom_executor.constraints.token_table import Mask, TokenTable


class ReasoningMasks:
    def __init__(self, table: TokenTable, start_ids: Sequence[int], end_ids: Sequence[int]) -> None:
        pieces = self._pieces = table.pieces
        self._tags = tags = ReasoningTags(self._text(*start_ids), self._text(*end_ids))
        self._extra: dict[ReasoningState, Mask] = {}
        for count, token_id in enumerate(start_ids):
            state = ReasoningState(Phase.UNDECIDED, self._text(*start_ids[:count]))
            self._extra[state] = table.mask_of([token_id])

        # A token may not run on from the reasoning or the gap into the answer, past the grammar.
        last_byte = tags.closing[-1:].encode("latin-1")
        closers = [token_id for token_id, piece in enumerate(pieces) if last_byte in piece]
        specials = table.mask_of(i for i, piece in enumerate(pieces) if piece.startswith(SPECIAL_MARK))
        for length in range(len(tags.closing)):
            state = ReasoningState(Phase.THINKING, tags.closing[:length])
            overruns = table.mask_of(i for i in closers if self.after(state, i).phase is Phase.ANSWER)
            # A special token would break the tag here, but not in the frontend, which drops it from the text.
            self._extra[state] = table.everything & ~overruns & ~(specials if length else 0)
        newlines = [token_id for token_id, piece in enumerate(pieces) if piece.startswith(b"\n")]
        self._without_newline = ~table.mask_of(newlines)
        for length in range(len(GAP)):
            state = ReasoningState(Phase.GAP, GAP[:length])
            self._extra[state] = table.mask_of(i for i in newlines if self.after(state, i).phase is Phase.GAP)

    def after(self, state: ReasoningState, token_id: int) -> ReasoningState:
        return self._tags.advance(state, self._text(token_id))[0]

    def _text(self, *ids: int) -> str:
        """One character for each byte."""
        return b"".join(self._pieces[token_id] for token_id in ids).decode("latin-1")

    def widen(self, state: ReasoningState, by_grammar: Mask) -> Mask:
        """All that may come next, given what the grammar would allow as the answer's next token."""
        extra = self._extra.get(state)
        if extra is None:
            return by_grammar
        if state.phase is Phase.THINKING:
            return extra
        return extra | (by_grammar & self._without_newline if state.phase is Phase.GAP else by_grammar)
