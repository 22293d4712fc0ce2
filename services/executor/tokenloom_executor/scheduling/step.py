"""A step while jobs are adding to it. It alone knows how their work is packed into a Plan and its Draws."""

import struct
from array import array
from collections.abc import Iterable, Sequence

from tokenloom_executor.cache.manager import BlockTables
from tokenloom_executor.cache.recurrent import Recurrence
from tokenloom_executor.scheduling.plan import CopyBlocks, Distributions, Draws, Edit, Limits, Plan, Read
from tokenloom_executor.scheduling.sampling import FIELD_OFFSETS, DrawSpec
from tokenloom_kernels.layout import SAMPLE_SETTINGS


class Step:
    """It has limited rows, draws, and space for lists: block tables, masks, biases and histories."""

    def __init__(self, limits: Limits, rows: int) -> None:
        self.plan, self.draws = Plan(), Draws()
        self.rows_left, self.draws_left = rows, limits.draws
        self._limits, self._first_row_state = limits, limits.first_row_state
        # One budget covers the plan's lists and the draws'.
        self._space = limits.list_space

    @property
    def crowded(self) -> bool:
        """Whether lists take so much space that some job may have been left out."""
        return self._space < self._limits.list_space // 2

    def room_for_draws(self, tables: BlockTables, spec: DrawSpec, history: int = 0) -> int:
        """How many draws fit beside one pass, if each has a history of this many tokens."""
        size = max(1, spec.list_size(history))
        return min(self.draws_left, (self._space - tables.size) // size)

    def fits(self, tables: BlockTables) -> bool:
        return tables.size <= self._space

    def fitting_rows(self, tables: BlockTables, masks: Sequence["array[int]"], rows: int) -> int:
        """How many of `rows` fit with their masks, in half of the space. Draws get the other half."""
        space = self._space // 2 - tables.size
        for row, mask in enumerate(masks):
            if (space := space - len(mask)) < 0:
                return row
        return rows if space >= 0 else 0

    def fitting_draws(self, specs: Iterable[DrawSpec | None], draws: int) -> int:
        """How many of `specs` fit, with at most `draws` that aren't None."""
        space, count = self._space // 2, 0
        for spec in specs:
            if spec and ((draws := draws - 1) < 0 or (space := space - spec.list_size(0)) < 0):
                break
            count += 1
        return count

    def reserve_transfer(self, vectors: int) -> bool:
        """Copies and reads have no rows, so they use up list space, which limits how many join a step."""
        size = min(vectors * self._limits.hidden_size, self._limits.list_space // 4)
        if fits := self._space - size >= self._limits.list_space // 2:
            self._space -= size
        return fits

    def add_pass(self, tokens: Sequence[int], slot: int, tables: BlockTables, adapter: int) -> int:
        """Adds rows that fill consecutive slots from `slot` on. Returns the hidden state of the first."""
        plan, state = self.plan, self._first_row_state + len(self.plan.tokens)
        plan.tokens += tokens
        plan.passes += (len(tokens), slot, adapter)
        for table in tables.by_group:
            plan.passes.append(len(plan.lists))
            plan.lists += table
        self.rows_left -= len(tokens)
        self._space -= tables.size
        return state

    def add_whole_input(self, tokens: Sequence[int], second_segment: int) -> int:
        """An encoder's pass. It has no pages, and may take more rows than are left."""
        state = self.add_pass(tokens, 0, BlockTables([]), 0)
        self.plan.second_segments.append(second_segment)
        self.rows_left = max(0, self.rows_left)
        return state

    def add_recurrence(self, recurrence: Recurrence) -> None:
        """On a recurrent model, it must follow each pass."""
        self.plan.state_sources += [recurrence.source] * len(recurrence.targets)
        self.plan.state_targets += recurrence.targets

    def writes(self, recurrent_state: int) -> bool:
        return recurrent_state in self.plan.state_targets

    def add_draw(self, state: int, spec: DrawSpec, position: int, history: int = 0) -> int:
        """Returns the draw's index. Keeps space for the `history` and the mask that may be set later."""
        draws, index = self.draws, len(self.draws.states)
        draws.states.append(state)
        draws.positions.append(position)
        draws.settings += spec.record
        self.draws_left -= 1
        self._space -= spec.list_size(history)
        if spec.bias:
            self._attach(index, "bias_start", spec.bias, len(spec.bias) // 8)
        return index

    def add_decode(
        self,
        token: int | None,
        draw: int,
        slot: int,
        tables: BlockTables,
        adapter: int,
        spec: DrawSpec,
        position: int,
    ) -> int | None:
        """A pass of one row and its draw, or None if they don't fit. With no `token`, the row awaits `draw`.

        Most steps hold little else, so the usual case repeats `add_pass` and `add_draw` to save two calls.
        """
        plan, draws = self.plan, self.draws
        if tables.size + (spec.has_lists and spec.list_size(slot + 1)) > self._space:
            return None
        row, index, passes, lists = len(plan.tokens), len(draws.states), plan.passes, plan.lists
        if token is None:
            plan.awaited[row] = draw
        if spec.has_lists:
            return self.add_draw(self.add_pass([token or 0], slot, tables, adapter), spec, position, slot + 1)
        plan.tokens.append(token or 0)
        passes += (1, slot, adapter)
        for table in tables.by_group:
            passes.append(len(lists))
            lists += table
        draws.states.append(self._first_row_state + row)
        draws.positions.append(position)
        draws.settings += spec.record
        self.rows_left -= 1
        self.draws_left -= 1
        self._space -= tables.size
        return index

    # These five change the row that yields `state`.

    def await_token(self, state: int, draw: int) -> None:
        """Its token is the one that the step before is about to draw."""
        self.plan.awaited[state - self._first_row_state] = draw

    def set_input(self, state: int, source: int) -> None:
        """Its input is a saved hidden state, in place of its token's embedding."""
        self.plan.input_states[state - self._first_row_state] = source

    def set_replayed(self, state: int) -> None:
        """Its slot already has its keys and values."""
        self.plan.replayed.append(state - self._first_row_state)

    def set_position(self, state: int, position: int) -> None:
        self.plan.positions[state - self._first_row_state] = position

    def set_mask(self, state: int, runs: "array[int]") -> None:
        self.plan.masks[state - self._first_row_state] = len(self.plan.lists), len(runs)
        self.plan.lists += runs
        self._space -= len(runs)

    def set_history(self, draw: int, tokens: "array[int]", prompt_length: int) -> None:
        self._attach(draw, "history_start", tokens.tobytes(), len(tokens), prompt_length)

    def set_allowed(self, draw: int, bitmask: bytes) -> None:
        self._attach(draw, "allowed_start", bitmask, len(bitmask) // 4)

    def save_state(self, target: int, state: int) -> None:
        self.plan.saves[target] = state

    def add_edit(self, edit: Edit) -> None:
        self.plan.edits.append(edit)

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Takes (target, source) pairs, and joins those that can be copied at once."""
        edits = self.plan.edits
        for target, source in pairs:
            last = edits[-1] if edits else None
            if not isinstance(last, CopyBlocks) or source in last.targets or target in last.sources:
                edits.append(last := CopyBlocks([], []))
            last.targets.append(target)
            last.sources.append(source)

    def add_read(self, read: Read) -> int:
        """Returns its index in `StepOutput.reads`."""
        self.plan.reads.append(read)
        return len(self.plan.reads) - 1

    def add_distribution(
        self, state: int, temperature: float, token_count: int, top_k: int, ids: list[int]
    ) -> tuple[int, slice]:
        """Returns the read that will hold it, and where. Its logits count as a draw's."""
        reads = self.plan.reads
        if not reads or not isinstance(read := reads[-1], Distributions):
            reads.append(read := Distributions())
        read.states.append(state)
        read.settings.append((temperature, token_count, top_k, ids))
        start, read.size = read.size, read.size + 2 * top_k + len(ids)
        self.draws_left -= 1
        return len(reads) - 1, slice(start, read.size)

    def _attach(self, draw: int, field: str, data: bytes, *counts: int) -> None:
        """Points `field` at `data`, and sets the fields that follow it to `counts`."""
        offset = draw * SAMPLE_SETTINGS.itemsize + FIELD_OFFSETS[field]
        struct.pack_into(f"{1 + len(counts)}i", self.draws.settings, offset, len(self.draws.lists), *counts)
        self.draws.lists.frombytes(data)
