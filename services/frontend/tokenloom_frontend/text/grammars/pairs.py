"""The grammar of arguments that are written as keys and values, from a tool's schema."""

import itertools
import json
import re
import time
from collections.abc import Iterator
from typing import Any

from tokenloom_frontend.text.formats.description import CDATA_OPENING, KEY, TYPE, Pairs
from tokenloom_frontend.text.grammars.lark import (
    ANY_TEXT,
    LarkBuilder,
    json_symbol,
    literal,
    refusal,
    regex_term,
)
from tokenloom_frontend.text.limits import MAX_CONVERSION_SECONDS
from tokenloom_frontend.text.schemas.inspection import (
    Inspector,
    Schema,
    listed,
    mapped,
    property_schema,
    time_budget,
)
from tokenloom_frontend.text.schemas.patterns import whole_string_regexes
from tokenloom_frontend.text.schemas.string_formats import BUILT_IN

_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_WRITABLE_KEY = re.compile(r'(?!\s)[^\n<>"(){}\[\],:=]{1,128}(?<!\s)')
_STRUCTURE = {"type", "$ref", "$defs", "allOf", "anyOf"}
# Of other types, which a union may bring along.
_NOT_ABOUT_OBJECTS = {"minLength", "maxLength", "pattern", "format", "items", "minItems", "maxItems"}
_FIRST_CHARS = {"object": r"\{", "array": r"\[", "integer": r"0-9\-"}
_MAX_DEPTH, _MAX_CASES = 16, 256


class _NotInPairsError(Exception):
    """Says what can only be enforced in JSON."""


