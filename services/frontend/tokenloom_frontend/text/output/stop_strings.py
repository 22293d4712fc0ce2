"""The stage that ends the text before a stop string."""

import bisect
import re
from collections.abc import Sequence

from tokenloom.internal.failures import bad_field
from tokenloom_frontend.text import limits


def check_stop_strings(strings: Sequence[str]) -> list[str]:
    """Returns them sorted, as StopStrings needs them."""
    limits.check_count("stopping.strings", len(strings), limits.MAX_STOP_STRINGS, "strings")
    for index, string in enumerate(strings):
        if not string:
            raise bad_field(f"stopping.strings[{index}]", "is empty")
        limits.check_count(
            f"stopping.strings[{index}]", len(string), limits.MAX_STOP_STRING_CHARS, "characters"
        )
    return sorted(set(strings))


class StopStrings:
    """Holds back only text that could still become a stop string, so no work grows with the output."""

    def __init__(self, strings: list[str]) -> None:
        self._strings = strings
        self._first_chars = re.compile(f"[{re.escape(''.join({string[0] for string in strings}))}]")
        self._held = ""
        self.found = ""

    def feed(self, text: str, counts: bool) -> str:
        """Returns the text that is settled. A string that ends in `text` stops it only if it `counts`."""
        seen = len(self._held)
        text = self._held + text
        self._held = ""
        candidate = self._first_chars.search(text)
        if candidate and counts:
            # The first to be completed, and of those the longest.
            matches = [
                (start + len(string), start)
                for string in self._strings
                if (start := text.find(string, max(seen - len(string) + 1, 0))) >= 0
            ]
            if matches:
                end, start = min(matches)
                self.found = text[start:end]
                return text[:start]
        while candidate:
            tail = text[candidate.start() :]
            index = bisect.bisect_right(self._strings, tail)
            if index < len(self._strings) and self._strings[index].startswith(tail):
                self._held = tail
                return text[: candidate.start()]
            candidate = self._first_chars.search(text, candidate.end())
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
