"""JSON Schemas that between them use every keyword that constraints support."""

import json

from jsonschema import Draft202012Validator

INTEGER, BOOLEAN = {"type": "integer", "minimum": -99, "maximum": 99}, {"type": "boolean"}
WORD = {"type": "string", "maxLength": 8}


def check(text, schema):
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(
        json.loads(text)
    )


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def array(items, **more):
    return {"type": "array", "items": items, "maxItems": 3, **more}


SCHEMAS = [
    {"type": "null"},
    BOOLEAN,
    INTEGER,
    {"type": "integer"},
    {"type": "number"},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "integer", "exclusiveMinimum": 10, "exclusiveMaximum": 13},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 500},
    {"type": "number", "minimum": -1.5, "maximum": 2.25},
    {"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 3},
    {"type": "string"},
    WORD,
    {"type": "string", "minLength": 3, "maxLength": 3},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    {"type": "string", "pattern": "ab", "maxLength": 6},
    {"type": "string", "pattern": '^["\\\\/é]{1,4}$'},
    *(
        {"type": "string", "format": name}
        for name in ("date", "time", "date-time", "uuid", "ipv4", "duration")
    ),
    {"type": "string", "format": "email", "maxLength": 20},
    {"enum": ["red", "green", "green tea", "中文", "😀"]},
    {"enum": [1, 12, 1.5, None, True, "1", [1], {"a": "b"}]},
    {"const": {"quote": '"', "lines": "a\nb", "tag": "<|im_end|>"}},
    {"type": ["integer", "null", "boolean"], "minimum": 0, "maximum": 9},
    array(INTEGER),
    array(WORD, minItems=2),
    array(array(BOOLEAN)),
    array(record(id=INTEGER)),
    {"type": "array", "maxItems": 0},
    {"type": "array", "prefixItems": [WORD, INTEGER, BOOLEAN], "items": False, "minItems": 3},
    array(BOOLEAN, prefixItems=[{"const": "head"}], minItems=1),
    record(),
    record(name=WORD, age=INTEGER),
    record(outer=record(inner=record(leaf=BOOLEAN))),
    record(tags=array({"enum": ["a", "b"]}), score={"type": "number", "minimum": 0, "maximum": 1}),
    record(**{"with space": BOOLEAN, 'quo"te': BOOLEAN, "clé": BOOLEAN, "": BOOLEAN}),
    record(a=INTEGER, b=WORD, c=BOOLEAN) | {"required": ["b"]},
    record(a=INTEGER, ab=INTEGER, abc=INTEGER) | {"required": []},
    record(type=WORD, properties=BOOLEAN, required=INTEGER),
    record(a=BOOLEAN)
    | {"title": "T", "description": "D", "$schema": "https://json-schema.org/draft/2020-12/schema"},
    {"type": "object", "properties": {"ok": BOOLEAN}, "required": ["ok"]},
    {"type": "object", "additionalProperties": INTEGER, "maxProperties": 2},
    {"type": "object", "patternProperties": {"^x[0-9]$": BOOLEAN}, "additionalProperties": False},
    {"anyOf": [INTEGER, WORD, array(BOOLEAN)]},
    {"anyOf": [record(kind={"const": "dot"}), record(kind={"const": "line"}, length=INTEGER)]},
    {"oneOf": [INTEGER, WORD]},
    {"allOf": [INTEGER, {"minimum": 90}, {"multipleOf": 2}]},
    {"allOf": [record(a=INTEGER), {"properties": {"a": {"maximum": -90}}}]},
    record(note={"anyOf": [WORD, {"type": "null"}], "default": None}),
    record(home={"$ref": "#/$defs/place"}, work={"$ref": "#/$defs/place"})
    | {"$defs": {"place": record(x=INTEGER)}},
    record(old={"$ref": "#/definitions/flag"}) | {"definitions": {"flag": BOOLEAN}},
    record(value=BOOLEAN, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    record(children=array({"$ref": "#"}, maxItems=1)),
    {},
]
