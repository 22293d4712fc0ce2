"""Reads llama.cpp's GBNF."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from tokenloom_frontend.text.char_sets import EVERY_CHAR, CharSet, char_set, complement

_SPACE, _SPACE_OR_LINES = re.compile(r"(?:[ \t]+|#[^\r\n]*)*"), re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_NAME = re.compile(r"[A-Za-z0-9_-]+")
_CHAR = re.compile(r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\[trn\\\"\[\]-]|[^\\]")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_COUNTS = re.compile(r"\{\s*([0-9]{1,9})\s*(?:(,)\s*([0-9]{1,9})?\s*)?\}")
_SHORT_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_TOKEN = re.compile(r"(!?)(?:<\[([0-9]+(?:[-,][0-9]+)*)\]>|(<[^>]*>))")


@dataclass(eq=False)
class Node:
    """`kind` is one of chars, tokens, rule, sequence, choice and repeat."""

    kind: str
    children: list["Node"] = field(default_factory=list)
    chars: CharSet = ()
    # A rule's name, or the tokens in Lark.
    text: str = ""
    least: int = 0
    most: int | None = None


def parse_gbnf(source: str, tokens: Mapping[str, int]) -> dict[str, Node]:
    """Each rule's body. Raises ValueError."""
    return _Parser(source, tokens).rules()


class _Parser:
    def __init__(self, source: str, tokens: Mapping[str, int]) -> None:
        self._source, self._tokens, self._at = source, tokens, 0
        self._used = {"root"}

    def rules(self) -> dict[str, Node]:
        rules = {}
        self._read(_SPACE_OR_LINES)
        while self._at < len(self._source):
            name = self._read(_NAME) or self._fail("a rule's name")
            self._read(_SPACE)
            self._expect("::=")
            self._read(_SPACE_OR_LINES)
            rules[name[0]] = self._choice(_SPACE)
            if self._next() not in "\r\n":
                self._fail("the end of the line")
            self._read(_SPACE_OR_LINES)
        if missing := sorted(self._used - rules.keys()):
            raise ValueError(f"isn't valid GBNF: it has no rule {missing[0][:100]!r}")
        return rules

    def _choice(self, space: re.Pattern[str]) -> Node:
        """Only in parentheses does `space` go over the end of a line."""
        options = [self._sequence(space)]
        while self._accept("|"):
            self._read(_SPACE_OR_LINES)
            options.append(self._sequence(space))
        return Node("choice", options) if len(options) > 1 else options[0]

    def _sequence(self, space: re.Pattern[str]) -> Node:
        items: list[Node] = []
        while True:
            if (char := self._next()) and char in "*+?{":
                if not items:
                    self._fail("something to repeat")
                least, most = _SHORT_COUNTS[char] if char != "{" and self._accept(char) else self._counts()
                items[-1] = (
                    Node("repeat", [items[-1]], least=least, most=most) if most != 0 else Node("sequence")
                )
            elif item := self._item():
                items.append(item)
            else:
                return items[0] if len(items) == 1 else Node("sequence", items)
            self._read(space)

    def _counts(self) -> tuple[int, int | None]:
        found = self._read(_COUNTS) or self._fail("{m}, {m,} or {m,n}")
        least, most = int(found[1]), found[3] if found[2] else found[1]
        if most and int(most) < least:
            self._fail("a count no lower than the first")
        return least, int(most) if most else None

    def _item(self) -> Node | None:
        if self._accept('"'):
            codes = []
            while not self._accept('"'):
                codes.append(self._char())
            chars = [Node("chars", chars=char_set([(code, code)])) for code in codes]
            return chars[0] if len(chars) == 1 else Node("sequence", chars)
        if self._accept("["):
            return self._class()
        if self._accept("."):
            return Node("chars", chars=EVERY_CHAR)
        if self._accept("("):
            self._read(_SPACE_OR_LINES)
            inner = self._choice(_SPACE_OR_LINES)
            self._expect(")")
            return inner
        if token := self._read(_TOKEN):
            if token[3] and token[3] not in self._tokens:
                raise ValueError(f"isn't valid GBNF: {token[3][:100]} is no special or added token")
            return Node("tokens", text=f"<[{'^' * bool(token[1])}{token[2] or self._tokens[token[3]]}]>")
        if name := self._read(_NAME):
            self._used.add(name[0])
            return Node("rule", text=name[0])
        return None

    def _class(self) -> Node:
        negated, ranges = self._accept("^"), []
        while not self._accept("]"):
            low = self._char()
            is_range = not self._source.startswith("-]", self._at) and self._accept("-")
            ranges.append((low, self._char() if is_range else low))
        # With no member, llama.cpp reads it as no text at all.
        if not ranges:
            return Node("sequence")
        return Node("chars", chars=complement(char_set(ranges)) if negated else char_set(ranges))

    def _char(self) -> int:
        text = (self._read(_CHAR) or self._fail("a character or a known escape"))[0]
        if len(text) > 2:
            return int(text[2:], 16)
        return ord(_ESCAPES.get(text[1], text[1]) if len(text) == 2 else text)

    def _next(self) -> str:
        return self._source[self._at : self._at + 1]

    def _read(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source, self._at):
            self._at = found.end()
        return found

    def _accept(self, text: str) -> bool:
        found = self._source.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            self._fail(text)

    def _fail(self, expected: str) -> NoReturn:
        line, seen = self._source.count("\n", 0, self._at) + 1, self._source[self._at : self._at + 30]
        raise ValueError(
            f"isn't valid GBNF: line {line} needs {expected}, and has {repr(seen) if seen else 'no more'}"
        )
