"""What the operations of a mixture of experts take and give.

A *pair* is one row and one of the experts that it chose. A step's pairs are sorted by expert, so that each
expert multiplies its rows as one block and its weights are read once.
"""

from dataclasses import dataclass

from torch import Tensor

MAX_EXPERTS = 1024
# A CUDA warp has a lane for each of a row's choices, and for each group of experts.
MAX_CHOICES = 32
# In a stack of matrices, each one's outputs are a multiple of this.
STACK_ALIGNMENT = 16


@dataclass(frozen=True)
class RoutingRule:
    """A row takes the `top_k` experts with the best scores. Of equal scores, the lower index wins."""

    experts: int
    top_k: int
    # An expert's weight is the sigmoid of its logit, or else the softmax over all experts.
    sigmoid: bool = False
    # Whether the chosen experts' weights are divided by their sum.
    normalize: bool = True
    # Only the best `top_groups` of these runs of experts are eligible, ranked by their two best scores' sum.
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Router:
    """The tensors are float32 [experts], on the device."""

    rule: RoutingRule
    # A score is this plus the sigmoid, or plus the logit. It steers the choice, and leaves the weight alone.
    correction: Tensor
    # Multiplies an expert's weight last.
    scales: Tensor
    # The experts that this rank has.
    held: range


@dataclass(frozen=True)
class Groups:
    """Which matrix of a stack of `count` multiplies which rows. The tensors are int32.

    Rows `starts[g]` to `starts[g + 1]` take matrix `matrices[g]`. Groups at the end may be empty, and the
    results of rows past the last group are undefined.
    """

    starts: Tensor
    matrices: Tensor
    count: int
    # The row of the input that each row of the result reads. None: its own.
    sources: Tensor | None


@dataclass(frozen=True)
class Routing:
    """The pairs of padding rows, and of experts that aren't held, are placed past the last group."""

    groups: Groups
    # [rows, top_k], best first: each pair's place among the sorted ones, and its float32 weight.
    places: Tensor
    weights: Tensor
