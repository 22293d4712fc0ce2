"""Answers questions about a JSON Schema, however malformed. Where in doubt, an answer allows more."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from tokenloom_frontend.text.schemas.regex_terms import TooCostlyError

TYPES = frozenset(["string", "number", "integer", "boolean", "null", "object", "array"])
_TYPE_OF_CLASS = {
    str: "string",
    float: "number",
    int: "integer",
    bool: "boolean",
    dict: "object",
    list: "array",
}
_MAX_DEPTH = 32

Schema = dict[str, Any]


def type_of(value: Any) -> str:
    return _TYPE_OF_CLASS.get(type(value), "null")


def listed(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def mapped(schema: Schema, keyword: str) -> Schema:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def own_types(schema: Schema) -> frozenset[str]:
    """By `type` alone. An integer is a number too."""
    named = listed(schema, "type") or [schema.get("type")]
    types = frozenset(name for name in named if isinstance(name, str)) & TYPES or TYPES
    return types | {"integer"} if "number" in types else types


def pointer(path: str, *steps: object) -> str:
    return "/".join([path, *(str(step).replace("~", "~0").replace("/", "~1") for step in steps)])


# Is told of each piece of work, in steps, and raises TooCostlyError when there has been too much.
Budget = Callable[[int], None]


def time_budget(deadline: float) -> Budget:
    """The deadline is in the thread's CPU time."""

    def spend(_: int) -> None:
        if time.thread_time() > deadline:
            raise TooCostlyError

    return spend


def step_budget(left: int) -> Budget:
    """For an answer that mustn't depend on the machine's speed."""

    def spend(steps: int) -> None:
        nonlocal left
        if (left := left - steps) < 0:
            raise TooCostlyError

    return spend


