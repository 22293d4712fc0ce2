"""Narrows or refuses those JSON Schemas that llguidance would accept, and then not keep to."""

from typing import Any

# llguidance holds numbers as doubles.
_EXACT = 2**53 - 1
_SIGN_OF_BOUND = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("default", "examples")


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
    return {keyword: _enforceable_value(keyword, value) for keyword, value in schema.items()}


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
