"""The stage that ends the text before a stop string."""

import bisect
import re
from collections.abc import Iterator, Sequence

from tokenloom_common.failures import bad_field
from tokenloom_frontend.text import limits
from tokenloom_frontend.text.output.fit import Fit


def check_stop_strings(strings: Sequence[str]) -> list[str]:
    """Returns them sorted, as StopStrings needs them."""
    limits.check_count("stopping.strings", len(strings), limits.MAX_STOP_STRINGS, "strings")
    for index, string in enumerate(strings):
        if not string:
            raise bad_field(f"stopping.strings[{index}]", "is empty")
        field = f"stopping.strings[{index}]"
        limits.check_count(field, len(string), limits.MAX_STOP_STRING_CHARS, "characters")
    return sorted(set(strings))


class StopStrings:
    """Holds back only text that could still become a stop string, so no work grows with the output."""

    def __init__(self, strings: list[str], fit: Fit | None = None) -> None:
        """With `fit`, a string counts only where the text before it satisfies the constraint."""
        self._strings, self._fit = strings, fit
        self._first_chars = re.compile(f"[{re.escape(''.join({string[0] for string in strings}))}]")
        self._held = ""
        # Where in the held text a string may start.
        self._starts: list[int] = []
        self.found = ""

    def feed(self, text: str, counts: bool) -> str:
        """Returns the text that is settled. A string that ends in `text` stops it only if it `counts`."""
        seen = len(self._held)
        starts = self._starts + [seen + start for start in self._starts_in(text)]
        text = self._held + text
        self._held, self._starts = "", []
        if starts and counts and (match := min(self._matches(text, seen, set(starts)), default=None)):
            # The first to be completed, and of those the longest.
            end, start = match
            self.found = text[start:end]
            return text[:start]
        for at, start in enumerate(starts):
            tail = text[start:]
            index = bisect.bisect_right(self._strings, tail)
            if index < len(self._strings) and self._strings[index].startswith(tail):
                self._held, self._starts = tail, [later - start for later in starts[at:]]
                return text[:start]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _starts_in(self, text: str) -> list[int]:
        starts = [found.start() for found in self._first_chars.finditer(text)]
        if self._fit is None:
            return starts
        fitting, done = [], 0
        for start in starts:
            self._fit.advance(text[done:start])
            done = start
            if self._fit.satisfied:
                fitting.append(start)
        self._fit.advance(text[done:])
        return fitting

    def _matches(self, text: str, seen: int, starts: set[int]) -> Iterator[tuple[int, int]]:
        """The end and the start of each string's first match that ends in the new text."""
        for string in self._strings:
            start = text.find(string, max(seen - len(string) + 1, 0))
            while start >= 0 and start not in starts:
                start = text.find(string, start + 1)
            if start >= 0:
                yield start + len(string), start
