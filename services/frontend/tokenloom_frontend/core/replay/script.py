"""The requests that give a new session the contents of a lost one.

Values are made in their first order, each once, and freed after their last use. So the replay needs about
as many pages as the session ever had, and pages that were shared are shared again.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any

from tokenloom.v1 import common_pb2, session_pb2
from tokenloom_common import executor_pb2
from tokenloom_frontend.core.replay.contents import SessionContents
from tokenloom_frontend.core.replay.values import (
    EMBEDDING,
    PAGE,
    Blank,
    LoggedValue,
    PageRows,
    Prefix,
    ResultPart,
    RowDetails,
    SlotCopy,
    SnapshotImport,
    Vector,
    kind_of,
    reachable,
)

# The fields of an OpenRequest, and perhaps a `snapshot_id`.
Fields = dict[str, Any]
_NO_DETAILS = RowDetails({}, array("I"), [])


@dataclass
class _ReplayPass:
    """Rows that follow one another. All but the first are plain, and start a new page."""

    pages: list[PageRows]
    stored: list[ResultPart] = field(default_factory=list)


class ReplayScript:
    """Each value has a handle of its own, which is none of the client's, until the last requests."""

    def __init__(self, contents: SessionContents) -> None:
        self._held, self._page_size = contents.held, contents.page_size
        self._clients_handles = sorted({*contents.held[PAGE], *contents.held[EMBEDDING]})
        self._next_handle = self._passed = 0
        self._handles: dict[LoggedValue, int] = {}
        self._steps: list[Fields | _ReplayPass] = []
        # Passes that a later page can still join, by their last page. Joining takes that page early, so it
        # isn't done past a request that frees any.
        self._open: dict[LoggedValue, _ReplayPass] = {}
        # How many handles and values that are yet to be made need each.
        self._uses = Counter(contents.roots())
        self._parts: dict[LoggedValue, list[ResultPart]] = defaultdict(list)
        live = sorted(reachable(self._uses), key=attrgetter("serial"))
        self._check_room()
        for value in live:
            if isinstance(value, ResultPart):
                self._parts[value.whole].append(value)
            else:
                self._uses.update(value.inputs)
        for value in live:
            self._make(value)
        self._hand_over()

    def requests(self, most_rows: int) -> Iterator[executor_pb2.SessionRequest]:
        """For one queue. Each lacks its session and serial."""
        ids = count(1)
        for step in self._steps:
            for fields in self._run(step, most_rows) if isinstance(step, _ReplayPass) else [dict(step)]:
                snapshot_id = fields.pop("snapshot_id", b"")
                request = session_pb2.OpenRequest(id=next(ids), **fields)
                resent = executor_pb2.Resent(last_id=request.id - 1)
                yield executor_pb2.SessionRequest(request=request, snapshot_id=snapshot_id, resent=resent)

    def _check_room(self) -> None:
        """An executor that is too full says so before it has computed anything."""
        imported = {
            v for v in self._uses if isinstance(v, ResultPart) and isinstance(v.whole, SnapshotImport)
        }
        if handles := self._new_handles(sum(kind_of(v) == PAGE for v in self._uses.keys() - imported)):
            self._steps += [_command("allocate", PAGE, handles), _command("free", PAGE, handles)]

    def _new_handles(self, wanted: int) -> range:
        taken = self._clients_handles
        while self._passed < len(taken) and taken[self._passed] < self._next_handle + wanted:
            self._next_handle, self._passed = taken[self._passed] + 1, self._passed + 1
        self._next_handle += wanted
        return range(self._next_handle - wanted, self._next_handle)

    def _make(self, value: LoggedValue) -> None:
        match value:
            case Blank():
                self._handles[value] = self._allocate(value.kind)
            case Vector():
                self._handles[value] = handle = self._allocate(EMBEDDING)
                vectors = [common_pb2.FloatVector.FromString(value.data)]
                self._steps.append({"write_embeddings": {"handles": [handle], "vectors": vectors}})
            case PageRows():
                self._add_rows(value)
            case SlotCopy():
                self._add_copy(value)
            case SnapshotImport():
                handles = self._new_handles(value.count)
                request = {"name": value.name, "first_handle": handles.start}
                self._steps.append({"import_snapshot": request, "snapshot_id": value.snapshot_id})
                self._keep_parts(value, value.kind, handles)

    def _allocate(self, kind: session_pb2.ResourceKind) -> int:
        self._steps.append(_command("allocate", kind, handles := self._new_handles(1)))
        return handles.start

    def _writable(self, base: LoggedValue, taken: set[LoggedValue]) -> int:
        """A handle with these contents. At their last use it is their own, and they join `taken`."""
        if self._uses[base] == 1 and base not in taken:
            taken.add(base)
            return self._handles[base]
        self._steps.append(_fork(PAGE, [self._handles[base]], handles := self._new_handles(1)))
        return handles.start

    def _add_rows(self, rows: PageRows) -> None:
        taken: set[LoggedValue] = set()
        stored, prefix = self._parts[rows], rows.prefix
        self._handles[rows] = self._writable(rows.base, taken) if rows.base else self._new_handles(1).start
        self._handles.update(zip(stored, self._new_handles(len(stored)), strict=True))
        plain = not (rows.details or stored)
        run = self._open.get(prefix.page) if prefix and plain and not rows.base else None
        if run and prefix and (run.pages[-1].prefix, run.pages[-1].adapter) == (prefix.before, rows.adapter):
            del self._open[prefix.page]
            run.pages.append(rows)
        else:
            self._steps.append(run := _ReplayPass([rows], stored))
        if plain:
            self._open[rows] = run
        self._release(rows.inputs, taken)
        if rows.paged and not self._uses[rows]:
            self._free(PAGE, [self._handles[rows]])

    def _add_copy(self, copy: SlotCopy) -> None:
        taken: set[LoggedValue] = set()
        targets = [self._writable(base, taken) if base else self._allocate(PAGE) for base in copy.targets]
        request = {
            "source_pages": [self._handles[page] for page in copy.sources],
            "source_slots": copy.slots,
            "target_pages": targets,
            "target_start": copy.start,
            "position_shift": copy.shift,
        }
        self._steps.append({"copy_slots": request})
        self._keep_parts(copy, PAGE, targets)
        self._release(copy.inputs, taken)

    def _keep_parts(self, whole: LoggedValue, kind: session_pb2.ResourceKind, handles: Sequence[int]) -> None:
        kept = {part: handles[part.index] for part in self._parts[whole]}
        self._handles.update(kept.items())
        self._free(kind, sorted({*handles} - {*kept.values()}))

    def _release(self, inputs: Iterable[LoggedValue], taken: set[LoggedValue]) -> None:
        used = list(inputs)
        while used:
            self._uses[value := used.pop()] -= 1
            if self._uses[value] or value in taken:
                continue
            if isinstance(value, Prefix):
                used += value.inputs
            else:
                self._free(kind_of(value), [self._handles[value]])

    def _free(self, kind: session_pb2.ResourceKind, handles: Sequence[int]) -> None:
        if handles:
            self._steps.append(_command("free", kind, handles))
            self._open.clear()

    def _hand_over(self) -> None:
        for kind, table in self._held.items():
            if own := [self._handles[value] for value in table.values()]:
                self._steps += [_fork(kind, own, list(table)), _command("free", kind, sorted({*own}))]

    def _run(self, run: _ReplayPass, most_rows: int) -> Iterator[Fields]:
        first, size = run.pages[0], self._page_size
        own = [self._handles[page] for page in run.pages if page.paged]
        if new := own[bool(first.base) :]:
            yield _command("allocate", PAGE, new)
        if run.stored:
            yield _command("allocate", EMBEDDING, [self._handles[part] for part in run.stored])
        context, prefix = [], first.prefix
        while prefix:
            context.append(self._handles[prefix.page])
            prefix = prefix.before
        context.reverse()
        # A client can list one page twice through a fork, but a pass can't name a handle twice.
        twins = self._new_handles(len(context)) if len({*context}) < len(context) else range(0)
        if twins:
            yield _fork(PAGE, context, twins)
        pages, slot = [*(twins or context), *own], len(context) * size + first.offset
        tokens = [token for page in run.pages for token in page.tokens]
        step = most_rows if first.paged else len(tokens)
        for start in range(0, len(tokens), step):
            end = min(start + step, len(tokens))
            request = self._forward(run, tokens, start, end)
            if first.paged:
                last_page, last_slot = divmod(slot + end - 1, size)
                request |= {"kv_pages": pages[: last_page + 1], "last_page_len": last_slot + 1}
            yield {"forward": request}
        if twins:
            yield _command("free", PAGE, twins)

    def _forward(self, run: _ReplayPass, tokens: list[int], start: int, end: int) -> Fields:
        first = run.pages[0]
        embeddings, positions, masks = first.details or _NO_DETAILS
        inputs: list[Fields] = [{"tokens": {"ids": tokens[start:end]}}]
        if embeddings:
            inputs = [
                {"embedding": self._handles[embeddings[row]]}
                if row in embeddings
                else {"tokens": {"ids": [tokens[row]]}}
                for row in range(start, end)
            ]
        stored = [part for part in run.stored if start <= part.index < end]
        return {
            "inputs": inputs,
            "positions": positions[start:end],
            "mask": [{"runs": runs} for runs in masks[start:end]],
            "outputs": [{"row": part.index - start, "embedding": self._handles[part]} for part in stored],
            "adapter": common_pb2.Adapter.FromString(first.adapter) if first.adapter else None,
        }


def _command(name: str, kind: session_pb2.ResourceKind, handles: Sequence[int]) -> Fields:
    return {name: {"kind": kind, "handles": handles}}


def _fork(kind: session_pb2.ResourceKind, source: Sequence[int], handles: Sequence[int]) -> Fields:
    return {"fork": {"source": {"kind": kind, "handles": source}, "handles": handles}}
