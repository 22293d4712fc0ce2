"""What a model needs from its weights' source."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tokenloom_common.failures import StartupError
from tokenloom_kernels.interface import WeightFormat

_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer)\.)+")


def bare_name(name: str) -> str:
    """Without the prefixes that depend on which class saved the tensor: `layers.0.mlp.up_proj.weight`."""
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

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def check(self, specs: Sequence[TensorSpec]) -> None:
        """Fails, from the headers alone, unless the checkpoint holds these tensors and no others."""

    @abstractmethod
    def read(self, spec: TensorSpec) -> Tensor | QuantizedMatrix:
        """In memory of its own, so that no page of the file stays mapped. A vector is never quantized."""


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
