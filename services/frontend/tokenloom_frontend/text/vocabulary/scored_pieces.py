"""SentencePiece's BPE, for GGUF files, which give each piece a score and list no merges.

It merges the best-scored neighbours, the leftmost among equals. A ranked list of merges, which is
what tokenizer.json takes, would break those ties in another way, as in runs of spaces.
"""

import functools
import heapq
import re
from collections.abc import Mapping, Sequence

from tokenloom_frontend.text.vocabulary.hugging_face import sentencepiece_piece
from tokenloom_frontend.text.vocabulary.spellings import Part, Spellings
from tokenloom_frontend.text.vocabulary.tokenizer import Tokenizer, UnencodableError

_SPACE = "▁"
_MAX_CACHED_CHARS = 24


class ScoredTokenizer(Tokenizer):
    def __init__(
        self,
        tokens: list[str],
        scores: list[float],
        special_ids: dict[str, int],
        added_ids: dict[str, int],
        adds_space: bool,
        stripping_ids: set[int],
    ) -> None:
        """`added_ids` are matched whole, before merging. `stripping_ids` take the whitespace after them."""
        self._scores, self._prefix = scores, " " * adds_space
        self._added, self._stripping_ids = Spellings(added_ids), stripping_ids
        self._ids = {token: i for i, token in enumerate(tokens) if token not in special_ids}
        # A word starts at a space, unless some piece has that space after the same character.
        joined = {char for token in self._ids for char in re.findall(f"(?s)(.)(?={_SPACE})", token)}
        self._word_starts = re.compile(f"(?<![{re.escape(''.join(joined) + _SPACE)}])(?={_SPACE})")
        self._merge_cached = functools.lru_cache(maxsize=32_768)(self._merge)
        pieces = [token.encode() if token in special_ids else sentencepiece_piece(token) for token in tokens]
        super().__init__(pieces, special_ids, added_ids)

    def _stop_finding(self, added_ids: Mapping[str, int]) -> None:
        self._added = Spellings({token: i for token, i in self._added.ids.items() if token not in added_ids})
        self._ids = {token: i for token, i in self._ids.items() if token not in added_ids}

    def _encode(self, parts: Sequence[Part]) -> list[int]:
        ids: list[int] = []
        for whole in parts:
            for part in self._added.split(whole) if isinstance(whole, str) else [whole]:
                if isinstance(part, int):
                    ids.append(part)
                elif text := part.lstrip(" \t\n\v\f\r") if ids and ids[-1] in self._stripping_ids else part:
                    for word in self._word_starts.split((self._prefix + text).replace(" ", _SPACE)):
                        ids += (self._merge_cached if len(word) <= _MAX_CACHED_CHARS else self._merge)(word)
        return ids

    def _merge(self, word: str) -> list[int]:
        # A symbol is word[start:ends[start]]. `ends` is 0 for one that has been merged away.
        ends = list(range(1, len(word) + 1))
        previous = list(range(-1, len(word)))
        pairs: list[tuple[float, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and ends[start] < len(word):
                end = ends[ends[start]]
                if (token_id := self._ids.get(word[start:end])) is not None:
                    heapq.heappush(pairs, (-self._scores[token_id], start, end))

        for start in range(len(word)):
            offer(start)
        while pairs:
            _, start, end = heapq.heappop(pairs)
            middle = ends[start]
            if 0 < middle < len(word) and ends[middle] == end:
                ends[start], ends[middle], previous[end] = end, 0, start
                offer(previous[start])
                offer(start)
        return [i for start, end in enumerate(ends) if end for i in self._ids_of(word[start:end])]

    def _ids_of(self, symbol: str) -> list[int]:
        if symbol in self._ids:
            return [self._ids[symbol]]
        try:
            return [self._ids[f"<0x{byte:02X}>"] for byte in symbol.encode()]
        except KeyError:
            raise UnencodableError(f"holds U+{ord(symbol[0]):04X}, which no token stands for") from None
