"""The stage that takes tool calls out of the answer."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from tokenloom_frontend.text.json_fields import parse_json
from tokenloom_frontend.text.output.char_reader import SPACES, CharReader, MismatchError, Reading
from tokenloom_frontend.text.tool_formats import ARGUMENTS_MARK, CALL_ID_MARK, MISTRAL, ToolFormat


@dataclass
class CallDelta:
    index: int
    # Only in a call's first delta.
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class ToolCallParser:
    """A call begins once its name is whole. What looked like one until then goes back to the text."""

    def __init__(self, form: ToolFormat, names: Collection[str], marker: Callable[[str], str]) -> None:
        """`marker` gives the text in which a tag arrives."""
        self._form, self._names, self._marker = form, names, marker
        self._opening, self._closing = marker(form.opening), marker(form.closing)
        self._reader = CharReader()
        self._text: list[str] = []
        self._begun = 0
        self._ended = 0
        # Whether the characters that the reader holds belong to a call that has begun.
        self._inside = False
        self.deltas: list[CallDelta] = []
        self._parser = self._parse()
        next(self._parser)

    @property
    def has_whole_calls(self) -> bool:
        return 0 < self._ended == self._begun

    def feed(self, text: str) -> str:
        """Returns the text that is settled, and adds to `deltas`."""
        for char in text:
            self._parser.send(char)
        settled = "".join(self._text)
        self._text.clear()
        return settled

    def flush(self) -> str:
        self._parser.close()
        return "" if self._inside else "".join(self._reader.held)

    def _parse(self) -> Reading[None]:
        reader = self._reader
        may_be_bare = self._form.bare
        while True:
            char = yield from reader.peek()
            if char == self._opening[0] or (may_be_bare and char == "{"):
                with contextlib.suppress(MismatchError):
                    if announced := char != "{":
                        yield from reader.expect(self._opening)
                    while (yield from self._calls(announced)):
                        pass
                may_be_bare = self._form.bare and self._inside
            else:
                reader.pop()
                may_be_bare = may_be_bare and char in SPACES
            if not self._inside:
                self._text += reader.held
            reader.held.clear()
            self._inside = False

    def _calls(self, announced: bool) -> Reading[bool]:
        """Reads on from the opening. True if it has read another opening too."""
        reader = self._reader
        char = yield from reader.skip()
        if self._form.opening != MISTRAL.opening or char == "{":
            yield from self._call_object(announced)
        elif char == "[":
            yield from self._call_list()
        else:
            yield from self._named_call()
        char = yield from reader.skip(SPACES + ";," if self._form.bare else SPACES)
        if self._closing and char == self._closing[0]:
            reader.pop()
            # Models also leave the closing tag out, so what starts as one may be the next call, or text.
            if char == self._opening[0] and (yield from reader.peek()) != self._closing[1]:
                reader.held, self._inside = [char], False
                yield from reader.expect(self._opening[1:])
                return True
            yield from reader.expect(self._closing[1:])
            yield from reader.skip()
        return False

    def _call_list(self) -> Reading[None]:
        yield from self._reader.expect("[")
        while (yield from self._reader.skip(SPACES + ",")) != "]":
            yield from self._call_object(announced=True)
        if not self._inside:
            raise MismatchError
        self._reader.pop()

    def _named_call(self) -> Reading[None]:
        reader = self._reader
        name = yield from reader.word()
        id_mark, arguments_mark = self._marker(CALL_ID_MARK), self._marker(ARGUMENTS_MARK)
        if id_mark != CALL_ID_MARK and (yield from reader.peek()) == id_mark:
            reader.pop()
            yield from reader.word()
        if (yield from reader.peek()) != "{":
            yield from reader.expect(arguments_mark)
        self._begin(name, announced=True)
        yield from reader.skip()
        yield from self._arguments(self._add_arguments)
        self._ended += 1

    def _call_object(self, announced: bool) -> Reading[None]:
        reader = self._reader
        named = has_arguments = False
        early: list[str] = []
        yield from reader.expect("{")
        while (char := (yield from reader.skip(SPACES + ","))) != "}":
            if char != '"':
                raise MismatchError
            key = yield from reader.json_value()
            yield from reader.skip()
            yield from reader.expect(":")
            yield from reader.skip()
            if key == '"name"' and not named:
                self._begin(_string((yield from reader.json_value())), announced)
                self._add_arguments("".join(early))
                named = True
            elif key in ('"arguments"', '"parameters"') and not has_arguments:
                yield from self._arguments(self._add_arguments if named else early.append)
                has_arguments = True
            else:
                yield from reader.json_value()
        if not named:
            raise MismatchError
        reader.pop()
        if not has_arguments:
            self._add_arguments("{}")
        self._ended += 1

    def _arguments(self, add: Callable[[str], None]) -> Reading[None]:
        if (yield from self._reader.peek()) == "{":
            yield from self._reader.json_value(add)
        else:
            # Models also write null, or an object inside a string.
            value = yield from self._reader.json_value()
            add("{}" if value == "null" else _string(value) or "{}")

    def _begin(self, name: str, announced: bool) -> None:
        # Unannounced JSON with a "name" may well be the answer itself.
        if not name or not (announced or name in self._names):
            raise MismatchError
        self.deltas.append(CallDelta(self._begun, name))
        self._begun += 1
        self._inside = True

    def _add_arguments(self, text: str) -> None:
        if not self.deltas:
            self.deltas.append(CallDelta(self._begun - 1))
        self.deltas[-1].arguments.append(text)


def _string(source: str) -> str:
    with contextlib.suppress(ValueError):
        if isinstance(value := parse_json(source), str):
            return value
    raise MismatchError
