"""What the scheduler and a runner say to each other. All of it is plain data.

A *state* is a row of the runner's table of hidden states. State p belongs to page p, and holds the last
hidden state of a prompt that ends there. Spare states follow, and then one for each row of the step.
"""

from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy.typing as npt


@dataclass(frozen=True)
class Limits:
    pages: int
    spare_states: int
    context_length: int
    vocab_size: int
    hidden_size: int
    # The most that one step may hold. `words` bounds Plan.lists and Draws.lists alike.
    rows: int
    draws: int
    words: int

    @property
    def first_row_state(self) -> int:
        return self.pages + self.spare_states


@dataclass
class CopyPages:
    """No page is both a source and a target."""

    targets: list[int]
    sources: list[int]


@dataclass
class SumStates:
    """Reads the float64 sum of a run of states."""

    first: int
    count: int


Edit = CopyPages
Read = SumStates


@dataclass(slots=True)
class Plan:
    """One step, which runs in the order of these fields."""

    edits: list[Edit] = field(default_factory=list)

    # One for each row. ~i stands for the token that draw i of the step before is about to sample.
    tokens: list[int] = field(default_factory=list)
    # Four numbers for each pass: its rows, its first slot, where its pages start in `lists`, its adapter.
    passes: list[int] = field(default_factory=list)
    lists: "array[int]" = field(default_factory=lambda: array("i"))
    # Exceptions, by row: a position other than the slot, a mask's start and length in `lists`, and a
    # state that is the input in place of the token.
    positions: dict[int, int] = field(default_factory=dict)
    masks: dict[int, tuple[int, int]] = field(default_factory=dict)
    input_states: dict[int, int] = field(default_factory=dict)

    # States to keep beyond the step: sources by target.
    saves: dict[int, int] = field(default_factory=dict)
    reads: list[Read] = field(default_factory=list)


@dataclass(slots=True)
class Draws:
    """The tokens to sample once a plan has run. They can be finished while it runs."""

    states: list[int] = field(default_factory=list)
    # SAMPLE_SETTINGS records, whose keys have yet to be mixed with `positions`.
    settings: bytearray = field(default_factory=bytearray)
    positions: list[int] = field(default_factory=list)
    lists: "array[int]" = field(default_factory=lambda: array("i"))


@dataclass(slots=True)
class Outcome:
    # SAMPLE_RESULT records, valid until the runner is next called, and their tokens.
    results: npt.NDArray[Any]
    tokens: list[int]
    reads: list[npt.NDArray[Any]]
