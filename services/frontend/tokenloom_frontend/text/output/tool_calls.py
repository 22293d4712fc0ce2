"""The stage that takes tool calls, and the markers around an answer, out of the text."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenloom_frontend.text.formats.syntax import CallSyntax, Syntax
from tokenloom_frontend.text.json_fields import parse_json
from tokenloom_frontend.text.output.literals import LiteralReader
from tokenloom_frontend.text.output.pairs import PairReader
from tokenloom_frontend.text.output.reader import SPACES, MismatchError, Reader, Reading, Sink

_SEPARATORS = re.compile(r"[ \t\r\n,]{0,64}")
_AFTER_BARE_CALL = re.compile(r"[ \t\r\n,;]{0,64}")
_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass
class CallDelta:
    index: int
    # Only in a call's first delta.
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class _OneCallTooManyError(Exception):
    pass


class ToolCallParser:
    """A call begins once its name is whole. What looked like one until then goes back to the text."""

    def __init__(self, syntax: Syntax, tools: Mapping[str, Any], parallel: bool = True) -> None:
        """`tools` has each tool's schema. With none, only the markers around the answer are taken out."""
        self._syntax, self._tools, self._parallel = syntax, tools, parallel
        self._reader = Reader()
        self._literals = LiteralReader(self._reader, syntax.clean)
        self._text: list[str] = []
        self._arguments: list[str] = []
        self.begun = self._whole = 0
        self.deltas: list[CallDelta] = []
        self.afterthoughts: list[str] = []
        # Set when a second call begins where only one may come. Nothing after that is read.
        self.is_full = False
        self._parser = self._parse()

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and a later request could send every one of them back."""
        return 0 < self._whole == self.begun

    def feed(self, text: str, last: bool = False) -> str:
        """Returns the text that is settled, and adds to `deltas`."""
        self._reader.feed(text, last)
        try:
            next(self._parser, None)
        except _OneCallTooManyError:
            self.is_full = True
        settled = "".join(self._text)
        self._text.clear()
        return settled

    def _parse(self) -> Reading[None]:
        reader, syntax = self._reader, self._syntax
        # Whether only whitespace has come since the start, a marker or a call.
        fresh, gap = True, SPACES
        while (yield from reader.peek() if fresh else reader.until(syntax.first_chars, self._text.append)):
            spaces = (yield from reader.span(gap)) if fresh else ""
            begun, reader.record = self.begun, []
            try:
                if call := (yield from self._calls(fresh)):
                    fresh, gap = True, _AFTER_BARE_CALL if call.bare else SPACES
                    continue
                if (yield from self._marker(fresh)):
                    fresh = True
                    continue
            except MismatchError:
                pass
            # After a broken call, the record is only what followed its name, and is in its arguments.
            if self.begun == begun or reader.record is not None:
                record, reader.record = "".join(reader.record or ()), None
                self._text.append(("" if self.begun else spaces) + (record or reader.take(1)))
            fresh = False

    def _marker(self, fresh: bool) -> Reading[bool]:
        reader, syntax = self._reader, self._syntax
        reader.record = None
        if syntax.afterthought and (yield from reader.accept(syntax.afterthought[0])):
            while (yield from reader.until(syntax.first_chars, self.afterthoughts.append)):
                if (yield from reader.accept(syntax.afterthought[1])):
                    break
                self.afterthoughts.append(reader.take(1))
            return True
        for pattern in syntax.lead_ins * fresh + syntax.silent:
            if (yield from reader.accept(pattern)):
                return True
        return False

    def _calls(self, fresh: bool) -> Reading[CallSyntax | None]:
        """Reads a row of calls, if one starts here."""
        reader = self._reader
        for call in self._syntax.calls if self._tools else ():
            if (fresh or not call.bare) and (yield from self._call(call, call.first)):
                reader.record = []
                while (yield from self._call(call, call.later)):
                    reader.record = []
                reader.record = None
                # Models also leave closing markers out.
                for chunk in call.closing:
                    if not (yield from reader.accept(chunk)):
                        reader.drop_unfinished(chunk)
                        break
                return call
        return None

    def _call(self, call: CallSyntax, start: Any) -> Reading[bool]:
        reader = self._reader
        found = yield from reader.ahead(start)
        if not found or not (call.form.keys or call.announced or found["name"] in self._tools):
            return False
        reader.read(found)
        if call.form.keys:
            yield from self._object(call.form.keys, call.announced)
        else:
            self._begin(found["name"])
            if call.form.pairs:
                pairs = PairReader(reader, call, self._syntax.clean, self._add_arguments)
                yield from pairs.read(self._tools.get(found["name"], {}))
            else:
                yield from reader.span(SPACES)
                yield from self._json_arguments(self._add_arguments)
        with contextlib.suppress(ValueError):
            self._whole += isinstance(parse_json("".join(self._arguments)), dict)
        return True

    def _object(self, keys: tuple[str, str], announced: bool) -> Reading[None]:
        """Reads on from the brace that opens a call."""
        reader = self._reader
        named = has_arguments = False
        early: list[str] = []
        while True:
            yield from reader.span(_SEPARATORS)
            if (char := (yield from reader.peek())) == "}" and named:
                break
            if char not in ('"', "'"):
                raise MismatchError
            key = _string((yield from self._literals.whole()))
            yield from reader.span(SPACES)
            if (yield from reader.peek()) != ":":
                raise MismatchError
            reader.take(1)
            yield from reader.span(SPACES)
            if key == keys[0] and not named:
                name = _string((yield from self._literals.whole()))
                if not (name if announced else name in self._tools):
                    raise MismatchError
                self._begin(name)
                self._add_arguments("".join(early))
                named = True
            elif key in (keys[1], *_ARGUMENT_KEYS) and not has_arguments:
                yield from self._json_arguments(self._add_arguments if named else early.append)
                has_arguments = True
            elif named or announced or key in ("type", "id"):
                yield from self._literals.whole()
            else:
                raise MismatchError
        reader.take(1)
        if not has_arguments:
            self._add_arguments("{}")

    def _json_arguments(self, add: Sink) -> Reading[None]:
        if (yield from self._reader.peek()) == "{":
            yield from self._literals.read(add)
        else:
            # Models also write null, or an object inside a string.
            value = yield from self._literals.whole()
            add("{}" if value == "null" else _string(value) or "{}")

    def _begin(self, name: str) -> None:
        if self.begun and not self._parallel:
            raise _OneCallTooManyError
        self.deltas.append(CallDelta(self.begun, name))
        self.begun += 1
        self._arguments, self._reader.record = [], None

    def _add_arguments(self, text: str) -> None:
        if not self.deltas:
            self.deltas.append(CallDelta(self.begun - 1))
        self.deltas[-1].arguments.append(text)
        self._arguments.append(text)


class CallsInReasoning:
    """A model may forget to close its reasoning, and end it with calls. They are held until that is known."""

    def __init__(self, syntax: Syntax, tools: Mapping[str, Any], parallel: bool) -> None:
        self._syntax, self._tools, self._parallel = syntax, tools, parallel
        self._starts = [call.first for call in syntax.calls if not call.bare]
        self._first_chars = syntax.first_chars
        self._held: list[str] = []
        self._parser: ToolCallParser | None = None

    def feed(self, text: str) -> str:
        """Returns what is reasoning for certain."""
        settled = []
        while text:
            if self._parser is None:
                found = self._first_chars.search(text)
                start = found.start() if found else len(text)
                settled.append(text[:start])
                if not (text := text[start:]):
                    break
                if not any(pattern.match(text, partial=True) for pattern in self._starts):
                    settled.append(text[0])
                    text = text[1:]
                    continue
                # It reads on past a second call in any case, to see whether more reasoning follows.
                self._parser = ToolCallParser(self._syntax, self._tools)
            # Up to where another call could start, since this one may turn out to be none.
            found = self._first_chars.search(text, 1)
            end = found.start() if found else len(text)
            self._held.append(text[:end])
            if self._parser.feed(text[:end]).strip():
                settled.append(self.release())
            text = text[end:]
        return "".join(settled)

    def calls_at_end(self) -> ToolCallParser | None:
        """The parser that has read them, if the output ends with whole calls."""
        parser = self._parser
        if not parser or parser.feed("", last=True).strip() or not parser.has_whole_calls:
            return None
        parser.deltas = [delta for delta in parser.deltas if self._parallel or not delta.index]
        return parser

    def release(self) -> str:
        """What is held was only reasoning."""
        held, self._held, self._parser = "".join(self._held), [], None
        return held


def _string(source: str) -> str:
    with contextlib.suppress(ValueError):
        if isinstance(value := parse_json(source), str):
            return value
    raise MismatchError
