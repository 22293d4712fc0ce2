"""Writes every kind of constraint, and a forced tool call, as a Lark grammar for llguidance."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import RequestError
from tokenloom_frontend.text.gbnf import lark_from_gbnf
from tokenloom_frontend.text.json_fields import parse_json
from tokenloom_frontend.text.json_schema import enforceable
from tokenloom_frontend.text.limits import MAX_GRAMMAR_BYTES
from tokenloom_frontend.text.tool_formats import ARGUMENTS, NAME, ToolFormat

# The only whitespace is one optional space after a comma or a colon, so a model can't wander in it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise llguidance would pick the tokens of fixed text, and the executor has no tokenizer to do it well.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
# The sampler can't honour the last, and the others keep a draft from being rolled back.
_UNSUPPORTED_OPTION = re.compile(r"(?m)^[ \t]*[\w?!-]+[ \t]*\[[^\]\n]*\b(stop|max_tokens|temperature) *=")


def constraint_grammar(constraint: inference_pb2.Constraint) -> str:
    """Empty for no constraint. The executor finds the faults that only compiling shows."""
    kind = constraint.WhichOneof("kind")
    if kind is None:
        return ""
    field = f"constraint.{kind}"
    _check_size(field, constraint.ByteSize())
    if kind == "json_schema":
        try:
            lark = f"start: {_json_rule(parse_json(constraint.json_schema), field)}"
        except ValueError as error:
            raise _refusal(field, f"isn't valid JSON: {error}") from None
    elif kind == "regex":
        # regex_to_lark would drop it.
        if (len(constraint.regex) - len(constraint.regex.rstrip("\\"))) % 2:
            raise _refusal(field, "ends in a backslash that escapes nothing")
        lark = f"start: /{regex_to_lark(constraint.regex, 'd')}/" if constraint.regex else 'start: ""'
    elif kind == "one_of":
        if not constraint.one_of.values:
            raise _refusal(field, "has no values")
        lark = f"start: VALUE\nVALUE: {' | '.join(map(_literal, constraint.one_of.values))}"
    elif kind == "lark":
        lark = _clean(constraint.lark)
        if option := _UNSUPPORTED_OPTION.search(lark):
            raise _refusal(field, f"can't give a rule the option {option[1]}")
    else:
        try:
            lark = lark_from_gbnf(_clean(constraint.gbnf))
        except ValueError as error:
            raise _refusal(field, str(error)) from None
    return _wrap(lark)


def tool_grammar(
    functions: list[dict[str, Any]], form: ToolFormat, many: bool, special_ids: Mapping[str, int]
) -> str:
    """One call of any of the functions, or with `many`, one or more."""
    field = "prompt.chat.tools"

    def sequence(parts: Iterable[str], values: Mapping[str, str] = {}) -> str:
        symbols = {part: f"<[{special_ids[part]}]>" for part in parts if part in special_ids} | dict(values)
        return " ".join(symbols.get(part) or _literal(part) for part in parts if part)

    rules = []
    for index, function in enumerate(functions):
        schema = {"type": "object"} | function["parameters"]
        if schema == {"type": "object", "properties": {}}:
            schema["additionalProperties"] = False
        # The name and what follows are one lexeme, since one name may be the start of another.
        at = form.layout.index(NAME)
        joins = form.layout[at + 1] not in special_ids
        name = _literal(function["name"] + (form.layout[at + 1] if joins else ""))
        layout = form.layout[: at + 1] + form.layout[at + 1 + joins :]
        rules.append(f"call_{index}: {sequence(layout, {NAME: name, ARGUMENTS: f'arguments_{index}'})}")
        rules.append(f"arguments_{index}: {_json_rule(schema, field)}")
    more = f"({sequence([form.between])} call)*" if many else ""
    rules.append(f"call: {' | '.join(f'call_{index}' for index in range(len(functions)))}")
    rules.append(f"start: {sequence(form.before)} call {more} {sequence(form.after)}")
    lark = "\n".join(rules)
    _check_size(field, len(lark.encode()))
    return _wrap(lark)


def _json_rule(schema: Any, field: str) -> str:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise _refusal(field, "must be a JSON Schema that some value fits")
    if "x-guidance" in schema:
        raise _refusal(field, "can't set x-guidance: use %json in a Lark grammar for that")
    try:
        schema = enforceable(schema)
    except ValueError as error:
        raise _refusal(field, f"isn't supported: {error}") from None
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS}, ensure_ascii=False)}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _clean(source: str) -> str:
    return source.removeprefix("\ufeff").replace("\r\n", "\n")


def _wrap(lark: str) -> str:
    return json.dumps({"grammars": [{"lark_grammar": lark + _OPTIONS}]}, ensure_ascii=False)


def _check_size(field: str, size: int) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise _refusal(field, f"has {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}")


def _refusal(field: str, problem: str) -> RequestError:
    return RequestError("BAD_CONSTRAINT", f"{field} {problem}", field=field)
