"""Finds the special tokens that a text spells, and keeps users' text from spelling any.

A user's text goes through the chat template with a BREAK inside each spelling. So only the spellings
that the template wrote are whole afterwards, and the BREAKs come out again before encoding.
"""

import itertools
import re
from collections.abc import Iterable, Mapping

from tokenloom_common.failures import bad_field
from tokenloom_frontend.text.limits import MAX_SPELLED_TOKENS

# Any character would do, since a real one is doubled. This one is rare, and repr() leaves it alone.
BREAK = "\U000130e4"
_BREAKS = re.compile(f"{BREAK}({BREAK}?)")

# A stretch of ordinary text, or the id of a special token.
Part = str | int


def longest_of(words: Iterable[str]) -> str:
    """A regex shaped as a trie, so that a match costs the same for a thousand words as for one."""
    words = sorted(set(words))
    if len(words) < 2:
        return re.escape(words[0]) if words else "(?!)"
    groups = itertools.groupby(filter(None, words), key=lambda word: word[0])
    branches = [re.escape(first) + longest_of(word[1:] for word in group) for first, group in groups]
    return f"(?:{'|'.join(branches)})" + ("" if words[0] else "?")


def unescape(text: str) -> str:
    return _BREAKS.sub(r"\1", text) if BREAK in text else text


class Spellings:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = {spelling: token_id for spelling, token_id in ids.items() if spelling}
        self._whole = re.compile(f"({longest_of(self.ids)})")
        self._starts = {spelling[:end] for spelling in self.ids for end in range(1, len(spelling))}
        self._longest = max(map(len, self.ids), default=0)

    def split(self, text: str) -> list[Part]:
        stretches = self._whole.split(text, maxsplit=MAX_SPELLED_TOKENS + 1)
        _check_count(len(stretches) // 2)
        return [self.ids[part] if index % 2 else part for index, part in enumerate(stretches) if part]

    def found_in(self, text: str) -> bool:
        return self._whole.search(text) is not None

    def escape(self, text: str) -> str:
        text = text.replace(BREAK, BREAK * 2)
        # What the template writes next could complete a spelling that the text only starts.
        end = len(text.rstrip())
        cuts = [at + 1 for at in range(max(end - self._longest, 0), end) if text[at:end] in self._starts]
        return self.break_up(_insert_breaks(text, cuts))

    def break_up(self, text: str) -> str:
        """Breaks every whole spelling, also those that overlap."""
        cuts = [0]
        while found := self._whole.search(text, cuts[-1]):
            _check_count(len(cuts))
            cuts.append(found.start() + 1)
        return _insert_breaks(text, cuts[1:])


def _check_count(spelled: int) -> None:
    if spelled > MAX_SPELLED_TOKENS:
        raise bad_field("prompt", f"spells special tokens more than {MAX_SPELLED_TOKENS} times in one text")


def _insert_breaks(text: str, cuts: list[int]) -> str:
    return BREAK.join(text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)]))