class PairGrammar:
    def __init__(self, lark: LarkBuilder, form: Pairs, schema: Schema, field: str) -> None:
        """`schema` is enforceable."""
        self._lark, self._form, self._schema, self._field = lark, form, schema, field
        self._deadline = time.thread_time() + MAX_CONVERSION_SECONDS
        self._inspector = Inspector(schema, time_budget(self._deadline))
        self._literals: dict[str, str] = {}

    def arguments(self) -> str:
        try:
            return self._object(self._schema, 0)
        except (_NotInPairsError, ValueError) as error:
            raise refusal(self._field, f"isn't supported in this model's format of calls: {error}") from None

    def _cases(self, schema: Any, depth: int = 0) -> Iterator[list[Schema]]:
        """For each way through its unions, the schemas that then all hold."""
        if depth > _MAX_DEPTH or time.thread_time() > self._deadline:
            raise _NotInPairsError("its unions are too costly")
        parts = self._inspector.parts(schema)
        unions = [
            list(
                itertools.islice(
                    (case for each in part["anyOf"] for case in self._cases(each, depth + 1)), _MAX_CASES
                )
            )
            for part in parts
            if "anyOf" in part
        ]
        for chosen in itertools.islice(itertools.product(*unions), _MAX_CASES):
            yield [
                *({k: v for k, v in part.items() if k not in _STRUCTURE - {"type"}} for part in parts),
                *itertools.chain(*chosen),
            ]

    def _cases_of_type(self, schema: Any, name: str) -> list[list[Schema]]:
        return [case for case in self._cases(schema) if name in self._inspector.types({"allOf": case})]

    def _object(self, schema: Any, depth: int) -> str:
        options = []
        for case in self._cases_of_type(schema, "object"):
            if (values := self._inspector.values({"allOf": case})) is not None:
                rest = [{k: v for k, v in part.items() if k not in ("const", "enum")} for part in case]
                options += [
                    self._pairs([_exactly(value), *rest], depth)
                    for value in values
                    if isinstance(value, dict)
                ]
            else:
                options.append(self._pairs(case, depth))
        if not any(option is not None for option in options):
            raise _NotInPairsError("no value fits it")
        return self._lark.either([option for option in options if option is not None])

    def _pairs(self, case: list[Schema], depth: int) -> str | None:
        """The listed keys in their order, or any keys if none is listed. None if no value fits."""
        lark, form = self._lark, self._form
        known = {"type", "properties", "required", "additionalProperties", *_NOT_ABOUT_OBJECTS}
        if unknown := sorted({keyword for part in case for keyword in part} - known):
            raise _NotInPairsError(f"#/{unknown[0]} can't be enforced")
        required = [key for part in case for key in listed(part, "required")]
        keys = dict.fromkeys([*(key for part in case for key in mapped(part, "properties")), *required])
        first = rest = ""
        if not keys and self._inspector.types(
            extra := _all([part.get("additionalProperties", True) for part in case])
        ):
            rest = f"{lark.rule(self._pair(form.next_key, _ANY_KEY, extra, depth))}*"
            return lark.either(["", f"{self._pair(form.first_key, _ANY_KEY, extra, depth)} {rest}"])
        for key in reversed(keys):
            value = _all([property_schema(part, key) for part in case])
            if not self._inspector.types(value):
                if key in required:
                    return None
                continue
            if not _WRITABLE_KEY.fullmatch(key):
                raise _NotInPairsError(f"#/properties/{key} has a name that it can't write")
            as_first, as_next = (
                self._pair(start, literal(key), value, depth) for start in (form.first_key, form.next_key)
            )
            first = lark.either([f"{as_first} {rest}", *[first] * (key not in required)])
            rest = lark.rule(f"{lark.rule(as_next)}{'' if key in required else '?'} {rest}")
        return first

    def _pair(self, start: str, key: str, schema: Any, depth: int) -> str:
        lark, form, types = self._lark, self._form, self._inspector.types(schema)
        words = dict(form.type_words)

        def opening(word: str = "") -> str:
            return lark.marker(start + KEY + form.opening, {KEY: key, TYPE: literal(word)})

        if not form.closing:
            return f"{opening()} {self._literal(schema, depth)}"
        # The parser reads bare text as whatever it can, so with no restriction any text will do.
        others = types - {"string"} if words or schema else frozenset()
        options = []
        if "string" in types and (strings := self._strings(schema, form.closing.strip())):
            # Nor may a string start as another type that is allowed here.
            if not words and (chars := "".join(_FIRST_CHARS.get(name, "") for name in sorted(others))):
                strings += f" & ~/[{chars}](?s:.*)/"
            strings += f" & ~({literal(CDATA_OPENING)} {ANY_TEXT})" * form.cdata
            value = lark.marker(form.closing, {KEY: key}, before=lark.terminal(strings))
            options.append(f"{opening(words.get('string', ''))} {value}")
        for word in sorted({words.get(name, "") for name in others}):
            value = self._json(schema, [name for name in others if words.get(name, "") == word])
            options.append(f"{opening(word)} {value} {lark.marker(form.closing, {KEY: key})}")
        return lark.either(options)

    def _literal(self, schema: Any, depth: int) -> str:
        """A value in Python's syntax, or with its own quotes. The parser also takes JSON for any part."""
        if (source := json.dumps(schema)) not in self._literals:
            # Named before it is defined, since a value may hold another like itself.
            self._literals[source] = name = self._lark.new_name()
            self._lark.define(name, " | ".join(self._literal_options(schema, depth)))
        return self._literals[source]

    def _literal_options(self, schema: Any, depth: int) -> Iterator[str]:
        lark, quote, in_json = self._lark, self._form.quote, set(self._inspector.types(schema))
        values = self._inspector.values(schema)
        for value, word in zip((True, False, None), self._form.constants, strict=True):
            allowed = values is None or any(each is value for each in values)
            if word != json.dumps(value) and allowed and ("null" if value is None else "boolean") in in_json:
                yield literal(word)
        if "string" in in_json and quote != '"' and (strings := self._strings(schema, quote)):
            strings += r" & /[^\\]*/" * (quote == "'")
            yield f"{lark.marker(quote)} {lark.marker(quote, before=lark.terminal(strings))}"
            in_json -= set() if quote == "'" else {"string"}
        for name in ("array", "object") if quote not in "\"'" and depth < _MAX_DEPTH else ():
            try:
                if name in in_json:
                    yield (
                        self._array(schema, depth + 1)
                        if name == "array"
                        else f'"{{" {self._object(schema, depth + 1)} "}}"'
                    )
                    in_json.remove(name)
            except _NotInPairsError:
                continue
        if in_json:
            yield self._json(schema, list(in_json))

    def _array(self, schema: Any, depth: int) -> str:
        options = []
        for case in self._cases_of_type(schema, "array"):
            if any(part.keys() - {"type", "items", "minItems", "maxItems"} for part in case):
                raise _NotInPairsError
            least = max((_count(part, "minItems") or 0 for part in case), default=0)
            most = min(
                (count for part in case if (count := _count(part, "maxItems")) is not None), default=None
            )
            items = _all([part.get("items", True) for part in case])
            if most == 0 or not self._inspector.types(items):
                raise _NotInPairsError
            item = self._literal(items, depth)
            more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
            options.append(f'"[" ({item} {more}){"" if least else "?"} "]"')
        return self._lark.either(options)

    def _json(self, schema: Any, types: list[str]) -> str:
        typed = {"allOf": [schema, {"type": sorted(types)}]}
        definitions = (
            {"$defs": self._schema["$defs"]}
            if "$defs" in self._schema and "$ref" in json.dumps(schema)
            else {}
        )
        return self._lark.rule(json_symbol(typed | definitions))

    def _strings(self, schema: Any, ending: str) -> str:
        """A terminal's body for the strings that fit, bare. None holds the text that would end it."""
        options = []
        for case in self._cases_of_type(schema, "string"):
            terms = [term for part in case for term in self._string_terms(part)]
            options.append(f"({' & '.join(terms) or ANY_TEXT})")
        spelled = literal(ending.partition(KEY)[0])
        return f"({' | '.join(options)}) & ~({ANY_TEXT} {spelled} {ANY_TEXT})" if options else ""

    def _string_terms(self, schema: Schema) -> Iterator[str]:
        if (values := self._inspector.values(schema)) is not None:
            yield f"({' | '.join(literal(value) for value in values if isinstance(value, str))})"
        least, most = _count(schema, "minLength"), _count(schema, "maxLength")
        if least or most is not None:
            yield f"/(?s:.{{{least or 0},{'' if most is None else most}}})/"
        if "format" in schema:
            yield regex_term(BUILT_IN[str(schema["format"])])
        if "pattern" in schema:
            yield from (
                regex_term(each, "dw")
                for each in whole_string_regexes(str(schema["pattern"]), self._deadline)
            )


def _all(schemas: list[Any]) -> Any:
    """One schema for several, and {} if they restrict nothing."""
    schemas = [schema for schema in schemas if schema not in (True, {})]
    return {"allOf": schemas} if len(schemas) > 1 else next(iter(schemas), {})


def _exactly(value: Schema) -> Schema:
    properties = {key: {"const": each} for key, each in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _count(schema: Schema, keyword: str) -> int | None:
    if (count := schema.get(keyword)) is not None and not (isinstance(count, int) and count >= 0):
        raise ValueError(f"{keyword} must be a count")
    return count
