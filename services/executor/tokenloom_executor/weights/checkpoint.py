"""What a model needs from its weights' source."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog
import torch
from torch import Tensor

from tokenloom_common.failures import StartupError
from tokenloom_kernels.interface import WeightFormat

_WRAPPERS = re.compile(
    r"^((base_model|model|language_model|text_model|transformer|bert|roberta)\.)+"
    r"|(?<=vision_tower\.)vision_model\."
)


def bare_name(name: str) -> str:
    """Without the prefixes that depend on which class saved the tensor: `layers.0.mlp.up_proj.weight`."""
    # The first BERT checkpoints have TensorFlow's names for a norm's tensors.
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    return _WRAPPERS.sub("", name)


def is_finite(tensor: Tensor) -> bool:
    # The extremes carry NaN along, and take no temporary of the tensor's size.
    return bool(torch.stack(torch.aminmax(tensor)).isfinite().all())


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that the model needs, by its bare name. Matrices are [..., outputs, inputs]."""

    name: str
    shape: tuple[int, ...]
    # transformers stores it as [inputs, outputs].
    transposed: bool = False
    # Under tensor parallelism a rank holds a share of each of these runs of outputs, or else of the inputs.
    split_outputs: tuple[int, ...] = ()
    split_inputs: bool = False
    # Of a tensor of several matrices, those that this rank holds. None: all.
    held: range | None = None
    # A run of outputs is cut only between heads of this size. Ranks that outnumber its heads share them.
    head_size: int = 1


@dataclass(frozen=True)
class Part:
    """Some of a tensor, taken as one matrix with its last axis across. The rows may have any order."""

    rows: Tensor
    columns: range

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Part":
        return cls(torch.arange(math.prod(shape[:-1])), range(shape[-1]))

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, tensor.shape[-1])[self.rows, self.columns.start : self.columns.stop]


@dataclass(frozen=True)
class QuantizedMatrix:
    # uint8 [outputs, a row's bytes].
    data: Tensor
    format: WeightFormat


@dataclass(frozen=True)
class Listing:
    """A tensor as its file describes it."""

    path: Path
    name: str
    shape: tuple[int, ...]

    def error(self, problem: str) -> StartupError:
        return StartupError(f"{self.path}: tensor {self.name!r} {problem}")

    def require_finite(self, values: Tensor) -> None:
        if not is_finite(values):
            raise self.error("holds NaN or infinity")


class Checkpoint(ABC):
    # The tensors that it holds for parts that aren't served.
    skipped: Sequence[str] = ()
    _widened: frozenset[str] = frozenset()

    def note_widening(self, stored_as: str, held_as: str) -> None:
        """Logs one line for each kind of matrix that takes more memory than in its file."""
        if stored_as not in self._widened:
            self._widened |= {stored_as}
            structlog.get_logger().warning("widening weights", stored_as=stored_as, held_as=held_as)

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def check(self, specs: Sequence[TensorSpec]) -> None:
        """Fails, from the headers alone, unless the checkpoint holds these tensors and no others."""

    @abstractmethod
    def stored_bytes(self, specs: Sequence[TensorSpec]) -> int:
        """The size of the tensors that `check` has accepted, with any widening that the headers foretell."""

    @abstractmethod
    def read(self, spec: TensorSpec, part: Part) -> Tensor | QuantizedMatrix:
        """That part as a matrix, in memory of its own. No more of the file is read than it takes."""


def match_listings(
    source: Path, listings: Mapping[str, Listing], shapes: Mapping[str, Sequence[int]]
) -> None:
    for name, shape in shapes.items():
        if name not in listings:
            raise StartupError(f"{source} has no tensor {name!r}")
        if list(listings[name].shape) != list(shape):
            found = list(listings[name].shape)
            raise listings[name].error(f"has shape {found}, but the model's settings call for {list(shape)}")
    for name, listing in listings.items():
        if name not in shapes:
            raise listing.error("has no place in the model that the settings describe")
