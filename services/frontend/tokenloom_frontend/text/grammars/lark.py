"""Puts a Lark grammar together, and packs it for llguidance."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from tokenloom_common.failures import RequestError
from tokenloom_frontend.text.formats.atoms import Atoms
from tokenloom_frontend.text.formats.description import ANY, ID, INDEX, SLOTS
from tokenloom_frontend.text.limits import MAX_GRAMMAR_BYTES
from tokenloom_frontend.text.schemas.enforceable import UnenforceableError, enforceable

# The only whitespace is one optional space after a comma or a colon, so a model can't wander in it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise llguidance would pick the tokens of fixed text, and the executor has no tokenizer to do it well.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_SLOT_TERMS = {ID: "/[A-Za-z0-9]{9}/", INDEX: "/[0-9]{1,3}/", ANY: '""'}
ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex_term(regex: str, ascii_classes: str = "d") -> str:
    return f"/{regex_to_lark(regex, ascii_classes)}/" if regex else '""'


def json_symbol(schema: Any) -> str:
    """Takes what `enforceable_schema` gives."""
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS}, ensure_ascii=False)}"


def enforceable_schema(schema: Any, field: str) -> dict[str, Any]:
    if schema is not True and not isinstance(schema, dict):
        raise refusal(field, "must be a JSON Schema that some value fits")
    if schema is not True and "x-guidance" in schema:
        raise refusal(field, "can't set x-guidance: use %json in a Lark grammar for that")
    try:
        rewritten: dict[str, Any] = enforceable({} if schema is True else schema)
    except UnenforceableError as error:
        raise refusal(field, f"isn't supported: {error}") from None
    return rewritten


def packed(lark: str, **named: str) -> str:
    """`lark` can refer to another grammar as @name."""
    others = [{"name": name, "lark_grammar": each + _OPTIONS} for name, each in named.items() if each]
    return json.dumps({"grammars": [{"lark_grammar": lark + _OPTIONS}, *others]}, ensure_ascii=False)


def check_size(field: str, size: int) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise refusal(field, f"has {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}")


def refusal(field: str, problem: str) -> RequestError:
    return RequestError("BAD_CONSTRAINT", f"{field} {problem}", field=field)


class LarkBuilder:
    """llguidance's lexer takes the longest match and never goes back, so where terminals part matters."""

    def __init__(self, atoms: Atoms, field: str) -> None:
        self.atoms, self._field = atoms, field
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._size, self._numbers = 0, itertools.count()

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body or literal('')}")
        self._size += len(self._lines[-1].encode())
        check_size(self._field, self._size)

    def new_name(self) -> str:
        return f"value_{next(self._numbers)}"

    def rule(self, body: str, option: str = "") -> str:
        return self._named("rule", body, option)

    def terminal(self, body: str) -> str:
        return self._named("TEXT", body)

    def either(self, options: list[str]) -> str:
        return self.rule(" | ".join(option.strip() or literal("") for option in options))

    def marker(self, marker: str, slots: Mapping[str, str] = {}, before: str = "") -> str:
        """Its text between two tokens is one terminal, with the terms of its slots, and at first `before`."""
        symbols, terms, fills = [], [before] * bool(before), _SLOT_TERMS | dict(slots)
        for run in self.atoms.runs(marker):
            if run in self.atoms.tokens:
                symbols += [self.terminal(" ".join(terms))] if terms else []
                symbols.append(f"<[{self.atoms.tokens[run]}]>")
                terms = []
            else:
                parts = "".join(f"\0{char}\0" if char in SLOTS else char for char in run).split("\0")
                terms += [fills.get(part) or literal(part) for part in parts if part]
        return " ".join(symbols + ([self.terminal(" ".join(terms))] if terms else []))

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _named(self, kind: str, body: str, option: str = "") -> str:
        if (kind + option, body) not in self._names:
            self._names[kind + option, body] = name = f"{kind}_{len(self._names)}"
            self.define(name + option, body)
        return self._names[kind + option, body]
