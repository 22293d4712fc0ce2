"""What the scheduler and a runner say to each other. All of it is plain data.

A *state* is a row of the runner's table of hidden states. State b belongs to block b, and holds the last
hidden state of a prompt that ends there. Spare states follow, and then one for each row of the step.
"""

from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy.typing as npt

from tokenloom_executor.cache.recurrent import RecurrentSpec
from tokenloom_executor.cache.specs import CacheLayout


@dataclass(frozen=True)
class TowerShape:
    """What the scheduler knows of a vision tower. `images.py` explains the words."""

    # In pixels.
    token_side: int
    # Of every crop, if all are of one size.
    fixed_tokens: int | None
    # As many, if they attend to each other in both directions. A step may exceed its budget by these.
    two_way_tokens: int
    # Whether a crop's tokens have positions on several axes.
    multi_axis: bool
    # How often each band is run, and the most tokens in one.
    stages: int
    band_tokens: int
    # What a stage costs for each token and for each pair of them, in rows of the language model.
    token_rows: float
    pair_rows: float
    # For each token: its features, and what it takes besides until they are finished.
    feature_bytes: int
    work_bytes: int
    memory_bytes: int

    def band(self, tokens: int) -> int:
        """A large crop has narrower bands, since each of its tokens attends to more."""
        return min(
            tokens, max(1, int(self.band_tokens * min(1, self.token_rows / (self.pair_rows * tokens))))
        )

    def pieces(self, tokens: int) -> int:
        return self.stages * -(-tokens // self.band(tokens))

    def piece_rows(self, tokens: int) -> float:
        return self.band(tokens) * (self.token_rows + self.pair_rows * tokens)


@dataclass(frozen=True)
class Limits:
    layout: CacheLayout
    pages: int
    spare_states: int
    context_length: int
    vocab_size: int
    hidden_size: int
    # The most that one step may hold. `list_space` counts the entries of Plan.lists and Draws.lists together.
    rows: int
    draws: int
    list_space: int
    # If the model has recurrent layers.
    recurrent: RecurrentSpec | None = None
    # If it reads images.
    tower: TowerShape | None = None

    @property
    def blocks(self) -> int:
        return self.pages * self.layout.groups

    @property
    def first_row_state(self) -> int:
        return self.blocks + self.spare_states


@dataclass
class CopyBlocks:
    """No block is both a source and a target."""

    targets: list[int]
    sources: list[int]


@dataclass
class CopySlots:
    """Reads all, then writes all. A slot is block * PAGE_SIZE + offset, and keys move `shift` positions."""

    group: int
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
    """Reads, for each state, its best ids as int32, then their logprobs and those of `ids` as float32."""

    states: list[int] = field(default_factory=list)
    # For each state: the temperature, the tokenizer's count of ids, how many of the best to list, and `ids`.
    settings: list[tuple[float, int, int, list[int]]] = field(default_factory=list)
    size: int = 0


@dataclass
class SumStates:
    """Reads the float64 sum of a run of states."""

    first: int
    count: int


@dataclass
class WeighStates:
    """Reads their float64 sum with the weights `weight`, `weight` + 1 and so on."""

    first: int
    count: int
    weight: int


@dataclass
class LargestStates:
    """Reads each column's largest value in a run of states, as float64."""

    first: int
    count: int


@dataclass
class Crop:
    height: int
    width: int
    # RGB bytes, row by row, in any number of chunks.
    pixels: list[bytes]


@dataclass
class TowerPieces:
    """Runs the next `count` pieces of the features with this number. The first come with their crop."""

    number: int
    count: int
    adapter: int
    crop: Crop | None


@dataclass
class ImageRows:
    """`count` rows, from `row` and `slot` on, with features for inputs. Their crop is `columns` wide."""

    row: int
    count: int
    slot: int
    number: int
    first_token: int
    columns: int

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.count)


PooledRead = SumStates | WeighStates | LargestStates
Edit = CopyBlocks | CopySlots | WriteStates
Read = PooledRead | ReadStates | Distributions


@dataclass(slots=True)
class Plan:
    """One step, which runs in the order of these fields."""

    edits: list[Edit] = field(default_factory=list)
    tower_pieces: list[TowerPieces] = field(default_factory=list)

    # One for each row.
    tokens: list[int] = field(default_factory=list)
    # For each pass: its rows, its first slot, its adapter, and where each group's block table is in `lists`.
    passes: list[int] = field(default_factory=list)
    lists: "array[int]" = field(default_factory=lambda: array("i"))
    # Exceptions, by row: the draw of the step before that gives its token, a position other than its slot,
    # its mask's start and length in `lists`, and a state that is its input in place of the token.
    awaited: dict[int, int] = field(default_factory=dict)
    positions: dict[int, int] = field(default_factory=dict)
    masks: dict[int, tuple[int, int]] = field(default_factory=dict)
    input_states: dict[int, int] = field(default_factory=dict)
    # On a recurrent model, for each row: the recurrent state that its pass starts from, and the one that it
    # goes to. Rows that are `replayed` only rebuild such a state, and leave their slots' KV as it is.
    state_sources: list[int] = field(default_factory=list)
    state_targets: list[int] = field(default_factory=list)
    replayed: list[int] = field(default_factory=list)
    image_rows: list[ImageRows] = field(default_factory=list)
    # The numbers of the features that are no longer kept.
    dropped_features: list[int] = field(default_factory=list)
    # On an encoder, for each pass: where its tokens of type 1 start.
    second_segments: list[int] = field(default_factory=list)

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
class StepOutput:
    # SAMPLE_RESULT records, valid until the runner is next called, and their tokens.
    results: npt.NDArray[Any]
    tokens: list[int]
    reads: list[npt.NDArray[Any]]
