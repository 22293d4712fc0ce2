"""A format's markers as the parser meets them: patterns over text in which tokens have stand-ins."""

import re
from collections.abc import Collection
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import regex

from tokenloom_frontend.text.formats.atoms import Atoms
from tokenloom_frontend.text.formats.description import (
    ANY,
    ID,
    INDEX,
    KEY,
    NAME,
    TYPE,
    CallFormat,
    OutputFormat,
)
from tokenloom_frontend.text.formats.known import THINK

# One of the regex module's, which can tell that a text may yet come to match.
Pattern = Any
# Every repeat is bounded, so the parser holds back only so much text, and its work stays linear.
_GAP = r"[ \t\r\n]{0,64}+"
_NAME_CHAR = r"[\w.:/-]"
_SLOT_PATTERNS = {
    NAME: rf"(?P<name>{_NAME_CHAR}{{1,128}})",
    KEY: r'(?P<key>[^\n<>"(){}\ud800-\udfff]{1,128}?)',
    TYPE: r"(?P<type>\w{1,16})",
    ID: r"[\w.:-]{1,64}",
    INDEX: r"\d{1,6}",
    ANY: r"(?s:.{0,64}?)",
}
_OBJECT_START = re.compile(r"\{[^{]*$")


class Syntax:
    """A marker that is a token travels as a lone surrogate, which no decoded text can hold."""

    def __init__(self, form: OutputFormat, atoms: Atoms, special: Collection[str]) -> None:
        self.form, self.atoms = form, atoms
        self.reasoning = form.reasoning or THINK
        everything = [*_strings(astuple(form)), self.reasoning.opening, self.reasoning.closing]
        tokens = sorted({run for marker in everything for run in atoms.runs(marker) if run in atoms.tokens})
        self._chars = {token: chr(0xD800 + index) for index, token in enumerate(tokens)}
        self.stand_ins = {atoms.tokens[token]: char for token, char in self._chars.items()}
        self._spelled = {ord(char): "" if token in special else token for token, char in self._chars.items()}
        self.calls = [CallSyntax(call, self) for call in form.calls]
        # Special tokens leave no text in any case.
        shown = [
            marker for marker in (form.answer_opening, *form.silent) if self.clean(self.text(marker)).strip()
        ]
        self.silent = [self.pattern(marker) for marker in shown if atoms.has_token(marker)]
        opening = form.answer_opening
        # These count only at the start of the answer.
        self.lead_ins = [self.pattern(self.reasoning.closing)] * form.skips_reasoning
        self.lead_ins += [self.pattern(opening, spaces_after=True)] * (opening in shown)
        self.afterthought = form.afterthought and [self.pattern(marker) for marker in form.afterthought]
        starts = [*filter(atoms.has_token, shown), *(call.start for call in self.calls if not call.bare)]
        self.first_chars = self.any_of(starts)

    def text(self, marker: str) -> str:
        return "".join(self._chars.get(run, run) for run in self.atoms.runs(marker))

    def clean(self, text: str) -> str:
        """Without stand-ins: a special token leaves nothing, and any other its spelling."""
        return text if text.isascii() else text.translate(self._spelled)

    def any_of(self, markers: list[str], also: str = "") -> re.Pattern[str]:
        """Finds where one of the markers may start."""
        chars = also + "".join(self.text(marker.strip())[:1] for marker in markers)
        return re.compile(f"[{re.escape(chars)}]" if chars else "(?!)")

    def source(self, marker: str) -> str:
        chunks = map(self.text, self.atoms.chunks(marker))
        return _GAP.join("".join(_SLOT_PATTERNS.get(c) or regex.escape(c) for c in chunk) for chunk in chunks)

    def pattern(self, marker: str, spaces_before: bool = False, spaces_after: bool = False) -> Pattern:
        """It is read up to the group `end`. A match never changes as more text comes."""
        source = _GAP * spaces_before + self.source(marker)
        if spaces_after and (spaces := marker[len(marker.rstrip()) :]):
            return regex.compile(f"{source}{regex.escape(spaces)}(?P<end>)")
        ends_open = marker.rstrip()[-1:] in (NAME, ID, INDEX)
        return regex.compile(source + "(?P<end>)" + r"[^\w.:/-]" * ends_open)


class CallSyntax:
    def __init__(self, form: CallFormat, syntax: Syntax) -> None:
        self.form, self._syntax = form, syntax
        atoms = syntax.atoms
        if form.keys:
            # The parser reads the object itself, so the markers stop at its braces.
            self.start = _OBJECT_START.sub("{", form.opening)
            first, later = self.start, _OBJECT_START.sub("{", form.between.partition("}")[2])
            closing = form.closing.partition("}")[2]
        else:
            self.start, closing = form.opening, form.closing
            first, later = (marker + NAME + form.head for marker in (form.opening, form.between))
        self.first, self.later = syntax.pattern(first), syntax.pattern(later, spaces_before=True)
        self.closing = [syntax.pattern(chunk, spaces_before=True) for chunk in atoms.chunks(closing)]
        # What isn't announced by a tag may well be the answer itself, so it must name a tool on offer.
        self.announced = any(map(atoms.is_tag, atoms.split(first))) or "<" in self.start
        # With no marker at all, it must also open the answer.
        self.bare = not self.start.strip(' \t\r\n[{"')

    @cached_property
    def pairs(self) -> "PairSyntax":
        syntax, pairs = self._syntax, self.form.pairs
        assert pairs
        ending = "".join(syntax.atoms.chunks(self.form.closing)[:1])
        before = pairs.closing[: len(pairs.closing) - len(pairs.closing.lstrip())]
        closing = f"(?:{regex.escape(before)})?{syntax.source(pairs.closing)}(?P<end>){_GAP}"
        return PairSyntax(
            first_key=syntax.pattern(pairs.first_key + KEY + pairs.opening, spaces_before=True),
            next_key=syntax.pattern(pairs.next_key + KEY + pairs.opening, spaces_before=True),
            spaces=regex.compile(regex.escape(pairs.opening[len(pairs.opening.rstrip()) :]) + "(?P<end>)"),
            closing_chars=syntax.any_of([pairs.closing], also=before[:1]),
            closings=[regex.compile(closing + syntax.source(then)) for then in (pairs.next_key, ending)],
            ending=syntax.pattern(ending, spaces_before=True),
            quote=syntax.text(pairs.quote),
        )


@dataclass(frozen=True)
class PairSyntax:
    first_key: Pattern
    next_key: Pattern
    # The whitespace that the template puts before a tagged value.
    spaces: Pattern
    closing_chars: re.Pattern[str]
    # A value may spell its own closing tag, so that counts only before another key or the call's end.
    closings: list[Pattern]
    ending: Pattern
    quote: str


def _strings(value: Any) -> list[str]:
    if isinstance(value, tuple):
        return [string for item in value for string in _strings(item)]
    return [value] if isinstance(value, str) else []
