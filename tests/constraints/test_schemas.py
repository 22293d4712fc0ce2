"""Schemas as libraries and people write them are enforced, or refused with a path."""

import decimal
import enum
import itertools
import json
import random
import re
import time
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from tests.support import schemas
from tests.support import text_models as tm
from tokenloom_frontend.text.schemas.patterns import whole_string_regexes

SHORT = Annotated[str, pydantic.Field(max_length=4)]
SMALL = Annotated[int, pydantic.Field(ge=0, le=9)]


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    lives: SMALL = 9


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


class Pack(pydantic.BaseModel, extra="forbid"):
    kind: Literal["pack"] = "pack"
    leader: Annotated["Dog | Pack", pydantic.Field(discriminator="kind")]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


TYPES = {
    "discriminated union": Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    "recursive union": Pack,
    "enum keys": dict[Colour, SMALL],
    "short keys": dict[SHORT, SMALL],
    "uuid keys": dict[uuid.UUID, bool],
    "set of a few": set[Colour],
    "uuid4": pydantic.UUID4,
    "network": pydantic.IPvAnyNetwork,
    "url": pydantic.AnyUrl,
    "path": Path,
    "secret": pydantic.SecretStr,
}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,1}0*$)"
EMAIL = r"^(?!\.)(?!.*\.\.)([a-z0-9_.]*)[a-z0-9_]@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$"
FLAGS = {"type": "object", "properties": dict.fromkeys("abc", schemas.BOOLEAN), "additionalProperties": False}
# With a value that must stay possible.
WRITTEN = {
    "email": ({"type": "string", "format": "email", "pattern": EMAIL}, "a.b@c.de"),
    "notes": (
        {"type": "integer", "format": "int32", "deprecated": True, "x-unit": {"not": 1}, "uniqueItems": True}
        | {"$defs": {"unused": {"contains": {}}}, "if": {"minimum": 1}, "contentEncoding": "base64"},
        7,
    ),
    "no restriction": (FLAGS | {"propertyNames": {"type": "string"}, "dependencies": {}}, {"b": True}),
    "other places": ({"$ref": "#/components/a~1b", "components": {"a/b": {"const": 1}}}, 1),
    "old tuple": ({"type": "array", "items": [schemas.BOOLEAN], "additionalItems": False}, [True]),
    "one key of two": (FLAGS | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": True, "c": True}),
    "lists": ({"oneOf": [schemas.array({"const": 1}), schemas.array(schemas.BOOLEAN)]}, [1]),
    "ranges": ({"type": "integer", "oneOf": [{"maximum": 0}, {"exclusiveMinimum": 0}]}, 0),
    "dependent": (FLAGS | {"dependentRequired": {"a": ["c"]}}, {"a": True, "c": False}),
    "not both": (FLAGS | {"not": {"required": ["a", "b"]}}, {"a": True}),
    "conditional": (
        FLAGS | {"if": {"properties": {"a": {"const": True}}}, "then": {"required": ["b"]}},
        {"a": False},
    ),
    "unevaluated": (
        {"type": "object", "properties": {"a": schemas.BOOLEAN}, "unevaluatedProperties": False},
        {},
    ),
}


def answers(text, start, count=10):
    chance, closers = random.Random(0), tm.byte_ids(text, b'"}]')
    return [text.decode(tm.wander(start.fork(), [2], chance, closers), True) for _ in range(count)]


@pytest.mark.parametrize("name", TYPES)
def test_what_is_written_for_a_pydantic_type_is_valid_for_it(text, constrain, name):
    adapter = pydantic.TypeAdapter(TYPES[name])
    written = answers(text, constrain(json_schema=json.dumps(schema := adapter.json_schema())))
    assert len(set(written)) > 1
    for answer in written:
        schemas.check(answer, schema)
        if name != "url":
            adapter.validate_json(answer)


def test_a_decimal_is_a_decimal(text, constrain):
    start = constrain(json_schema=json.dumps({"type": "string", "pattern": DECIMAL}))
    assert tm.can_write(text, start, '"-12.5"') and not tm.can_write(text, start, '"."')
    assert all(abs(decimal.Decimal(json.loads(answer))) < 100 for answer in answers(text, start, 30))


@pytest.mark.parametrize("name", WRITTEN)
def test_a_schema_is_enforced_and_keeps_its_values(text, constrain, name):
    schema, value = WRITTEN[name]
    start = constrain(json_schema=json.dumps(schema))
    assert tm.can_write(text, start, json.dumps(value))
    for answer in answers(text, start, 20):
        schemas.check(answer, schema if name != "old tuple" else {"items": schemas.BOOLEAN, "maxItems": 1})


@pytest.mark.parametrize(
    ("pattern", "letters"),
    [
        (DECIMAL + "$", "-.01"),
        (r"^(?!\.)(?!.*\.\.)[a.]*a@a$", "a.@"),
        (r"^(?=.*\d)(?=.*[a-z])", "a1-"),
        (r"a(?!b)", "ab"),
        (r"^P(?:1W|(?!.*W)(?=1|T1)(1D)?(T(?=1)(1H)?)?)$", "P1WDTH"),
        (r"^(?=[^b]{1,3}$)(?<x>\p{Lu}|a)+$", "abÉ"),
    ],
    ids=range(6),
)
def test_a_pattern_that_looks_ahead_keeps_its_language(pattern, letters):
    regexes = [re.compile(each) for each in whole_string_regexes(pattern, time.thread_time() + 10)]
    original = re.compile(pattern.replace(r"\p{Lu}", "É").replace("(?<x", "(?P<x"))
    for word in ("".join(each) for size in range(6) for each in itertools.product(letters, repeat=size)):
        assert all(regex.fullmatch(word) for regex in regexes) == bool(original.search(word)), word


@pytest.mark.parametrize(
    ("inner", "keyword"),
    [
        (pydantic.TypeAdapter(set[int]).json_schema(), "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"pattern": "(?<=a)b"}, "pattern"),
        ({"pattern": "^(?!.*a.{30}$)"}, "pattern is too costly"),
        ({"format": "regex"}, "format"),
        ({"not": {"const": 1}}, "not"),
        ({"contains": {"const": 1}}, "contains"),
        ({"$ref": "#/nowhere"}, "$ref"),
        ({"propertyNames": {"format": "regex"}}, "propertyNames"),
    ],
    ids=range(9),
)
def test_what_cannot_be_enforced_is_refused_with_its_path(text, monkeypatch, inner, keyword):
    monkeypatch.setattr("tokenloom_frontend.text.schemas.enforceable.MAX_CONVERSION_SECONDS", 0.2)
    schema = {"items": {"$ref": "#/$defs/row"}, "$defs": {"row": {"properties": {"a/b": inner}}}}
    message = tm.refusal("BAD_CONSTRAINT", tm.prepare, text, constraint={"json_schema": json.dumps(schema)})
    assert f"#/$defs/row/properties/a~1b/{keyword}" in message


def test_unions_that_lead_to_the_same_values_do_not_multiply_them(text, constrain):
    levels = {f"d{at}": {"anyOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 2} for at in range(4)}
    schema = schemas.array({"$ref": "#/$defs/d0"}, uniqueItems=True)
    start = constrain(json_schema=json.dumps(schema | {"$defs": levels | {"d4": {"const": "a"}}}))
    assert tm.can_write(text, start, '["a"]') and not tm.can_write(text, start, '["a", "a"]')


def test_comparing_long_lists_of_values_stops_at_the_time_limit(text, monkeypatch):
    monkeypatch.setattr("tokenloom_frontend.text.schemas.enforceable.MAX_CONVERSION_SECONDS", 0.05)
    lists = [{"enum": list(range(start, start + 20_000))} for start in (0, 20_000)]
    schema = {"if": {"properties": {"a": lists[0]}}, "then": False, "properties": {"a": lists[1]}}
    message = tm.refusal("BAD_CONSTRAINT", tm.prepare, text, constraint={"json_schema": json.dumps(schema)})
    assert "#/if is too costly" in message


@pytest.mark.parametrize(
    ("schema", "inside", "outside"),
    [
        ({"type": "string", "format": "json-pointer", "pattern": "a$"}, '"/a"', '"a"'),
        ({"propertyNames": {"allOf": [{"enum": ["a", "b"]}, {"enum": ["b", "c"]}]}}, '{"b": 1}', '{"a": 1}'),
    ],
    ids=["a format and a pattern", "two lists of keys"],
)
def test_keywords_that_overlap_all_hold(text, constrain, schema, inside, outside):
    start = constrain(json_schema=json.dumps(schema))
    assert tm.can_write(text, start, inside) and not tm.can_write(text, start, outside)


def test_a_keyword_of_draft_3_is_refused_only_in_that_draft(text, constrain):
    schema = {"type": "integer", "divisibleBy": 2}
    assert tm.can_write(text, constrain(json_schema=json.dumps(schema)), "3")
    old = json.dumps(schema | {"$schema": "http://json-schema.org/draft-03/schema#"})
    assert "#/divisibleBy" in tm.refusal("BAD_CONSTRAINT", tm.prepare, text, constraint={"json_schema": old})
