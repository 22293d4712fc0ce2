"""Fields that hold JSON as text."""

import json
import math
from typing import Any

from tokenloom_common.failures import bad_field
from tokenloom_frontend.text.limits import MAX_JSON_DEPTH


def parse_json(text: str) -> Any:
    """Raises ValueError for all that isn't JSON, including what Python's own parser lets through."""
    too_deep = ValueError(f"it is nested more than {MAX_JSON_DEPTH} deep")
    try:
        value = json.loads(text.removeprefix("\ufeff"), parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                item.encode()  # fails on half of a surrogate pair
            elif isinstance(item, list):
                inner += item
            elif isinstance(item, dict):
                inner += [*item, *item.values()]
        if not (level := inner):
            return value
    raise too_deep


def object_field(text: str, field: str) -> dict[str, Any]:
    """An empty field is an empty object."""
    try:
        value = parse_json(text) if text.strip() else {}
    except ValueError as error:
        raise bad_field(field, f"isn't valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise bad_field(field, "must be a JSON object")
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} isn't a finite number")
    return number
