"""Follows reasoning token by token, and says which may come before the grammar takes over.

A marker that is a token counts only as that token. Any other goes by its bytes, however split.
"""

from tokenloom_common import executor_pb2
from tokenloom_common.grammars import SPECIAL_MARK
from tokenloom_common.reasoning import GAP, Phase, ReasoningState, ReasoningTags
from tokenloom_executor.constraints.token_table import Mask, TokenTable


class ReasoningTokens:
    def __init__(self, table: TokenTable, reasoning: executor_pb2.Reasoning, skips_spaces: bool) -> None:
        self.table = table
        self.start_ids, self._end_ids = list(reasoning.start_ids), list(reasoning.end_ids)
        self.markers = {token_id: chr(0x100 + index) for index, token_id in enumerate(reasoning.marker_ids)}
        self.tags = ReasoningTags(self.text(*self.start_ids), self.text(*self._end_ids), skips_spaces)
        self._next_end_id = {self.text(*self._end_ids[:at]): each for at, each in enumerate(self._end_ids)}

    def text(self, *ids: int) -> str:
        """One character for each byte or marker."""
        return "".join(self.markers.get(each) or self.table.pieces[each].decode("latin-1") for each in ids)

    def after(self, state: ReasoningState, token_id: int) -> ReasoningState:
        return self.tags.advance(state, self.text(token_id))[0]

    def toward_end(self, state: ReasoningState) -> int:
        """The next id of the closing marker, which the model may have begun by itself."""
        return self._next_end_id.get(state.held, self._end_ids[0])


class ReasoningMasks:
    def __init__(self, tokens: ReasoningTokens) -> None:
        table, closing = tokens.table, tokens.tags.closing
        pieces, self.after = table.pieces, tokens.after
        self._extra: dict[ReasoningState, Mask] = {}
        for count, token_id in enumerate(tokens.start_ids):
            state = ReasoningState(Phase.UNDECIDED, tokens.text(*tokens.start_ids[:count]))
            self._extra[state] = table.mask_of([token_id])

        # A token may not run on from the reasoning or the gap into the answer, past the grammar.
        last_byte = closing[-1].encode("latin-1", "ignore")
        closers = [token_id for token_id, piece in enumerate(pieces) if last_byte and last_byte in piece]
        specials = table.mask_of(i for i, piece in enumerate(pieces) if piece.startswith(SPECIAL_MARK))
        specials &= ~table.mask_of(tokens.markers)
        for length in range(len(closing)):
            state = ReasoningState(Phase.THINKING, closing[:length])
            overruns = table.mask_of(i for i in closers if self.after(state, i).phase is Phase.ANSWER)
            # A special token would break the tag here, but not in the frontend, which drops it from the text.
            self._extra[state] = table.everything & ~overruns & ~(specials if length else 0)
        newlines = [token_id for token_id, piece in enumerate(pieces) if piece.startswith(b"\n")]
        self._without_newline = ~table.mask_of(newlines)
        for length in range(len(GAP)):
            state = ReasoningState(Phase.GAP, GAP[:length])
            self._extra[state] = table.mask_of(i for i in newlines if self.after(state, i).phase is Phase.GAP)

    def widen(self, state: ReasoningState, by_grammar: Mask) -> Mask:
        """All that may come next, given what the grammar would allow as the answer's next token."""
        extra = self._extra.get(state)
        if extra is None:
            return by_grammar
        if state.phase is Phase.THINKING:
            return extra
        return extra | (by_grammar & self._without_newline if state.phase is Phase.GAP else by_grammar)
