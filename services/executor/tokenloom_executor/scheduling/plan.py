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
class CopySlots:
    """Reads all, then writes all. A slot is page * PAGE_SIZE + offset, and keys move `shift` positions."""

    targets: list[int]
    sources: list[int]
    shift: int


@dataclass
class WriteStates:
    targets: list[int]
    # float32 [targets, hidden size].
    values: npt.NDArray[Any]


@dataclass
class ReadStates:
    """Reads float32 [states, hidden size]."""

    states: list[int]


@dataclass
class Distributions:
    """Reads int32 words. For each state: its best ids, then as float32 their log-probabilities and `ids`'."""

    states: list[int] = field(default_factory=list)
    # For each state: the temperature, the id that the best are below, how many of them, and `ids`.
    settings: list[tuple[float, int, int, list[int]]] = field(default_factory=list)
    words: int = 0

    def add(self, state: int, temperature: float, token_count: int, top_k: int, ids: list[int]) -> None:
        self.states.append(state)
        self.settings.append((temperature, token_count, top_k, ids))
        self.words += 2 * top_k + len(ids)


@dataclass
class SumStates:
    """Reads the float64 sum of a run of states."""

    first: int
    count: int


Edit = CopyPages | CopySlots | WriteStates
Read = SumStates | ReadStates | Distributions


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
