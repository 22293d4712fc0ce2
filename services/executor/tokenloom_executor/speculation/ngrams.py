"""Drafts from a request's own tokens: what followed the last few once tends to follow them again."""

from array import array

# The fewest tokens that must match.
NGRAM = 3


class NgramIndex:
    def __init__(self) -> None:
        self._after: dict[bytes, int] = {}
        self._indexed = NGRAM - 1
        # Where the text that is being repeated goes on, and for how many tokens it has matched.
        self._cursor = 0
        self.matched = 0

    def update(self, tokens: "array[int]") -> None:
        """Takes in the tokens that have been added since the last call."""
        for place in range(self._indexed, len(tokens)):
            key = tokens[place + 1 - NGRAM : place + 1].tobytes()
            if self.matched and tokens[self._cursor] == tokens[place]:
                self._cursor, self.matched = self._cursor + 1, self.matched + 1
            else:
                self._cursor = self._after.get(key, 0)
                self.matched = NGRAM if self._cursor else 0
            self._after[key] = place + 1
        self._indexed = max(self._indexed, len(tokens))

    def draft(self, tokens: "array[int]", count: int) -> list[int]:
        """The longer the match has held, the further it is trusted."""
        source = tokens[self._cursor : self._cursor + count].tolist()
        # A match that overlaps the end is a loop.
        return (source * count)[: min(count, self.matched - 1)] if self.matched else []
