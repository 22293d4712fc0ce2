"""How each page and embedding of a session was made.

A value never changes, and refers to those that it was made from. So a fork is one more reference, and what
no handle leads to any more, such as a lost beam or a rolled-back answer, drops out of the log by itself.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from tokenloom.v1 import session_pb2

PAGE, EMBEDDING = session_pb2.RESOURCE_KIND_KV_PAGE, session_pb2.RESOURCE_KIND_EMBEDDING
# About what a value takes, without its lists.
VALUE_BYTES = 256


@dataclass(eq=False, slots=True)
class Value:
    # Higher than that of any value that it was made from.
    serial: int = field(default_factory=count().__next__, init=False)

    @property
    def inputs(self) -> Sequence["Value"]:
        return ()

    @property
    def size(self) -> int:
        return VALUE_BYTES


@dataclass(eq=False, slots=True)
class Blank(Value):
    """Allocated, and never written."""

    kind: session_pb2.ResourceKind


@dataclass(eq=False, slots=True)
class Vector(Value):
    """An embedding that the client wrote, as a serialized FloatVector."""

    data: bytes

    @property
    def size(self) -> int:
        return VALUE_BYTES + len(self.data)


@dataclass(eq=False, slots=True)
class Prefix(Value):
    """A list of full pages. Each links to the one before, so that a long sequence isn't listed many times."""

    before: "Prefix | None"
    page: Value

    @property
    def inputs(self) -> Sequence[Value]:
        return (self.before, self.page) if self.before else (self.page,)


class RowDetails(NamedTuple):
    """What rows may have besides tokens. The last two are empty, or have an entry for each row."""

    embeddings: dict[int, Value]
    positions: "array[int]"
    masks: "list[array[int]]"


@dataclass(eq=False, slots=True)
class Rows(Value):
    """A page that follows `prefix`. It has the slots of `base` before `offset`, and then these rows."""

    prefix: Prefix | None
    base: Value | None
    offset: int
    tokens: "array[int]"
    details: RowDetails | None
    # Serialized, and empty for none.
    adapter: bytes
    # False for a pass with no pages, which is kept only for the embeddings that it stored.
    paged: bool = True

    @property
    def inputs(self) -> Sequence[Value]:
        embeddings = self.details.embeddings.values() if self.details else ()
        return [*filter(None, (self.prefix, self.base)), *embeddings]

    @property
    def size(self) -> int:
        size = VALUE_BYTES + 4 * len(self.tokens) + len(self.adapter)
        if details := self.details:
            size += 2 * VALUE_BYTES + 64 * len(details.embeddings) + 4 * len(details.positions)
            size += sum(96 + 4 * len(runs) for runs in details.masks)
        return size


@dataclass(eq=False, slots=True)
class Copy(Value):
    """A copy_slots, with only the pages that it touches. A target that it overwrites whole is None."""

    sources: list[Value]
    slots: "array[int]"
    targets: list[Value | None]
    start: int
    shift: int

    @property
    def inputs(self) -> Sequence[Value]:
        return list(dict.fromkeys(filter(None, [*self.sources, *self.targets])))

    @property
    def size(self) -> int:
        return 2 * VALUE_BYTES + 4 * len(self.slots) + 8 * (len(self.sources) + len(self.targets))


@dataclass(eq=False, slots=True)
class Import(Value):
    name: str
    snapshot_id: bytes
    kind: session_pb2.ResourceKind
    count: int


@dataclass(eq=False, slots=True)
class Part(Value):
    """One target of a Copy, one resource of an Import, or the hidden state of one of some Rows."""

    whole: Copy | Import | Rows
    index: int

    @property
    def inputs(self) -> Sequence[Value]:
        return (self.whole,)


def kind_of(value: Value) -> session_pb2.ResourceKind:
    match value:
        case Blank(kind=kind) | Part(whole=Import(kind=kind)):
            return kind
        case Vector() | Part(whole=Rows()):
            return EMBEDDING
    return PAGE


def reachable(roots: Iterable[Value]) -> set[Value]:
    found = set(roots)
    unvisited = list(found)
    while unvisited:
        for value in unvisited.pop().inputs:
            if value not in found:
                found.add(value)
                unvisited.append(value)
    return found
