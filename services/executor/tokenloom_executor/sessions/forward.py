"""A session's forward pass, as a job."""

from array import array
from operator import attrgetter

from tokenloom.internal.failures import bad_field
from tokenloom.internal.field_checks import check_adapter
from tokenloom.v1 import session_pb2
from tokenloom_executor.scheduling.job import Admission
from tokenloom_executor.scheduling.plan import Outcome
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.sessions.command import Command, DeviceJob, Receiver
from tokenloom_executor.sessions.outputs import Distribution, Output, Sample, Samples, Stored, top_k_of
from tokenloom_executor.sessions.passes import Rows, claim_pages, read_rows
from tokenloom_executor.sessions.transaction import bounded
from tokenloom_executor.sessions.transfers import overwrite_embeddings
from tokenloom_kernels.layout import PAGE_SIZE

# A pass of up to this many rows and outputs goes with decoding, which takes turns by the pass, whatever its
# size. So such passes get only a share of a step, and past that they wait with prefill, in order of priority.
SMALL_ROWS = 16
SMALL_SHARE = 1 / 4
MAX_OUTPUTS = 1 << 14
# Of all of a pass's distributions and biases. Any one may always cover the vocabulary.
MAX_ENTRIES = 1 << 19


def forward(command: Command) -> None:
    session, request = command.session, command.message.forward
    pool, adapter = session.scheduler.pool, 0
    # First, since all that comes before it is done again on every turn while the adapter loads.
    if request.HasField("adapter"):
        check_adapter(request.adapter, "forward.adapter")
    if request.adapter.name:
        command.lease = command.lease or session.registry.leases.take(request.adapter)
        adapter = command.lease.slot()
    rows = read_rows(command, request, session.scheduler.limits)
    pages = array("i")
    if handles := request.kv_pages[:]:
        pages.fromlist(
            [cell.index for cell in claim_pages(command, handles, rows.first_slot, request.last_page_len)]
        )
    elif (scratch := -(-len(rows.tokens) // PAGE_SIZE)) > pool.total - pool.pinned:
        raise session.pages.store.shortage(
            scratch, f"sessions and snapshots leave {pool.total - pool.pinned}"
        )
    outputs = _read_outputs(command, request, len(rows.tokens))
    _PassJob(command, rows, pages, outputs, adapter).start(admitted=bool(pages))


def _read_outputs(command: Command, request: session_pb2.ForwardPass, rows: int) -> list[Output]:
    """In the order of their rows."""
    queue, link, vocab_size = command.queue, command.session.link, command.session.scheduler.limits.vocab_size
    outputs: list[Output] = []
    stored: list[tuple[int, Stored]] = []
    entries, most_entries = 0, max(MAX_ENTRIES, 2 * vocab_size)
    del command.response.outputs[:]
    for entry in bounded(request.outputs, MAX_OUTPUTS, "forward.outputs"):
        entries += len(entry.sample.logit_bias) + len(entry.distribution.token_ids)
        if entry.HasField("distribution"):
            entries += top_k_of(entry.distribution, link)
        if entries > most_entries:
            raise bad_field("forward.outputs", f"must list at most {most_entries} tokens in all")
        if entry.row >= rows:
            raise bad_field(
                "forward.outputs.row", f"must be below the number of rows, {rows}, not {entry.row}"
            )
        kind, result, indexed = (
            entry.WhichOneof("kind"),
            command.response.outputs.add(),
            entry.HasField("draw_index"),
        )
        if kind == "sample":
            position = entry.draw_index if indexed else queue.samples.drawn
            outputs.append(sample := Sample(entry.row, result, entry.sample, position, link, vocab_size))
            queue.samples = Samples(queue.samples.drawn + 1, sample)
        elif kind is None:
            raise bad_field("forward.outputs", "must each be a sample, a distribution or an embedding")
        elif indexed:
            raise bad_field("forward.outputs.draw_index", "needs an output that is a sample")
        elif kind == "distribution":
            outputs.append(Distribution(entry.row, result, entry.distribution, link, vocab_size))
        else:
            stored.append((entry.embedding, Stored(entry.row, result)))
    if stored:
        cells = overwrite_embeddings(command, [handle for handle, _ in stored], "forward.outputs.embedding")
        for (_, output), cell in zip(stored, cells, strict=True):
            output.target = cell.index
            outputs.append(output)
    return sorted(outputs, key=attrgetter("row"))


class _PassJob(DeviceJob):
    """With no pages of the session's, it waits in line for some to work in, as any request does."""

    def __init__(
        self, command: Command, rows: Rows, pages: "array[int]", outputs: list[Output], adapter: int
    ) -> None:
        super().__init__(command)
        self._rows, self._pages, self._outputs, self._adapter = rows, pages, outputs, adapter
        self._borrows = not pages
        # The next row and the next output: to plan, and to retire.
        self._planned = self._retired = (0, 0)
        registry, count = command.session.registry, max(len(rows.tokens), len(outputs))
        fits = registry.small_rows + count <= self.scheduler.budget * SMALL_SHARE
        self._small_rows = count if fits and 1 < count <= SMALL_ROWS else 0
        registry.small_rows += self._small_rows

    @property
    def bulk(self) -> bool:
        row, output = self._planned
        return max(len(self._rows.tokens) - row, len(self._outputs) - output) > max(1, self._small_rows)

    def admit(self, headroom: int) -> Admission:
        pool, count = self.scheduler.pool, -(-len(self._rows.tokens) // PAGE_SIZE)
        if count > pool.total - pool.pinned:
            return Admission.NOT_YET
        if count > pool.available:
            return Admission.NEEDS_PAGES
        self._pages.extend(pool.take() for _ in range(count))
        return Admission.ADMITTED

    def add_work(self, step: Step) -> Receiver | None:
        start, first = self._planned
        rows, draws, scheduler = step.rows_left, step.draws_left, self.scheduler
        if (scheduler.waiting or scheduler.filling) and self in scheduler.steady:
            # The scheduler keeps an eighth for new work, but it counts one row and one draw for each of us.
            rows, draws = max(0, rows - scheduler.budget // 8), max(0, draws - scheduler.limits.draws // 8)
        end = self._row_limit(step, start, rows)
        last = self._output_limit(step, first, end, draws)
        outputs, resume = self._outputs[first:last], end
        if last < len(self._outputs) and self._outputs[last].row < end:
            # A row's state lasts one step, so a row with more outputs than fit is run again in the next.
            resume = self._outputs[last].row
            end = resume + bool(outputs and outputs[-1].row == resume)
        if end == start:
            return None
        if self._planned == (0, 0):
            self.add_copies(step)
        state = self._add_rows(step, start, end)
        for output in outputs:
            output.add(step, state + output.row - start)
        self._planned = reached = resume, last
        if resume == len(self._rows.tokens):
            self.final_step = step.number

        def receive(outcome: Outcome) -> None:
            for output in outputs:
                output.take(outcome)
            self._retired = reached

        return receive

    def rewind(self) -> None:
        super().rewind()
        self._planned = self._retired

    def close(self) -> None:
        self.command.session.registry.small_rows -= self._small_rows
        if self._borrows:
            self.scheduler.pool.release(self._pages)
        super().close()

    def _row_limit(self, step: Step, start: int, rows: int) -> int:
        """Pages and masks get half of the step's remaining words, and outputs the other half."""
        end = min(len(self._rows.tokens), start + rows)
        words = step.words_left // 2 - len(self._pages)
        for row, mask in enumerate(self._rows.masks[start:end], start):
            if (words := words - len(mask)) < 0:
                return row
        return end if words >= 0 else start

    def _output_limit(self, step: Step, first: int, end_row: int, draws: int) -> int:
        words = step.words_left // 2
        for index in range(first, len(self._outputs)):
            output = self._outputs[index]
            draws, words = draws - output.draws, words - output.words
            if output.row >= end_row or draws < 0 or words < 0:
                return index
        return len(self._outputs)

    def _add_rows(self, step: Step, start: int, end: int) -> int:
        rows, plan = self._rows, step.plan
        shift = len(plan.tokens) - start
        state = step.add_pass(rows.tokens[start:end], rows.first_slot + start, self._pages, self._adapter)
        for row, sample in rows.sampled.items():
            if start <= row < end:
                plan.tokens[shift + row] = sample.token
        for row, source in rows.states.items():
            if start <= row < end:
                plan.input_states[shift + row] = source
        plan.positions.update(enumerate(rows.positions[start:end], shift + start))
        for row, mask in enumerate(rows.masks[start:end], shift + start):
            plan.masks[row] = len(plan.lists), len(mask)
            plan.lists += mask
            step.words_left -= len(mask)
        return state
