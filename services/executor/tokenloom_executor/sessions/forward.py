"""A session's forward pass, as a job."""

from itertools import islice, takewhile
from operator import attrgetter

from tokenloom.v1 import session_pb2
from tokenloom_common.failures import bad_field
from tokenloom_common.field_checks import check_adapter
from tokenloom_executor.cache.manager import Admission, BlockTables, SequenceCache
from tokenloom_executor.cache.resources import Resource, block_tables
from tokenloom_executor.cache.specs import pages_for
from tokenloom_executor.scheduling.plan import StepOutput
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.sessions.command import Command, CommandJob, OnRetire
from tokenloom_executor.sessions.outputs import Distribution, Output, Sample, Samples, StoredState, top_k_of
from tokenloom_executor.sessions.passes import PassRows, claim_pages, read_rows
from tokenloom_executor.sessions.recurrence import PassStates
from tokenloom_executor.sessions.transaction import bounded
from tokenloom_executor.sessions.transfers import overwrite_embeddings

# A pass of up to this many rows and outputs is scheduled as decoding, until such passes fill this share
# of a step. Any others are scheduled as prefill.
SMALL_ROWS = 16
SMALL_SHARE = 1 / 4
MAX_OUTPUTS = 1 << 14
# Of all of a pass's distributions and biases. Any one may always cover the vocabulary.
MAX_ENTRIES = 1 << 19


def forward(command: Command) -> None:
    session, request, adapter = command.session, command.message.forward, 0
    # The adapter comes first, because this function is tried again on every turn until it has loaded.
    if request.HasField("adapter"):
        check_adapter(request.adapter, "forward.adapter")
    if request.adapter.name:
        command.lease = command.lease or session.shared.leases.take(request.adapter)
        adapter = command.lease.slot()
    rows = read_rows(command, request, session.shared.scheduler.limits)
    tables, cache, count = None, session.shared.scheduler.cache, pages_for(len(rows.tokens))
    pages: list[Resource] = []
    if handles := request.kv_pages[:]:
        tables = block_tables(pages := claim_pages(command, handles, rows.first_slot, request.last_page_len))
    elif count > cache.total - cache.pinned:
        raise session.pages.pool.shortage(count, f"sessions and snapshots leave {cache.total - cache.pinned}")
    states = PassStates(cache.states, command, rows, pages) if cache.states else None
    _PassJob(command, rows, tables, adapter, states).start(admitted=tables is not None)


def _read_outputs(command: Command, request: session_pb2.ForwardPass, rows: int) -> list[Output]:
    """In the order of their rows."""
    queue, session = command.queue, command.session
    ids, vocab_size = session.token_range, session.shared.scheduler.limits.vocab_size
    outputs: list[Output] = []
    stored: list[tuple[int, StoredState]] = []
    entries, most_entries = 0, max(MAX_ENTRIES, 2 * vocab_size)
    del command.response.outputs[:]
    for entry in bounded(request.outputs, MAX_OUTPUTS, "forward.outputs"):
        entries += len(entry.sample.logit_bias) + len(entry.distribution.token_ids)
        if entry.HasField("distribution"):
            entries += top_k_of(entry.distribution, ids)
        if entries > most_entries:
            raise bad_field("forward.outputs", f"must list at most {most_entries} tokens in all")
        if entry.row >= rows:
            raise bad_field("forward.outputs.row", f"must be below the row count, {rows}, not {entry.row}")
        kind, indexed = entry.WhichOneof("kind"), entry.HasField("draw_index")
        result = command.response.outputs.add()
        if kind == "sample":
            position = entry.draw_index if indexed else queue.samples.drawn
            outputs.append(sample := Sample(entry.row, result, entry.sample, position, ids, vocab_size))
            queue.samples = Samples(queue.samples.drawn + 1, sample)
        elif kind is None:
            raise bad_field("forward.outputs", "must each be a sample, a distribution or an embedding")
        elif indexed:
            raise bad_field("forward.outputs.draw_index", "needs an output that is a sample")
        elif kind == "distribution":
            outputs.append(Distribution(entry.row, result, entry.distribution, ids, vocab_size))
        else:
            stored.append((entry.embedding, StoredState(entry.row, result)))
    if stored:
        states = overwrite_embeddings(command, [handle for handle, _ in stored], "forward.outputs.embedding")
        for (_, output), state in zip(stored, states, strict=True):
            output.target = state
            outputs.append(output)
    return sorted(outputs, key=attrgetter("row"))


