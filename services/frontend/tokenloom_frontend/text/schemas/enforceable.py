"""Rewrites a JSON Schema in the keywords that llguidance keeps to.

Every value of the result fits the original. What restricts nothing is left out, and what restricts but can't
be enforced is refused with its path.
"""

import decimal
import itertools
import re
import time
from collections.abc import Iterator
from typing import Any

from tokenloom_frontend.text.limits import MAX_CONVERSION_SECONDS
from tokenloom_frontend.text.schemas import string_formats
from tokenloom_frontend.text.schemas.exclusion import exclusive_additions
from tokenloom_frontend.text.schemas.inspection import (
    TYPES,
    Inspector,
    Schema,
    listed,
    mapped,
    own_types,
    pointer,
    time_budget,
)
from tokenloom_frontend.text.schemas.patterns import looks_around, whole_string_regexes

# llguidance holds numbers as doubles.
_EXACT = 2**53 - 1
_SIGN_OF_BOUND = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_INCLUSIVE = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
# As many digits as a double always keeps, and no step smaller than 1e-30.
_DIGITS = decimal.Context(prec=15, Emin=-16)
_MAX_UNIQUE_VALUES = 8

# The keywords that restrict values of one type only.
_KEYWORDS_OF_TYPE = {
    "string": "minLength maxLength pattern format",
    "integer": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "array": "items prefixItems additionalItems minItems maxItems uniqueItems contains unevaluatedItems",
    "object": "properties patternProperties additionalProperties required minProperties maxProperties "
    "propertyNames dependencies dependentRequired dependentSchemas unevaluatedProperties",
}
_TYPE_OF_KEYWORD = {word: name for name, words in _KEYWORDS_OF_TYPE.items() for word in words.split()}
_FOR_ANY_TYPE = (
    "type",
    "enum",
    "const",
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "$dynamicRef",
    "$recursiveRef",
)
_STRUCTURED = (
    "oneOf",
    "allOf",
    "anyOf",
    "pattern",
    "format",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
)
# In later drafts these mean nothing.
_ONLY_IN_DRAFT_3 = ("divisibleBy", "extends", "disallow")
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains"}


class UnenforceableError(Exception):
    """Its message starts with the path of the keyword."""


def enforceable(schema: Any) -> Any:
    return _Rewriter(schema).run()


