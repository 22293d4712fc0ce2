"""Checks a ForwardPass, and finds what it reads and writes."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenloom.v1 import session_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_common.field_checks import check_ids
from tokenloom_executor.cache.resources import Resource
from tokenloom_executor.scheduling.plan import Limits
from tokenloom_executor.sessions.command import Command
from tokenloom_executor.sessions.outputs import DrawnToken
from tokenloom_executor.sessions.transaction import MAX_HANDLES, bounded, require_distinct, unwritten
from tokenloom_executor.sessions.transfers import written_embeddings
from tokenloom_kernels.layout import PAGE_SIZE

MAX_RUNS = 1 << 20
_FULL = (1 << PAGE_SIZE) - 1


@dataclass(slots=True)
class PassRows:
    # A row's token is 0 if `states` or `sampled` gives its input.
    tokens: list[int] = field(default_factory=list)
    states: dict[int, int] = field(default_factory=dict)
    sampled: dict[int, DrawnToken] = field(default_factory=dict)
    first_slot: int = 0
    # These two are empty, or have an entry for each row.
    positions: list[int] = field(default_factory=list)
    masks: "list[array[int]]" = field(default_factory=list)


def read_rows(command: Command, request: session_pb2.ForwardPass, limits: Limits) -> PassRows:
    rows = _read_inputs(command, request, limits)
    count, last = len(rows.tokens), request.last_page_len
    pages = len(bounded(request.kv_pages, MAX_HANDLES, "forward.kv_pages"))
    if not pages and last:
        raise bad_field("forward.last_page_len", "needs forward.kv_pages")
    if pages and not 1 <= last <= PAGE_SIZE:
        raise bad_field("forward.last_page_len", f"must be from 1 to {PAGE_SIZE}, not {last}")
    end = (pages - 1) * PAGE_SIZE + last if pages else count
    if end < count:
        raise bad_field("forward.kv_pages", f"end at slot {end}, which leaves no room for {count} rows")

    for name, entries in (("forward.positions", request.positions), ("forward.mask", request.mask)):
        if len(entries) not in (0, count):
            raise bad_field(name, f"must be empty or have {count} entries, one a row, not {len(entries)}")
    rows.first_slot, rows.positions, length = end - count, request.positions[:], limits.context_length
    if (highest := max(rows.positions, default=0)) >= length:
        raise bad_field("forward.positions", f"must be below the context length, {length}, not {highest}")
    if end > length and not rows.positions:
        message = f"the pass ends at slot {end}, and the context length is {length}"
        raise RequestError("CONTEXT_OVERFLOW", message, limit=length, field="forward.kv_pages")
    if (runs := sum(len(mask.runs) for mask in request.mask)) > MAX_RUNS:
        raise bad_field("forward.mask", f"must have at most {MAX_RUNS} runs in all, not {runs}")
    rows.masks = [_read_mask(mask.runs[:], row, end - count + row) for row, mask in enumerate(request.mask)]
    if pages * limits.layout.groups + max(map(len, rows.masks), default=0) > (most := limits.list_space // 2):
        raise bad_field("forward.mask", f"and kv_pages must have at most {most} entries for a row")
    return rows


def claim_pages(command: Command, handles: list[int], first_slot: int, last_page_len: int) -> list[Resource]:
    table, changes = command.session.pages, command.changes
    resources = changes.find(table, handles, "forward.kv_pages")
    require_distinct(handles, "forward.kv_pages")
    first, offset = divmod(first_slot, PAGE_SIZE)
    gap = next((page for page in range(first) if resources[page].written != _FULL), first)
    if (slot := gap * PAGE_SIZE + resources[gap].leading_slots) < first_slot:
        raise unwritten("forward.kv_pages", f"slot {slot}, in page {handles[gap]}")
    for page in range(first, len(resources)):
        # Whatever the last page held past the rows is rolled back.
        rest = _FULL >> offset << offset if page == first else _FULL
        filled = rest & (1 << last_page_len) - 1 if page == len(resources) - 1 else rest
        resources[page] = changes.write(table, handles[page], filled, rest)
    changes.use(resources)
    return resources


def _read_inputs(command: Command, request: session_pb2.ForwardPass, limits: Limits) -> PassRows:
    rows, handles = PassRows(), {}
    tokens = rows.tokens
    for entry in bounded(request.inputs, limits.rows, "forward.inputs"):
        kind = entry.WhichOneof("kind")
        if len(tokens) + (len(entry.tokens.ids) if kind == "tokens" else 1) > limits.rows:
            raise bad_field("forward.inputs", f"must have at most {limits.rows} rows (max_batch_tokens)")
        if kind == "tokens":
            tokens += entry.tokens.ids
            continue
        if kind == "embedding":
            handles[len(tokens)] = entry.embedding
        elif not entry.last_sampled:
            raise bad_field("forward.inputs", "must each be tokens, an embedding, or a true last_sampled")
        elif (sample := command.queue.samples.last) is None:
            message = f"forward.inputs has last_sampled, but queue {command.queue.number} has sampled nothing"
            raise RequestError("UNWRITTEN", message, field="forward.inputs")
        else:
            rows.sampled[len(tokens)] = sample
        tokens.append(0)
    if not tokens:
        raise bad_field("forward.inputs", "must have at least one row")
    check_ids(tokens, limits.vocab_size, "forward.inputs")
    if handles:
        states = written_embeddings(command, list(handles.values()), "forward.inputs")
        rows.states = dict(zip(handles, states, strict=True))
    return rows


def _read_mask(runs: Sequence[int], row: int, slot: int) -> "array[int]":
    if (total := sum(runs)) != slot + 1:
        raise bad_field("forward.mask", f"of row {row} must cover {slot + 1} slots to its own, not {total}")
    if not any(runs[::2]):
        raise bad_field("forward.mask", f"of row {row} attends to nothing")
    if 0 not in runs[1:]:
        return array("i", runs)
    # Empty runs would let a mask outgrow its slots.
    merged = array("i", [0])
    for index, run in enumerate(runs):
        if index % 2 != len(merged) % 2:
            merged[-1] += run
        elif run:
            merged.append(run)
    return merged