class _PassJob(CommandJob):
    """A pass that names no pages waits in line for scratch pages, as any request does."""

    def __init__(
        self,
        command: Command,
        rows: PassRows,
        tables: BlockTables | None,
        adapter: int,
        states: PassStates | None,
    ) -> None:
        outputs = _read_outputs(command, command.message.forward, len(rows.tokens))
        super().__init__(command)
        self._rows, self._outputs, self._adapter = rows, outputs, adapter
        self._states = states
        self._scratch = SequenceCache(self.scheduler.cache)
        self._tables = tables or self._scratch
        # The next row and the next output: to plan, and to retire.
        self._planned = self._retired = (0, 0)
        shared, count = command.session.shared, max(len(rows.tokens), len(outputs))
        fits = shared.small_rows + count <= self.scheduler.budget * SMALL_SHARE
        self._small_rows = count if fits and 1 < count <= SMALL_ROWS else 0
        shared.small_rows += self._small_rows

    @property
    def prefilling(self) -> bool:
        row, output = self._planned
        if self._states and self._states.behind > SMALL_ROWS and not self.final_step:
            return True
        return max(len(self._rows.tokens) - row, len(self._outputs) - output) > max(1, self._small_rows)

    @property
    def length(self) -> int:
        return len(self._rows.tokens) if self._tables is self._scratch else 0

    def admit(self, headroom: int) -> Admission:
        cache, count = self.scheduler.cache, pages_for(len(self._rows.tokens))
        if count > cache.total - cache.pinned:
            return Admission.NOT_YET
        if count > cache.available:
            return Admission.NEEDS_PAGES
        self._scratch.grow(len(self._rows.tokens))
        return Admission.ADMITTED

    def add_work(self, step: Step) -> OnRetire | None:
        start, first = self._planned
        room, draws = self.scheduler.room_for(self, step)
        rows = min(room, len(self._rows.tokens) - start)
        end = start + step.fitting_rows(self._tables, self._rows.masks[start : start + rows], rows)
        due = takewhile(lambda output: output.row < end, islice(self._outputs, first, None))
        last = first + step.fitting_draws((output.spec for output in due), draws)
        outputs, resume = self._outputs[first:last], end
        if last < len(self._outputs) and self._outputs[last].row < end:
            # A row's state lasts one step, so a row with more outputs than fit is run again in the next.
            resume = self._outputs[last].row
            end = resume + bool(outputs and outputs[-1].row == resume)
        if end == start:
            return None
        states, slot = self._states, self._rows.first_slot + start
        source = states.source(step, slot) if states else None
        if states and source is None:
            return None
        if states and source and source.length < slot:
            if replayed := states.replay(step, source, min(slot, source.length + room), self._tables):
                self._add_copies_first(step)
            return replayed
        self._add_copies_first(step)
        state = self._add_rows(step, start, end)
        settle = states.run(step, source, slot + end - start) if states and source else None
        for output in outputs:
            output.add(step, state + output.row - start)
        self._planned = reached = resume, last
        if resume == len(self._rows.tokens):
            self.final_step = step

        def receive(step_output: StepOutput) -> None:
            for output in outputs:
                output.take(step_output)
            if settle:
                settle(step_output)
            self._retired = reached

        return receive

    def rewind(self) -> None:
        super().rewind()
        self._planned = self._retired
        if self._states:
            self._states.rewind()

    def close(self) -> None:
        self.command.session.shared.small_rows -= self._small_rows
        self._scratch.free()
        if self._states:
            self._states.close()
        super().close()

    def _add_copies_first(self, step: Step) -> None:
        if self._planned == (0, 0):
            self.add_copies(step)

    def _add_rows(self, step: Step, start: int, end: int) -> int:
        rows = self._rows
        tokens = rows.tokens[start:end]
        sampled = {row - start: sample for row, sample in rows.sampled.items() if start <= row < end}
        for offset, sample in sampled.items():
            tokens[offset] = sample.token or 0
        state = step.add_pass(tokens, rows.first_slot + start, self._tables, self._adapter)
        for offset, sample in sampled.items():
            if sample.token is None:
                step.await_token(state + offset, sample.draw)
        for row, source in rows.states.items():
            if start <= row < end:
                step.set_input(state + row - start, source)
        for each, position in enumerate(rows.positions[start:end], state):
            step.set_position(each, position)
        for each, mask in enumerate(rows.masks[start:end], state):
            step.set_mask(each, mask)
        return state
