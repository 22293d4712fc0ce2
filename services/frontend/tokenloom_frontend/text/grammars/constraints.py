"""Writes each kind of constraint as a Lark grammar."""

import re
from collections.abc import Mapping

from tokenloom.v1 import inference_pb2
from tokenloom_frontend.text.grammars.gbnf import lark_from_gbnf
from tokenloom_frontend.text.grammars.lark import (
    check_size,
    enforceable_schema,
    json_symbol,
    literal,
    refusal,
    regex_term,
)
from tokenloom_frontend.text.json_fields import parse_json

# The sampler can't honour the last, and the others keep a draft from being rolled back.
_UNSUPPORTED_OPTION = re.compile(r"(?m)^[ \t]*[\w?!-]+[ \t]*\[[^\]\n]*\b(stop|max_tokens|temperature) *=")


def constraint_lark(constraint: inference_pb2.Constraint, tokens: Mapping[str, int]) -> str:
    """Empty for no constraint. GBNF may name `tokens`. Some faults show only when it is compiled."""
    kind = constraint.WhichOneof("kind")
    if kind is None:
        return ""
    field = f"constraint.{kind}"
    check_size(field, constraint.ByteSize())
    if kind == "json_schema":
        try:
            schema = parse_json(constraint.json_schema)
        except ValueError as error:
            raise refusal(field, f"isn't valid JSON: {error}") from None
        return f"start: {json_symbol(enforceable_schema(schema, field))}"
    if kind == "regex":
        # regex_to_lark would drop it.
        if (len(constraint.regex) - len(constraint.regex.rstrip("\\"))) % 2:
            raise refusal(field, "ends in a backslash that escapes nothing")
        return f"start: {regex_term(constraint.regex)}"
    if kind == "one_of":
        if not constraint.one_of.values:
            raise refusal(field, "has no values")
        return f"start: VALUE\nVALUE: {' | '.join(map(literal, constraint.one_of.values))}"
    if kind == "lark":
        lark = _clean(constraint.lark)
        if option := _UNSUPPORTED_OPTION.search(lark):
            raise refusal(field, f"can't give a rule the option {option[1]}")
        if not lark.strip():
            raise refusal(field, "is empty")
        return lark
    try:
        return lark_from_gbnf(_clean(constraint.gbnf), tokens)
    except ValueError as error:
        raise refusal(field, str(error)) from None


def _clean(source: str) -> str:
    return source.removeprefix("\ufeff").replace("\r\n", "\n")