class Inspector:
    def __init__(self, root: Any, budget: Budget) -> None:
        """References let a small schema stand for a vast one, so every question has a budget."""
        self._root, self._spend = root, budget
        # By id, with the schema so that the id stays its own.
        self._types: dict[tuple[int, str | None], tuple[Any, frozenset[str]]] = {}
        self._values: dict[tuple[int, str | None], tuple[Any, list[Any] | None]] = {}

    def resolve(self, reference: Any) -> tuple[Any, str]:
        """The target of a `$ref`, and its path. Raises LookupError."""
        document, _, fragment = str(reference).partition("#")
        if fragment[:1] not in ("", "/"):
            return self._by_id[f"#{fragment}"]
        target, path = self._by_id[self._absolute(document)] if document else (self._root, "#")
        for step in unquote(fragment).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if not isinstance(target, dict) and not (isinstance(target, list) and key.isdecimal()):
                raise LookupError
            target, path = target[key] if isinstance(target, dict) else target[int(key)], pointer(path, key)
        return target, path

    def parts(self, schema: Any) -> list[Schema]:
        """The schemas that all hold: itself, and those that `$ref` and `allOf` lead to."""
        found: dict[int, Schema] = {}
        waiting = [schema]
        while waiting and len(found) < _MAX_DEPTH**2:
            self._spend(1)
            if isinstance(part := waiting.pop(), dict) and id(part) not in found:
                found[id(part)] = part
                self._spend(sum(len(listed(part, word)) for word in ("allOf", "anyOf", "oneOf", "enum")))
                waiting += reversed(listed(part, "allOf"))
                with contextlib.suppress(LookupError):
                    waiting.append(self.resolve(part["$ref"])[0])
            elif part is False:
                return [{"enum": []}]
        return list(found.values())

    def types(self, schema: Any, key: str | None = None, depth: int = 0) -> frozenset[str]:
        """Those that a value may have, or with `key`, that its property may."""
        self._spend(1)
        if (id(schema), key) not in self._types and depth < _MAX_DEPTH:
            self._types[id(schema), key] = schema, TYPES
            types = TYPES
            for part in self.parts(schema):
                if key is not None:
                    types &= self.types(property_schema(part, key), None, depth + 1)
                else:
                    types &= own_types(part) & _types_of(_own_values(part))
                for branches in _unions(part):
                    types &= frozenset().union(*(self.types(each, key, depth + 1) for each in branches))
            self._types[id(schema), key] = schema, types
        return self._types.get((id(schema), key), (None, TYPES))[1]

    def values(self, schema: Any, key: str | None = None, depth: int = 0) -> list[Any] | None:
        """A list with every allowed value, or with `key` its property's. None if they aren't listed."""
        self._spend(1)
        if (id(schema), key) not in self._values and depth < _MAX_DEPTH:
            self._values[id(schema), key] = schema, None
            lists = []
            for part in self.parts(schema):
                inner = key is not None
                lists.append(
                    self.values(property_schema(part, key or ""), None, depth + 1)
                    if inner
                    else _own_values(part)
                )
                for branches in _unions(part):
                    lists.append(self._values_of_any(branches, key, depth + 1))
            self._values[id(schema), key] = (
                schema,
                min((each for each in lists if each is not None), key=len, default=None),
            )
        return self._values.get((id(schema), key), (None, None))[1]

    def without(self, values: list[Any], others: list[Any]) -> list[Any]:
        kept = []
        for value in values:
            self._spend(len(others))
            if value not in others:
                kept.append(value)
        return kept

    def required(self, schema: Any) -> list[str]:
        return [
            key for part in self.parts(schema) for key in listed(part, "required") if isinstance(key, str)
        ]

    def keys(self, schema: Any, depth: int = 0) -> list[str]:
        """Those that it lists as properties. For a union, those of its first branch."""
        parts = self.parts(schema)
        first_branches = [branches[0] for part in parts for branches in _unions(part)][: depth < _MAX_DEPTH]
        own = [key for part in parts for key in mapped(part, "properties")]
        return own + [key for branch in first_branches for key in self.keys(branch, depth + 1)]

    def _values_of_any(self, branches: list[Any], key: str | None, depth: int) -> list[Any] | None:
        # Branches may lead to the same value, which would otherwise multiply at each level.
        by_id: dict[int, Any] = {}
        for branch in branches:
            if (values := self.values(branch, key, depth)) is None:
                return None
            by_id |= {id(value): value for value in values}
        return list(by_id.values())

    def _absolute(self, name: str) -> str:
        base = self._root.get("$id") or self._root.get("id") if isinstance(self._root, dict) else ""
        try:
            return urljoin(base if isinstance(base, str) else "", name).rstrip("#")
        except ValueError:
            return name

    @cached_property
    def _by_id(self) -> dict[str, tuple[Any, str]]:
        found: dict[str, tuple[Any, str]] = {}
        for schema, path in _objects(self._root, "#"):
            self._spend(1)
            if isinstance(name := schema.get("$id", schema.get("id")), str):
                found.setdefault(name if name.startswith("#") else self._absolute(name), (schema, path))
            if isinstance(name := schema.get("$anchor"), str):
                found.setdefault(f"#{name}", (schema, path))
        return found


def property_schema(schema: Schema, key: str) -> Any:
    if key in (properties := mapped(schema, "properties")):
        return properties[key]
    return True if "patternProperties" in schema else schema.get("additionalProperties", True)


def _own_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return values if isinstance(values := schema.get("enum"), list) else None


def _types_of(values: list[Any] | None) -> frozenset[str]:
    if values is None:
        return TYPES
    types = frozenset(map(type_of, values))
    return types | {"integer"} if "number" in types else types


def _unions(schema: Schema) -> list[list[Any]]:
    return [branches for keyword in ("anyOf", "oneOf") if (branches := listed(schema, keyword))]


def _objects(value: Any, path: str) -> Iterator[tuple[Schema, str]]:
    if isinstance(value, dict):
        yield value, path
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _objects(item, pointer(path, step))
