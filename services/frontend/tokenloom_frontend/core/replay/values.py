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
class LoggedValue:
    # Higher than that of any value that it was made from.
    serial: int = field(default_factory=count().__next__, init=False)

    @property
    def inputs(self) -> Sequence["LoggedValue"]:
        return ()

    @property
    def size(self) -> int:
        return VALUE_BYTES


@dataclass(eq=False, slots=True)
class Blank(LoggedValue):
    """Allocated, and never written."""

    kind: session_pb2.ResourceKind


@dataclass(eq=False, slots=True)
class Vector(LoggedValue):
    """An embedding that the client wrote, as a serialized FloatVector."""

    data: bytes

    @property
    def size(self) -> int:
        return VALUE_BYTES + len(self.data)


@dataclass(eq=False, slots=True)
class Prefix(LoggedValue):
    """A list of full pages. Each links to the one before, so that a long sequence isn't listed many times."""

    before: "Prefix | None"
    page: LoggedValue

    @property
    def inputs(self) -> Sequence[LoggedValue]:
        return (self.before, self.page) if self.before else (self.page,)


class RowDetails(NamedTuple):
    """What rows may have besides tokens. The last two are empty, or have an entry for each row."""

    embeddings: dict[int, LoggedValue]
    positions: "array[int]"
    masks: "list[array[int]]"


@dataclass(eq=False, slots=True)
class PageRows(LoggedValue):
    """A page that follows `prefix`. It has the slots of `base` before `offset`, and then these rows."""

    prefix: Prefix | None
    base: LoggedValue | None
    offset: int
    tokens: "array[int]"
    details: RowDetails | None
    # Serialized, and empty for none.
    adapter: bytes
    # False for a pass with no pages, which is kept only for the embeddings that it stored.
    paged: bool = True

    @property
    def inputs(self) -> Sequence[LoggedValue]:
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
class SlotCopy(LoggedValue):
    """A copy_slots, with only the pages that it touches. A target that it overwrites whole is None."""

    sources: list[LoggedValue]
    slots: "array[int]"
    targets: list[LoggedValue | None]
    start: int
    shift: int

    @property
    def inputs(self) -> Sequence[LoggedValue]:
        return list(dict.fromkeys(filter(None, [*self.sources, *self.targets])))

    @property
    def size(self) -> int:
        return 2 * VALUE_BYTES + 4 * len(self.slots) + 8 * (len(self.sources) + len(self.targets))


@dataclass(eq=False, slots=True)
class SnapshotImport(LoggedValue):
    name: str
    snapshot_id: bytes
    kind: session_pb2.ResourceKind
    count: int


@dataclass(eq=False, slots=True)
class ResultPart(LoggedValue):
    """One target of a copy, one resource of an import, or the hidden state of one row."""

    whole: SlotCopy | SnapshotImport | PageRows
    index: int

    @property
    def inputs(self) -> Sequence[LoggedValue]:
        return (self.whole,)


def kind_of(value: LoggedValue) -> session_pb2.ResourceKind:
    match value:
        case Blank(kind=kind) | ResultPart(whole=SnapshotImport(kind=kind)):
            return kind
        case Vector() | ResultPart(whole=PageRows()):
            return EMBEDDING
    return PAGE


def reachable(roots: Iterable[LoggedValue]) -> set[LoggedValue]:
    found = set(roots)
    unvisited = list(found)
    while unvisited:
        for value in unvisited.pop().inputs:
            if value not in found:
                found.add(value)
                unvisited.append(value)
    return found
