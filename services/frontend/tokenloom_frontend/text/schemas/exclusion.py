"""Makes the branches of a `oneOf` exclude each other, so that it can be enforced as an `anyOf`."""

import itertools
from typing import Any

from tokenloom_frontend.text.schemas.inspection import Inspector, Schema


def exclusive_additions(
    branches: list[Any], types: frozenset[str], inspector: Inspector
) -> list[list[Schema]]:
    """For each branch, what its values must also fit so as to fit no other. Raises ValueError."""
    additions: list[list[Schema]] = [[] for _ in branches]
    for (at, branch), (other_at, other) in itertools.permutations(enumerate(branches), 2):
        addition = _excluding(branch, other, types, inspector)
        if addition is None:
            raise ValueError(f"has branches {at} and {other_at}, which one value could both fit: use anyOf")
        if addition and addition not in additions[at]:
            additions[at].append(addition)
    return additions


def _excluding(branch: Any, other: Any, types: frozenset[str], inspector: Inspector) -> Schema | None:
    shared = types & inspector.types(branch) & inspector.types(other)
    if not shared or _differ(branch, other, None, inspector):
        return {}
    if shared <= {"integer", "number"} and _apart(inspector.parts(branch), inspector.parts(other)):
        return {}
    if shared == {"array"}:
        mine, theirs = (_items_of(inspector.parts(each)) for each in (branch, other))
        return {"minItems": 1} if _never_alike(mine, theirs, None, inspector) else None
    # Keywords about keys say nothing of other values, so a branch with no type is taken to mean an object.
    only_objects = {"type": "object"} if shared != {"object"} else {}
    if "object" not in shared:
        return None
    required, listed = inspector.required(branch), inspector.keys(branch)
    # A discriminator with a default isn't required, though no value can do without it.
    for key in dict.fromkeys(required + listed):
        allowed_in_both = inspector.types(branch, key) and inspector.types(other, key)
        if _never_alike(branch, other, key, inspector) and (key in required or allowed_in_both):
            return only_objects | ({} if key in required else {"required": [key]})
    # Leave out a key that only the other branch knows, and needs.
    for key in inspector.required(other):
        if key not in required and (key not in listed or not inspector.types(branch, key)):
            return only_objects | {"properties": {key: False}}
    return None


def _items_of(parts: list[Schema]) -> Schema:
    plain = [part for part in parts if "prefixItems" not in part and isinstance(part.get("items"), dict)]
    return {"allOf": [part["items"] for part in plain]}


def _never_alike(schema: Any, other: Any, key: str | None, inspector: Inspector) -> bool:
    shared = inspector.types(schema, key) & inspector.types(other, key)
    return not shared or _differ(schema, other, key, inspector)


def _differ(schema: Any, other: Any, key: str | None, inspector: Inspector) -> bool:
    values, others = inspector.values(schema, key), inspector.values(other, key)
    return values is not None and others is not None and len(inspector.without(values, others)) == len(values)


def _apart(parts: list[Schema], others: list[Schema]) -> bool:
    """Whether two ranges of numbers have none in common."""

    def bounds(inclusive: str, exclusive: str) -> list[tuple[float, bool]]:
        found = [
            (part.get(name), name == exclusive) for part in parts + others for name in (inclusive, exclusive)
        ]
        return [
            (bound, is_open)
            for bound, is_open in found
            if isinstance(bound, int | float) and not isinstance(bound, bool)
        ]

    pairs = itertools.product(bounds("minimum", "exclusiveMinimum"), bounds("maximum", "exclusiveMaximum"))
    return any(
        low > high or (low == high and (low_open or high_open))
        for (low, low_open), (high, high_open) in pairs
    )
