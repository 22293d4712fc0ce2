"""Turns arguments that are written as keys and values into a JSON object, as they come."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from tokenloom_frontend.text.formats.description import CDATA_CLOSING, CDATA_OPENING
from tokenloom_frontend.text.formats.syntax import CallSyntax
from tokenloom_frontend.text.json_fields import parse_json
from tokenloom_frontend.text.output.literals import LiteralReader, escaped, literal_as_json
from tokenloom_frontend.text.output.reader import SPACES, MismatchError, Reader, Reading, Sink
from tokenloom_frontend.text.schemas.inspection import TYPES, Inspector, step_budget, type_of
from tokenloom_frontend.text.schemas.regex_terms import TooCostlyError

# How a value of each type but string starts.
_STARTS = {
    "object": r"\{",
    "array": r"\[",
    "integer": "[-0-9]",
    "number": "[-0-9]",
    "boolean": r"(true|false|True|False)\Z",
    "null": r"(null|None)\Z",
}
_CHARS_TO_TELL = 6
# The parser runs on the event loop, and nothing has checked the schema of a tool that isn't strict.
_STEPS_FOR_A_TYPE = 20_000


class PairReader:
    def __init__(self, reader: Reader, call: CallSyntax, clean: Callable[[str], str], sink: Sink) -> None:
        assert call.form.pairs
        self._reader, self._form, self._syntax = reader, call.form.pairs, call.pairs
        self._clean, self._sink = clean, sink
        self._literals = LiteralReader(reader, clean, call.pairs.quote)

    def read(self, schema: Any) -> Reading[None]:
        reader, syntax = self._reader, self._syntax
        self._sink("{")
        pattern, comma = syntax.first_key, ""
        while found := (yield from reader.accept(pattern)):
            key = found["key"].strip()
            self._sink(f'{comma}"{escaped(key)}": ')
            if not self._form.closing:
                yield from reader.span(SPACES)
                yield from self._literals.read(self._sink)
            elif self._form.type_words:
                is_string = found["type"] == dict(self._form.type_words)["string"]
                yield from self._tagged(frozenset(["string"]) if is_string else TYPES - {"string"})
            else:
                yield from self._tagged(_types_of_key(schema, key))
            pattern, comma = syntax.next_key, ", "
        if not (yield from reader.ahead(syntax.ending)):
            reader.drop_unfinished(pattern)
            raise MismatchError
        self._sink("}")

    def _tagged(self, types: frozenset[str]) -> Reading[None]:
        reader = self._reader
        yield from reader.accept(self._syntax.spaces)
        if self._form.cdata and (yield from reader.peek(len(CDATA_OPENING))) == CDATA_OPENING:
            reader.take(len(CDATA_OPENING))
            yield from self._literals.verbatim_string(CDATA_CLOSING, self._sink)
            yield from self._only_closing()
            return
        if "string" not in types:
            yield from reader.span(SPACES)
            if (yield from reader.peek()) in ("{", "["):
                yield from self._literals.read(self._sink)
                yield from self._only_closing()
                return
        value = _TaggedValue(types, self._sink)
        yield from self._until_closing(lambda text: value.add(self._clean(text)))
        value.end()

    def _only_closing(self) -> Reading[None]:
        rest: list[str] = []
        yield from self._until_closing(rest.append)
        if "".join(rest).strip():
            raise MismatchError

    def _until_closing(self, sink: Sink) -> Reading[None]:
        reader, syntax = self._reader, self._syntax
        while (yield from reader.until(syntax.closing_chars, sink)):
            for closing in syntax.closings:
                if (yield from reader.accept(closing)):
                    return
            if not any(map(reader.drop_unfinished, syntax.closings)):
                sink(reader.take(1))
        raise MismatchError


def _types_of_key(schema: Any, key: str) -> frozenset[str]:
    try:
        return Inspector(schema, step_budget(_STEPS_FOR_A_TYPE)).types(schema, key) or TYPES
    except TooCostlyError:
        return TYPES


class _TaggedValue:
    """Bare text, which is a string unless it reads as another type that the schema allows."""

    def __init__(self, types: frozenset[str], sink: Sink) -> None:
        self._types, self._sink = types, sink
        self._start = ""
        # None once it is known to be a string.
        self._held: list[str] | None = []

    def add(self, text: str) -> None:
        if self._held is None:
            self._sink(escaped(text))
            return
        self._held.append(text)
        if "string" in self._types and len(self._start) < _CHARS_TO_TELL:
            self._start += text
            if (self._types == {"string"} or len(self._start) >= _CHARS_TO_TELL) and not self._may_be_other():
                self._open_string()

    def end(self) -> None:
        if self._held is not None:
            text, allows_string = "".join(self._held), "string" in self._types
            with contextlib.suppress(MismatchError, ValueError):
                source = literal_as_json(text if allows_string else text.strip())
                if (type_of(parse_json(source)) in self._types and self._may_be_other()) or not allows_string:
                    self._sink(source)
                    return
            self._open_string()
        self._sink('"')

    def _may_be_other(self) -> bool:
        return any(re.match(_STARTS[name], self._start) for name in self._types - {"string"})

    def _open_string(self) -> None:
        self._sink('"' + escaped("".join(self._held or ())))
        self._held = None
