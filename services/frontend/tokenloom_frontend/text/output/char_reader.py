"""Reading steps for a parser that is a generator, and is sent one character at a time.

Such a parser can't tell where one token ends and the next begins, so no split changes its result.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, str, _T]
SPACES = " \t\r\n"


class MismatchError(Exception):
    """The next character, which stays unread, isn't what the parser expected."""


class CharReader:
    def __init__(self) -> None:
        self._next = ""
        # What has been read since the parser last cleared this.
        self.held: list[str] = []

    def peek(self) -> Reading[str]:
        if not self._next:
            self._next = yield
        return self._next

    def pop(self) -> str:
        """Reads the character that `peek` gave."""
        char, self._next = self._next, ""
        self.held.append(char)
        return char

    def expect(self, text: str) -> Reading[None]:
        for char in text:
            if (yield from self.peek()) != char:
                raise MismatchError
            self.pop()

    def skip(self, chars: str = SPACES) -> Reading[str]:
        """Returns the first character that isn't one of these, unread."""
        while (char := (yield from self.peek())) in chars:
            self.pop()
        return char

    def word(self) -> Reading[str]:
        chars = []
        while (char := (yield from self.peek())).isalnum() or char in "_.:/-":
            chars.append(self.pop())
        return "".join(chars)

    def json_value(self, each: Callable[[str], None] | None = None) -> Reading[str]:
        """Finds where a JSON value ends, and checks nothing else."""
        chars: list[str] = []
        depth, quoted, escaped = 0, False, False
        while True:
            char = yield from self.peek()
            if quoted:
                quoted, escaped = escaped or char != '"', char == "\\" and not escaped
            elif depth == 0 and char in ",}]" + SPACES:
                return "".join(chars)
            elif char == "<" or not char.isascii():  # a tag or a special token, before the value's end
                raise MismatchError
            else:
                quoted = char == '"'
                depth += (char in "{[") - (char in "}]")
            chars.append(self.pop())
            if each:
                each(char)
            if depth == 0 and not quoted and char in '"}]':
                return "".join(chars)
