"""Turns a literal into JSON as it comes. It may be JSON already, or Python's, or have bare keys."""

import contextlib
import json
import re
from collections.abc import Callable

from tokenloom_frontend.text.output.reader import MismatchError, Reader, Reading, Sink

_CONSTANTS = {"True": "true", "False": "false", "None": "null"} | {
    word: word for word in ("true", "false", "null")
}
_WORD = re.compile(r"[\w.+-]{0,512}")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEY = re.compile(r"[^:{}\[\],<\ud800-\udfff]{0,128}")
_BRACKETS = {"{": "{", "[": "[", "(": "[", "}": "}", "]": "]", ")": "]"}
_HEX_DIGITS = {"x": 2, "U": 8}


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class LiteralReader:
    """Valid JSON passes through unchanged. The order of commas and colons is left to a later check."""

    def __init__(self, reader: Reader, clean: Callable[[str], str], quote: str = "") -> None:
        """A `quote` other than Python's two stands around strings that have no escapes."""
        self._reader, self._clean = reader, clean
        self._quote = "" if quote in "\"'" else quote

    def read(self, sink: Sink) -> Reading[None]:
        reader = self._reader
        # Whether each open bracket is an object's.
        objects: list[bool] = []
        at_key = False
        while char := (yield from reader.peek()):
            if char in "{[(":
                objects.append(at_key := char == "{")
                sink(_BRACKETS[reader.take(1)])
            elif objects and char in "}])":
                objects.pop()
                sink(_BRACKETS[reader.take(1)])
            elif objects and char in ",: \t\r\n":
                at_key = objects[-1] and (char == "," or (at_key and char != ":"))
                sink(reader.take(1))
            elif char in "\"'":
                yield from self._string(reader.take(1), sink)
            elif char == self._quote[:1] and (yield from reader.peek(len(self._quote))) == self._quote:
                yield from self.verbatim_string(reader.take(len(self._quote)), sink)
            else:
                sink((yield from self._bare_key() if at_key else self._word()))
            if not objects:
                return
        raise MismatchError

    def whole(self) -> Reading[str]:
        parts: list[str] = []
        yield from self.read(parts.append)
        return "".join(parts)

    def verbatim_string(self, quote: str, sink: Sink) -> Reading[None]:
        """Reads on to its closing quote."""
        reader, stops = self._reader, re.compile(re.escape(quote[0]))
        sink('"')
        while (yield from reader.until(stops, lambda text: sink(escaped(self._clean(text))))):
            if (yield from reader.peek(len(quote))) == quote:
                reader.take(len(quote))
                sink('"')
                return
            sink(escaped(reader.take(1)))
        raise MismatchError

    def _bare_key(self) -> Reading[str]:
        key = yield from self._reader.span(_BARE_KEY)
        if not key or (yield from self._reader.peek()) != ":":
            raise MismatchError
        return f'"{escaped(key.strip())}"'

    def _word(self) -> Reading[str]:
        word = yield from self._reader.span(_WORD)
        if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
            raise MismatchError
        return _CONSTANTS.get(word, word)

    def _string(self, quote: str, sink: Sink) -> Reading[None]:
        reader, stops = self._reader, re.compile(rf"[{quote}\\]")
        sink('"')
        while char := (yield from reader.until(stops, lambda text: sink(escaped(self._clean(text))))):
            reader.take(1)
            if char == quote:
                sink('"')
                return
            sink((yield from self._escape()))
        raise MismatchError

    def _escape(self) -> Reading[str]:
        reader = self._reader
        char = yield from reader.peek()
        if char in _HEX_DIGITS:
            code = yield from reader.peek(1 + _HEX_DIGITS[char])
            with contextlib.suppress(ValueError, OverflowError):
                text = json.dumps(chr(int(code[1:], 16)))[1:-1]
                reader.take(len(code))
                return text
        if char == "'":
            return reader.take(1)
        # As in Python, a backslash that escapes nothing stands for itself.
        return "\\" + reader.take(1) if char in '"\\/bfnrtu' else "\\\\"


def literal_as_json(text: str) -> str:
    """Raises MismatchError unless all of the text is one literal."""
    reader, parts = Reader(), list[str]()
    reader.feed(text, last=True)
    reader.record = []
    next(LiteralReader(reader, str).read(parts.append), None)
    if "".join(reader.record) != text:
        raise MismatchError
    return "".join(parts)
