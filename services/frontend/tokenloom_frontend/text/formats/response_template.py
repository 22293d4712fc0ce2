"""Reads a format from the `response_template` of a tokenizer's config, which transformers defines.

It describes markers by regexes. Those that are fixed text around named groups are understood, and a field
with any other is left to the chat template.
"""

import contextlib
import re
from typing import Any

from tokenloom_frontend.text.formats import known
from tokenloom_frontend.text.formats.description import (
    KEY,
    NAME,
    CallFormat,
    OutputFormat,
    Pairs,
    ReasoningFormat,
)

_VALUE = "\0"
_GROUPS = {"name": NAME, "key": KEY, "value": _VALUE}
_PIECE = re.compile(
    r"\(\?P<(?P<group>\w+)>(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])*\)|(?P<space>\\[sn][*+?]?)"
    r"|\\(?P<sign>\W)|(?P<plain>[^\\()\[\]{}*+?|.^$])|(?P<other>.)",
    re.DOTALL,
)
_UNREADABLE = (AttributeError, KeyError, IndexError, TypeError, ValueError)


def declared_format(template: Any) -> OutputFormat:
    reasoning, calls = None, tuple[CallFormat, ...]()
    for name in ("thinking", "reasoning", "reasoning_content"):
        with contextlib.suppress(*_UNREADABLE):
            opening, closing = (_marker(template["fields"][name], side).strip() for side in ("open", "close"))
            reasoning = ReasoningFormat(opening, closing) if opening and closing else reasoning
    with contextlib.suppress(*_UNREADABLE):
        calls = (_call_format(template["fields"]["tool_calls"]),)
    return OutputFormat(calls, reasoning=reasoning)


def _call_format(field: dict[str, Any]) -> CallFormat:
    opening, named, head = _marker(field, "open").lstrip().partition(NAME)
    closing, options = _marker(field, "close").rstrip(), field.get("content_args", {})
    between = closing + opening
    match field["content"], bool(named):
        case "python-call-list", False:
            return known.as_python(opening, closing)
        case "json", False:
            keys = _key_of(field, "name"), _key_of(field, "arguments")
            if field.get("repeats"):
                return known.as_object(opening, between, closing, keys)
            return known.as_object(opening + "[", ", ", "]" + closing, keys)
        case "json", True if options.get("string_delims"):
            pairs = Pairs("", ",", ":", quote=options["string_delims"][0][0])
            return CallFormat(opening, head + "{", "}" + between, "}" + closing, pairs)
        case "json", True:
            return CallFormat(opening, head, between, closing)
        case "xml-inline", True:
            before_key, rest = _fixed_text(options["tag_pattern"]).split(KEY)
            return CallFormat(
                opening, head, between, closing, Pairs(before_key, before_key, *_around_value(rest))
            )
    raise ValueError


def _around_value(text: str) -> tuple[str, str]:
    before, after = text.split(_VALUE)
    if not after.strip():
        raise ValueError
    return before, after


def _key_of(field: dict[str, Any], part: str) -> str:
    function = (field.get("transform") or {}).get("function")
    found = isinstance(function, dict) and re.fullmatch(r"\{(?:content\.)?(\w+)\}", function[part])
    return found[1] if found else part


def _marker(field: dict[str, Any], side: str) -> str:
    if side not in field:
        return _fixed_text(field[f"{side}_pattern"])
    return str(field[side][0] if isinstance(field[side], list) else field[side])


def _fixed_text(pattern: str) -> str:
    def read(piece: re.Match[str]) -> str:
        if piece["other"]:
            raise ValueError
        return _GROUPS[piece["group"]] if piece["group"] else piece["sign"] or piece["plain"] or "\n"

    return _PIECE.sub(read, pattern)
