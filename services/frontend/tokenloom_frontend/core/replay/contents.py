"""What a session's handles stand for, worked out from the requests that have succeeded."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenloom.v1 import session_pb2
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
    reachable,
)

_HANDLE_BYTES = 96


class Effect(NamedTuple):
    """A request that succeeded, and what else decided its result."""

    request: bytes
    # What `last_sampled` stood for.
    last_token: int
    imported: SnapshotImport | None


class SessionContents:
    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.held: dict[session_pb2.ResourceKind, dict[int, LoggedValue]] = {PAGE: {}, EMBEDDING: {}}
        # Equal lists of pages are one Prefix, so that they can be compared by identity.
        self._prefixes: dict[tuple[Prefix | None, LoggedValue], Prefix] = {}
        # Of the values that `sweep` found, and of all that were made since.
        self._value_bytes = 0

    @property
    def size(self) -> int:
        """In bytes. It may count values that are gone, until the next `sweep`."""
        return self._value_bytes + _HANDLE_BYTES * sum(map(len, self.held.values()))

    def roots(self) -> Iterator[LoggedValue]:
        for table in self.held.values():
            yield from table.values()

    def sweep(self) -> None:
        live = reachable(self.roots())
        self._prefixes = {key: prefix for key, prefix in self._prefixes.items() if prefix in live}
        self._value_bytes = sum(value.size for value in live)

    def apply(self, effect: Effect) -> None:
        request = session_pb2.OpenRequest.FromString(effect.request)
        match request.WhichOneof("command"):
            case "forward":
                self._forward(request.forward, effect.last_token)
            case "allocate":
                kind, handles = request.allocate.kind, request.allocate.handles
                self._bind(kind, handles, [Blank(kind) for _ in handles])
            case "free":
                for handle in request.free.handles:
                    del self.held[request.free.kind][handle]
            case "fork":
                source = request.fork.source
                values = self._find(source.kind, source.handles)
                self.held[source.kind].update(zip(request.fork.handles, values, strict=True))
            case "copy_slots":
                self._copy_slots(request.copy_slots)
            case "write_embeddings":
                vectors = [Vector(each.SerializeToString()) for each in request.write_embeddings.vectors]
                self._bind(EMBEDDING, request.write_embeddings.handles, vectors)
            case "import_snapshot" if whole := effect.imported:
                first = request.import_snapshot.first_handle
                self._value_bytes += whole.size
                parts = [ResultPart(whole, index) for index in range(whole.count)]
                self._bind(whole.kind, range(first, first + whole.count), parts)

    def _find(self, kind: session_pb2.ResourceKind, handles: Sequence[int]) -> list[LoggedValue]:
        return list(map(self.held[kind].__getitem__, handles))

    def _bind(
        self, kind: session_pb2.ResourceKind, handles: Sequence[int], new: Sequence[LoggedValue]
    ) -> None:
        self.held[kind].update(zip(handles, new, strict=True))
        self._value_bytes += sum(value.size for value in new)

    def _prefix(self, prefix: Prefix | None, pages: Sequence[LoggedValue]) -> Prefix | None:
        known = self._prefixes
        for page in pages:
            if (longer := known.get((prefix, page))) is None:
                longer = known[prefix, page] = Prefix(prefix, page)
                self._value_bytes += longer.size
            prefix = longer
        return prefix

    def _forward(self, request: session_pb2.ForwardPass, last_token: int) -> None:
        tokens, embeddings = array("I"), {}
        for entry in request.inputs:
            if entry.HasField("embedding"):
                embeddings[len(tokens)] = self.held[EMBEDDING][entry.embedding]
            tokens.extend(entry.tokens.ids or [last_token if entry.last_sampled else 0])
        adapter = request.adapter.SerializeToString() if request.adapter.name else b""
        handles, size = request.kv_pages[:], self.page_size
        # For each page that it writes: the value, and the row of the pass that its first token would be.
        written: list[tuple[PageRows, int]] = []
        offset = 0
        if handles:
            first, offset = divmod((len(handles) - 1) * size + request.last_page_len - len(tokens), size)
            pages = self._find(PAGE, handles)
            prefix = self._prefix(None, pages[:first])
            for page, row in enumerate(range(-offset, len(tokens), size), first):
                if written:
                    prefix = self._prefix(prefix, [written[-1][0]])
                start, end = max(row, 0), min(row + size, len(tokens))
                details = _details(request, embeddings, start, end)
                rows = _joined(
                    PageRows(prefix, pages[page], start - row, tokens[start:end], details, adapter)
                )
                written.append((rows, row + rows.offset))
            self._bind(PAGE, handles[first:], [rows for rows, _ in written])
        if not (stored := [output for output in request.outputs if output.HasField("embedding")]):
            return
        if not handles:
            details = _details(request, embeddings, 0, len(tokens))
            written = [(rows := PageRows(None, None, 0, tokens, details, adapter, paged=False), 0)]
            self._value_bytes += rows.size
        for output in stored:
            rows, first_row = written[(offset + output.row) // size if handles else 0]
            self._bind(EMBEDDING, [output.embedding], [ResultPart(rows, output.row - first_row)])

    def _copy_slots(self, request: session_pb2.CopySlots) -> None:
        size, start = self.page_size, request.target_start
        pages, all_targets = self._find(PAGE, request.source_pages), self._find(PAGE, request.target_pages)
        places = [(pages[slot // size], slot % size) for slot in request.source_slots]
        end = start + len(places)
        unmoved = ((all_targets[slot // size], slot % size) for slot in range(start, end))
        if not places or (not request.position_shift and places == list(unmoved)):
            return
        sources = {page: number for number, page in enumerate(dict.fromkeys(page for page, _ in places))}
        slots = array("I", [sources[page] * size + offset for page, offset in places])
        touched = range(start // size, -(-end // size))
        targets = [None if start <= page * size <= end - size else all_targets[page] for page in touched]
        copy = SlotCopy(list(sources), slots, targets, start % size, request.position_shift)
        self._value_bytes += copy.size
        handles = request.target_pages[touched.start : touched.stop]
        self._bind(PAGE, handles, [ResultPart(copy, index) for index in range(len(handles))])


def _details(
    request: session_pb2.ForwardPass, embeddings: dict[int, LoggedValue], start: int, end: int
) -> RowDetails | None:
    if not (embeddings or request.positions or request.mask):
        return None
    details = RowDetails(
        {row - start: embeddings[row] for row in range(start, end) if row in embeddings},
        array("I", request.positions[start:end]),
        [array("I", mask.runs) for mask in request.mask[start:end]],
    )
    return details if any(details) else None


def _joined(rows: PageRows) -> PageRows:
    """Drops the rows that these overwrite, and takes in the plain ones that they go on from.

    So a page that was decoded token by token is one value, and is replayed as part of a prompt.
    """
    while isinstance(base := rows.base, PageRows) and rows.offset <= base.offset:
        rows.base = base.base
    if not rows.offset:
        rows.base = None
    elif (
        isinstance(base, PageRows)
        and (base.prefix, base.adapter) == (rows.prefix, rows.adapter)
        and not (base.details or rows.details)
    ):
        rows.tokens = base.tokens[: rows.offset - base.offset] + rows.tokens
        rows.base, rows.offset = base.base, base.offset
    return rows
