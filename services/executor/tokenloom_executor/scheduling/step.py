"""A step while jobs are adding to it."""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenloom_executor.scheduling.plan import CopyPages, Draws, Limits, Plan

if TYPE_CHECKING:
    from tokenloom_executor.scheduling.job import Job


class Step:
    def __init__(self, number: int, limits: Limits, rows: int) -> None:
        self.number = number
        self.plan = Plan()
        self.draws = Draws()
        self.rows_left = rows
        self.draws_left = limits.draws
        # Shared by the plan's lists and the draws', so that one check covers both.
        self.words_left = limits.words
        # Each job that has a part in the step, with two numbers that are handed back to it.
        self.entries: list[tuple[Job, int, int]] = []
        # Those of the entries that want `Job.finish_draws`.
        self.late: list[tuple[Job, int, int]] = []
        self.first_row_state = limits.first_row_state

    def add_pass(self, tokens: Sequence[int], slot: int, pages: "array[int]", adapter: int) -> int:
        """Adds rows that fill `pages` from `slot` on, and returns the state of the first."""
        plan = self.plan
        state = self.first_row_state + len(plan.tokens)
        count = len(tokens)
        plan.passes += (count, slot, len(plan.lists), adapter)
        plan.tokens += tokens
        plan.lists += pages
        self.rows_left -= count
        self.words_left -= len(pages)
        return state

    def add_draw(self, state: int, record: bytes, position: int) -> int:
        """Returns the draw's index."""
        draws = self.draws
        index = len(draws.states)
        draws.states.append(state)
        draws.positions.append(position)
        draws.settings += record
        self.draws_left -= 1
        return index

    def add_decode(
        self, token: int, slot: int, pages: "array[int]", adapter: int, record: bytes, position: int
    ) -> int:
        """A pass of one row and its draw, in one call, since most steps hold little else."""
        plan, draws = self.plan, self.draws
        index = len(draws.states)
        draws.states.append(self.first_row_state + len(plan.tokens))
        draws.positions.append(position)
        draws.settings += record
        plan.passes += (1, slot, len(plan.lists), adapter)
        plan.tokens.append(token)
        plan.lists += pages
        self.rows_left -= 1
        self.draws_left -= 1
        self.words_left -= len(pages)
        return index

    def copy_page(self, target: int, source: int) -> None:
        edits = self.plan.edits
        last = edits[-1] if edits else None
        if isinstance(last, CopyPages) and source not in last.targets and target not in last.sources:
            last.targets.append(target)
            last.sources.append(source)
        else:
            edits.append(CopyPages([target], [source]))
