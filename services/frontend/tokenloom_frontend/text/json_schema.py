"""Narrows or refuses those JSON Schemas that llguidance would accept, and then not keep to."""

import decimal
from typing import Any

# llguidance holds numbers as doubles.
_EXACT = 2**53 - 1
_SIGN_OF_BOUND = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("default", "examples")
_INCLUSIVE = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
# As many digits as a double always keeps, and no step smaller than 1e-30.
_DIGITS = decimal.Context(prec=15, Emin=-16)

# llguidance's formats have a year 0, a February 29 in every year, and a second 60 in every minute.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"({_YEAR}-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))|(\d\d{_FOURS}|{_FOURS}00)-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_FORMAT_PATTERNS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}


def enforceable(schema: Any) -> Any:
    """A schema whose every value fits the given one. Raises ValueError."""
    if isinstance(schema, list):
        return [enforceable(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    least, required = schema.get("minProperties"), schema.get("required")
    if isinstance(least, int) and least > (len(required) if isinstance(required, list) else 0) + 1:
        raise ValueError(
            "minProperties can ask for only one key beyond the required ones, as keys may repeat"
        )
    narrowed = {keyword: _enforceable_value(keyword, value) for keyword, value in schema.items()}
    for exclusive, inclusive in _INCLUSIVE.items() if schema.get("type") != "integer" else ():
        # Draft 4 and OpenAPI 3.0 mark an inclusive keyword as exclusive.
        bound = narrowed.get(inclusive if narrowed.get(exclusive) is True else exclusive)
        sign = _SIGN_OF_BOUND[exclusive]
        # llguidance lets 0 through in (0, 0.5), and 1 in (1, 1.5). On the far side, a step would lose 0.9.
        if isinstance(bound, int | float) and not isinstance(bound, bool) and bound * sign <= 0:
            narrowed[exclusive] = -sign * float(_DIGITS.next_plus(decimal.Decimal(repr(abs(bound)))))
    pattern, others = _FORMAT_PATTERNS.get(str(schema.get("format"))), narrowed.get("allOf", [])
    if pattern and isinstance(others, list):
        narrowed["allOf"] = [*others, {"pattern": pattern}]
    return narrowed


def _enforceable_value(keyword: str, value: Any) -> Any:
    if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
        return {name: enforceable(item) for name, item in value.items()}
    if keyword in _SIGN_OF_BOUND or keyword in ("const", "enum", "multipleOf"):
        sign = _SIGN_OF_BOUND.get(keyword, 0)
        # Such as the range of a 64-bit integer.
        if isinstance(value, int | float) and value * sign > _EXACT:
            return _EXACT * sign
        if _has_inexact_number(value):
            raise ValueError(f"{keyword} holds a number beyond 2^53, which can't be matched exactly")
        return value
    return value if keyword in _ANNOTATIONS else enforceable(value)


def _has_inexact_number(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_inexact_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _EXACT
