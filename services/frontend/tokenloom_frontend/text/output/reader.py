"""Reading steps for a parser that is a generator, and yields whenever it needs more text.

No step decides on text that more could change, so where tokens part never changes the result.
"""

import re
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from tokenloom_frontend.text.formats.syntax import Pattern

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], None]
SPACES = re.compile(r"[ \t\r\n]{0,64}")


class MismatchError(Exception):
    """What comes next, which stays unread, isn't what the parser expected."""


class Reader:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self.ended = False
        # If set, it gets all that is read.
        self.record: list[str] | None = None

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, last

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if self.record is not None:
            self.record.append(text)
        return text

    def peek(self, count: int = 1) -> Reading[str]:
        """Shorter only at the end of the output."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def ahead(self, pattern: Pattern) -> Reading[Any]:
        """The match here, unread, or None."""
        while (found := pattern.match(self._text, self._at, partial=not self.ended)) and found.partial:
            yield
        return found

    def accept(self, pattern: Pattern) -> Reading[Any]:
        """Reads the match here, if there is one."""
        if found := (yield from self.ahead(pattern)):
            self.read(found)
        return found

    def read(self, found: Any) -> None:
        self.take(found.end("end") - found.start())

    def drop_unfinished(self, pattern: Pattern) -> bool:
        """Reads the rest, if the output has ended inside a match."""
        found = self.ended and pattern.match(self._text, self._at, partial=True)
        if unfinished := bool(found and found.partial):
            self.take(len(self._text))
        return unfinished

    def span(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Reads a bounded run of characters, which may be empty."""
        while (found := pattern.match(self._text, self._at)) and found.end() == len(self._text):
            if self.ended:
                break
            yield
        return self.take(len(found[0]) if found else 0)

    def until(self, chars: re.Pattern[str], sink: Sink) -> Reading[str]:
        """Passes text on up to one of these characters. Returns that, unread, or "" at the end."""
        while True:
            found = chars.search(self._text, self._at)
            if text := self.take((found.start() if found else len(self._text)) - self._at):
                sink(text)
            if found or self.ended:
                return found[0] if found else ""
            yield
