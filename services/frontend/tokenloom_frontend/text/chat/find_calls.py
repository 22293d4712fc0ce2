"""Reads the markers of tool calls from a template's renderings, and proves them on a fresh one."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenloom_frontend.text.chat.probes import ANSWER, CALL_ID, FIRST, SCHEMA, SECOND, Probes, calling
from tokenloom_frontend.text.formats.atoms import Atoms
from tokenloom_frontend.text.formats.description import (
    CDATA_OPENING,
    ID,
    INDEX,
    KEY,
    NAME,
    TYPE,
    CallFormat,
    OutputFormat,
    Pairs,
)
from tokenloom_frontend.text.formats.syntax import Syntax
from tokenloom_frontend.text.output.tool_calls import ToolCallParser

_STRINGS, _NUMBERS = {"key_a": "value_a", "key_b": "value_b"}, {"key_a": 7351, "key_b": 9462}
_AS_JSON = re.compile(r'\{\s*"key_a"\s*:\s*"value_a"\s*,\s*"key_b"\s*:\s*"value_b"\s*\}')
_NAME_KEY, _ARGUMENTS_KEY = re.compile(r'\{[^{}]*"(\w+)"\s*:\s*"$'), re.compile(r'"\s*,[^{}]*"(\w+)"\s*:\s*')
_OF_EACH_TYPE = {
    "string": "a",
    "integer": 7,
    "number": 7.5,
    "boolean": True,
    "null": None,
    "object": {},
    "array": [],
}
_PROOF = {"key_a": "8001", "key_b": "a <b> & {c}, é", "key_c": 2.5, "key_d": True, "key_e": {"f": [1, "g"]}}
_SLOTS = {rf"{CALL_ID}\d": ID, f"{FIRST}|{SECOND}": NAME, "key_[ab]": KEY, r"(?<![\w.])[012](?![\w.])": INDEX}


class CallFinder:
    def __init__(
        self, probes: Probes, atoms: Atoms, start: Callable[[str], str], end: Callable[[str], str]
    ) -> None:
        """`start` and `end` take off what comes before a model's own output, and what ends its turn."""
        self._probes, self._atoms, self._start, self._end = probes, atoms, start, end
        self._two = probes.after_question(calling(_STRINGS, _STRINGS))
        self.parallel = SECOND in self._two

    def find(self) -> tuple[CallFormat, ...]:
        """Empty if the template's calls can't be described."""
        lead, rest = self._call(_STRINGS)
        try:
            form = self._as_json(lead, rest) or self._as_pairs(lead, rest)
        except ValueError:
            return ()
        forms = [form if self.parallel else replace(form, between=form.closing + form.opening)]
        # After an answer, a call may start otherwise.
        turn = self._probes.after_question(calling(_STRINGS, content=ANSWER))
        _, answered, later = turn.partition(FIRST)[0].partition(ANSWER)
        if answered and not self._atoms.same(later := _slotted(later), form.opening):
            forms.append(replace(forms[0], opening=later))
        # Models leave out the id that their template puts after the name.
        head = self._atoms.split(form.head)
        if ID in head[1:] and self._atoms.is_tag(mark := head[head.index(ID) - 1]):
            forms += [replace(each, head=each.head.replace(mark + ID, "")) for each in forms]
        return tuple(forms) if self.proves(tuple(forms)) else ()

    def proves(self, forms: tuple[CallFormat, ...]) -> bool:
        """Whether they read what the template writes."""
        names = [FIRST, SECOND][: 1 + self.parallel]
        arguments = [_PROOF, {}][: len(names)]
        lead, _, rest = self._probes.after_question(calling(*arguments)).partition(FIRST)
        early, second, last = rest.rpartition(SECOND)
        syntax = Syntax(OutputFormat(forms), self._atoms, ())
        parser = ToolCallParser(syntax, dict.fromkeys(names, SCHEMA))
        text = parser.feed(
            syntax.text(self._start(lead) + FIRST + early + second + self._end(last)), last=True
        )
        if text.strip() or not parser.has_whole_calls:
            return False
        calls = [(delta.name, json.loads("".join(delta.arguments))) for delta in parser.deltas]
        return calls == list(zip(names, arguments, strict=True))

    def _call(self, arguments: dict[str, Any]) -> tuple[str, str]:
        """What a model writes before the name, and after it."""
        lead, _, rest = self._probes.after_question(calling(arguments)).partition(FIRST)
        return _slotted(self._start(lead)), self._end(rest)

    def _as_json(self, lead: str, rest: str) -> CallFormat | None:
        if not (arguments := _AS_JSON.search(rest)):
            return None
        head, closing = rest[: arguments.start()], rest[arguments.end() :]
        between = _AS_JSON.split(self._two.partition(SECOND)[0])[-1]
        name_key, arguments_key = _NAME_KEY.search(lead), _ARGUMENTS_KEY.fullmatch(head)
        keys = (name_key[1], arguments_key[1]) if name_key and arguments_key else None
        return CallFormat(lead, _slotted(head), _slotted(between), _slotted(closing), keys=keys)

    def _as_pairs(self, lead: str, rest: str) -> CallFormat:
        atoms = self._atoms
        start, opening, middle, tail = _parts(rest, _STRINGS)
        _, number_opening, number_middle, _ = _parts(self._call(_NUMBERS)[1], _NUMBERS)
        empty = _slotted(self._call({})[1])
        head, closing = atoms.shared_start(start, empty), atoms.after_shared(empty, start)
        first_key, quote = start[len(head) :], opening.removeprefix(number_opening)
        if quote.strip() and opening.startswith(number_opening) and middle.startswith(quote):
            after_value = quote
            pairs = Pairs(first_key, number_middle, number_opening, quote=quote)
            pairs = replace(pairs, constants=self._constants(number_opening))
        else:
            after_value = atoms.before_shared(tail, closing)
            pairs = Pairs(first_key, atoms.without_start(middle, after_value), opening, after_value)
            pairs = replace(pairs, cdata=CDATA_OPENING in self._after_key("<a>"))
            if not atoms.same(opening, number_opening):
                pairs = self._typed(pairs, number_opening)
        between = _slotted(self._two.partition(SECOND)[0].rpartition("value_b")[2])
        return CallFormat(lead, head, atoms.without_start(between, after_value), closing, pairs)

    def _after_key(self, value: Any) -> str:
        return self._call({"key_a": value})[1].partition("key_a")[2]

    def _constants(self, opening: str) -> tuple[str, str, str]:
        def spelling(value: bool | None) -> str:
            python = str(value)
            return python if self._after_key(value).startswith(opening + python) else json.dumps(value)

        return spelling(True), spelling(False), spelling(None)

    def _typed(self, pairs: Pairs, number_opening: str) -> Pairs:
        """For a template that says of each value what its type is."""
        atoms = self._atoms
        before = atoms.shared_start(pairs.opening, number_opening)

        def word(text: str) -> str:
            return "".join(atoms.split(atoms.without_start(text, before))[:1])

        words = tuple((name, word(self._after_key(value))) for name, value in _OF_EACH_TYPE.items())
        opening = before + pairs.opening[len(before) :].replace(word(pairs.opening), TYPE, 1)
        return replace(pairs, opening=opening, type_words=words)


def _parts(text: str, arguments: dict[str, Any]) -> list[str]:
    """Before the first key, between that and its value, between that and the next key, and after all."""
    first, second = map(str, arguments.values())
    start, rest = text.split("key_a", 1)
    opening, rest = rest.split(first, 1)
    middle, rest = rest.split("key_b", 1)
    _, tail = rest.split(second, 1)
    return [_slotted(part) for part in (start, opening, middle, tail)]


def _slotted(text: str) -> str:
    for pattern, slot in _SLOTS.items():
        text = re.sub(pattern, slot, text)
    return text