def restricts(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return schema is not True
    return any(keyword in _TYPE_OF_KEYWORD or keyword in _FOR_ANY_TYPE for keyword in schema)


class _Rewriter:
    def __init__(self, root: Any) -> None:
        self._deadline = time.thread_time() + MAX_CONVERSION_SECONDS
        self._root, self._inspector = root, Inspector(root, time_budget(self._deadline))
        self._is_draft_3 = isinstance(root, dict) and "draft-03" in str(root.get("$schema"))
        # A reference can lead anywhere, so each target moves to $defs. What none leads to doesn't matter.
        self._names: dict[str, str] = {}
        self._targets: list[tuple[str, Any, str, list[Schema]]] = []

    def run(self) -> Any:
        rewritten, definitions = self._schema(self._root, "#"), {}
        for name, target, path, more in self._targets:
            if time.thread_time() > self._deadline:
                raise UnenforceableError(f"{path} comes after more references than there is time for")
            definitions[name] = _with(self._schema(target, path), more)
        return rewritten | {"$defs": definitions} if definitions else rewritten

    def _schema(self, schema: Any, path: str) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise UnenforceableError(f"{path} is no schema: a schema must be an object or a boolean")
        rewritten: Schema = {}
        also: list[Any] = []
        types = own_types(schema)
        for keyword, value in schema.items():
            if self._is_draft_3 and keyword in _ONLY_IN_DRAFT_3:
                raise UnenforceableError(f"{pointer(path, keyword)} can't be enforced: use a later draft")
            if keyword in _FOR_ANY_TYPE or _TYPE_OF_KEYWORD.get(keyword) in types:
                try:
                    for part in self._keyword(keyword, value, schema, at := pointer(path, keyword)):
                        if rewritten.keys().isdisjoint(part) and keyword not in ("propertyNames", "not"):
                            rewritten |= part
                        else:
                            also.append(part)
                except ValueError as error:
                    raise UnenforceableError(f"{at} {error}") from None
        _keep_out_exclusive_bounds(rewritten)
        return rewritten | {"allOf": rewritten.get("allOf", []) + also} if also else rewritten

    def _keyword(self, keyword: str, value: Any, schema: Schema, path: str) -> Iterator[Schema]:
        """Schemas that together say as much as the keyword."""
        match keyword, value:
            case "$ref", _:
                yield self._reference(value, [])
            case "allOf" | "anyOf" | "prefixItems", list():
                yield {keyword: self._each(value, path)}
            case "oneOf", list():
                additions = exclusive_additions(value, own_types(schema), self._inspector)
                # pydantic wants its discriminator even where the other keys would tell the branches apart.
                if isinstance(tag := mapped(schema, "discriminator").get("propertyName"), str):
                    additions = [[*more, {"required": [tag]}] for more in additions]
                paths = (pointer(path, index) for index in range(len(value)))
                yield {"anyOf": list(map(self._branch, value, paths, additions))}
            case "type", _ if (
                "$ref" in schema
                and self._inspector.types({"$ref": schema["$ref"]}) <= own_types(schema) < TYPES
            ):
                # llguidance takes no keyword beside a circular reference, and this one adds nothing.
                pass
            case "properties" | "patternProperties", dict():
                if keyword == "patternProperties" and any(map(looks_around, value)):
                    raise ValueError("has a pattern that looks around")
                yield {keyword: {key: self._schema(each, pointer(path, key)) for key, each in value.items()}}
                # Draft 3 says of each property whether it is required.
                if needed := [
                    key
                    for key, each in value.items()
                    if isinstance(each, dict) and each.get("required") is True
                ]:
                    yield {"required": needed}
            case "required", bool():
                pass
            case "required", _:
                yield {keyword: _keys(value)}
            case "items", list():
                yield {"prefixItems": self._each(value, path)}
            case "items" | "additionalProperties", _:
                yield {keyword: self._schema(value, path)}
            case "additionalItems", _:
                if isinstance(schema.get("items"), list):
                    yield {"items": self._schema(value, path)}
            case "unevaluatedItems" | "unevaluatedProperties", _:
                yield from self._unevaluated(keyword, value, schema, path)
            case "pattern" | "format", str():
                yield from self._pattern(value) if keyword == "pattern" else _format(value)
            case "uniqueItems", _:
                yield from self._unique(schema) if value and schema.get("maxItems") not in (0, 1) else ()
            case "propertyNames", _:
                yield from self._property_names(value)
            case "dependencies" | "dependentRequired" | "dependentSchemas", dict():
                for key, then in value.items():
                    present = (
                        {"required": _keys(then)}
                        if isinstance(then, list)
                        else self._schema(then, pointer(path, key))
                    )
                    yield {"anyOf": [{"properties": {key: False}}, present]}
            case "not", _:
                yield from self._negation(value)
            case "if", _:
                yield from self._conditional(schema, path.removesuffix("/if"))
            case "contains" | "$dynamicRef" | "$recursiveRef", _:
                if keyword != "contains" or schema.get("minContains") != 0 or "maxContains" in schema:
                    raise ValueError("can't be enforced")
            case "minProperties", int() if value > len(listed(schema, "required")) + 1:
                raise ValueError("can ask for only one key beyond the required ones, as keys may repeat")
            case _ if keyword in _STRUCTURED:
                raise ValueError("has a value of the wrong type")
            case _:
                yield {keyword: _exact(keyword, value)}

    def _each(self, schemas: list[Any], path: str) -> list[Any]:
        return [self._schema(each, pointer(path, index)) for index, each in enumerate(schemas)]

    def _branch(self, branch: Any, path: str, more: list[Schema]) -> Any:
        """What is added to a reference goes into a copy of its target, since it may be circular."""
        if (
            isinstance(branch, dict)
            and "$ref" in branch
            and not restricts(dict.fromkeys(branch.keys() - {"$ref"}))
        ):
            return self._reference(branch["$ref"], more)
        return _with(self._schema(branch, path), more)

    def _reference(self, reference: Any, more: list[Schema]) -> Schema:
        try:
            target, path = self._inspector.resolve(reference)
        except LookupError:
            raise ValueError(f"refers to {str(reference)[:200]!r}, which isn't in the schema") from None
        if (key := f"{path} {more}") not in self._names:
            # llguidance's own refusals quote the name.
            self._names[key] = f"{len(self._names)}{re.sub(r'[^A-Za-z0-9_]+', '.', path[-80:])}"
            self._targets.append((self._names[key], target, path, more))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _pattern(self, pattern: str) -> list[Schema]:
        if not looks_around(pattern):
            return [{"pattern": pattern}]
        return [{"pattern": f"^(?:{each})$"} for each in whole_string_regexes(pattern, self._deadline)]

    def _unevaluated(self, keyword: str, value: Any, schema: Schema, path: str) -> Iterator[Schema]:
        plain = "items" if keyword == "unevaluatedItems" else "additionalProperties"
        if restricts(value) and (plain not in schema or isinstance(schema[plain], list)):
            if _APPLICATORS & schema.keys() or "additionalItems" in schema:
                raise ValueError("can't be enforced beside keywords that apply other schemas")
            yield {plain: self._schema(value, path)}

    def _unique(self, schema: Schema) -> Iterator[Schema]:
        """A few possible items can come in their own order, each there or not."""
        items = schema.get("items")
        values = (
            [False, True] if self._inspector.types(items) == {"boolean"} else self._inspector.values(items)
        )
        if values is None or len(values) > _MAX_UNIQUE_VALUES or "prefixItems" in schema:
            raise ValueError(
                f"can be enforced only on items that are one of at most {_MAX_UNIQUE_VALUES} values"
            )
        distinct = [{"const": value} for at, value in enumerate(values) if value not in values[:at]]
        subsets = (
            each for size in range(len(distinct) + 1) for each in itertools.combinations(distinct, size)
        )
        yield {
            "anyOf": [
                {"prefixItems": list(each), "minItems": len(each), "maxItems": len(each)} for each in subsets
            ]
        }

    def _property_names(self, names: Any) -> Iterator[Schema]:
        parts = self._inspector.parts(names)
        used = {word for part in parts for word in part if restricts({word: None})} - {
            "$ref",
            "allOf",
            "type",
        }
        if "string" not in self._inspector.types(names):
            yield {"maxProperties": 0}
        elif used & {"enum", "const"} and len(used) == 1:
            keys = [key for key in self._inspector.values(names) or () if isinstance(key, str)]
            for part in parts:
                if (own := self._inspector.values(part)) is not None:
                    keys = self._inspector.without(keys, self._inspector.without(keys, own))
            yield {"properties": dict.fromkeys(keys, True), "additionalProperties": False}
        elif used <= {"pattern", "format", "minLength", "maxLength"}:
            patterns = [each for part in parts for each in _key_patterns(part)]
            if len(patterns) > 1 or any(map(looks_around, patterns)):
                raise ValueError(
                    "can have one pattern with no look-around, a format, or bounds on the length"
                )
            for pattern in patterns:
                yield {"patternProperties": {pattern: True}, "additionalProperties": False}
        else:
            raise ValueError("can list the keys, or give them a pattern, a format or a length")

    def _negation(self, schema: Any) -> Iterator[Schema]:
        if schema is not False:
            yield {"anyOf": self._failing(schema)} if restricts(schema) else {"allOf": [False]}

    def _failing(self, schema: Any) -> list[Any]:
        """The ways in which a value can fail the schema."""
        if not isinstance(schema, dict):
            return [not schema]
        ways: list[Any] = []
        for keyword, value in schema.items():
            if keyword == "required" and isinstance(value, list):
                ways += [{"type": "object", "properties": {key: False}} for key in _keys(value)]
            elif keyword == "type":
                types = own_types(schema)
                others = TYPES - types - ({"number"} if "integer" in types else set())
                ways += [{"type": sorted(others)}] * bool(others)
            elif restricts({keyword: value}):
                raise ValueError(
                    f"can be enforced only if it holds just `type` and `required`, and it has {keyword}"
                )
        return ways or [False]

    def _conditional(self, schema: Schema, path: str) -> Iterator[Schema]:
        """The condition is mostly on a key whose values are listed, so its opposite can be said too."""
        then, otherwise = (
            self._schema(schema.get(name, True), pointer(path, name)) for name in ("then", "else")
        )
        if not restricts(then) and not restricts(otherwise):
            return
        condition, failing = schema["if"], []
        tested = mapped(condition, "properties") if isinstance(condition, dict) else {}
        for key, test in tested.items():
            passing = self._inspector.values(test)
            is_flag = self._inspector.types(schema, key) == {"boolean"}
            possible = [False, True] if is_flag else self._inspector.values(schema, key)
            if passing is None or possible is None:
                raise ValueError(f"can test only keys whose values are listed, and {key!r} isn't one")
            if others := self._inspector.without(possible, passing):
                failing.append({"type": "object", "required": [key], "properties": {key: {"enum": others}}})
        failing += self._failing(
            {k: v for k, v in condition.items() if k != "properties"} if tested else condition
        )
        holds = self._schema(condition, pointer(path, "if"))
        yield {"anyOf": [{"allOf": [holds, then]}, {"allOf": [{"anyOf": failing}, otherwise]}]}


def _keys(value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(key, str) for key in value):
        raise ValueError("must list the required keys as strings")
    return value


def _with(schema: Any, more: list[Schema]) -> Any:
    return {"allOf": [schema, *more]} if more else schema


def _format(name: str) -> Iterator[Schema]:
    if name in string_formats.BUILT_IN:
        yield {"format": name}
    if name in string_formats.TOO_LOOSE:
        yield {"pattern": f"^(?:{string_formats.BUILT_IN[name]})$"}
    elif name in string_formats.OTHERS:
        yield {"pattern": f"^(?:{string_formats.OTHERS[name]})$"}
    elif name in string_formats.IRREGULAR:
        raise ValueError(f"is {name!r}, which can't be enforced")


def _key_patterns(schema: Schema) -> Iterator[str]:
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if least or most != "":
        yield rf"^[\s\S]{{{least},{most}}}$"
    if "pattern" in schema:
        yield str(schema["pattern"])
    if (name := str(schema.get("format"))) in string_formats.IRREGULAR:
        raise ValueError(f"has the format {name!r}, which can't be enforced")
    # As zod writes it, the pattern spells out the format.
    if "pattern" not in schema and (regex := (string_formats.BUILT_IN | string_formats.OTHERS).get(name)):
        yield f"^(?:{regex})$"


def _exact(keyword: str, value: Any) -> Any:
    sign = _SIGN_OF_BOUND.get(keyword, 0)
    # Such as the range of a 64-bit integer.
    if isinstance(value, int | float) and value * sign > _EXACT:
        return _EXACT * sign
    if (sign or keyword in ("const", "enum", "multipleOf")) and _has_inexact_number(value):
        raise ValueError("holds a number beyond 2^53, which can't be matched exactly")
    return value


def _has_inexact_number(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_inexact_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _EXACT


def _keep_out_exclusive_bounds(schema: Schema) -> None:
    for exclusive, inclusive in _INCLUSIVE.items() if schema.get("type") != "integer" else ():
        # Draft 4 and OpenAPI 3.0 mark an inclusive keyword as exclusive.
        bound = schema.get(inclusive if schema.get(exclusive) is True else exclusive)
        sign = _SIGN_OF_BOUND[exclusive]
        # llguidance lets 0 through in (0, 0.5), and 1 in (1, 1.5). On the far side, a step would lose 0.9.
        if isinstance(bound, int | float) and not isinstance(bound, bool) and bound * sign <= 0:
            schema[exclusive] = -sign * float(_DIGITS.next_plus(decimal.Decimal(repr(abs(bound)))))
