"""Weights, norms and activations, as layers hand them to a kernel set. `interface.py` exports them."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor


class WeightFormat(Enum):
    F32 = torch.float32
    F16 = torch.float16
    BF16 = torch.bfloat16
    # The rest are quantized, and `blocks.py` describes them. First GGUF's.
    Q8_0 = "q8_0"
    Q4_0 = "q4_0"
    Q5_0 = "q5_0"
    Q4_K = "q4_k"
    Q5_K = "q5_k"
    Q6_K = "q6_k"
    IQ4_NL = "iq4_nl"
    IQ4_XS = "iq4_xs"
    MXFP4 = "mxfp4"
    # What quantized safetensors are held as, by the number of inputs that share a scale.
    INT4_32 = "int4_32"
    INT4_64 = "int4_64"
    INT4_128 = "int4_128"
    INT8_32 = "int8_32"
    INT8_128 = "int8_128"
    FP8_32 = "fp8_32"
    FP8_128 = "fp8_128"


class Activation(Enum):
    SILU = "silu"
    GELU_TANH = "gelu_tanh"
    SIGMOID = "sigmoid"
    GELU = "gelu"


@dataclass(frozen=True)
class Weight:
    """A matrix of `outputs` by `inputs`, with its bias, laid out as the set that packed it likes."""

    data: Tensor
    bias: Tensor | None
    format: WeightFormat
    outputs: int
    inputs: int
    # More outputs, in another format. A product gives them in the columns after this one's.
    rest: "Weight | None" = None

    @property
    def parts(self) -> list["Weight"]:
        return [self, *(self.rest.parts if self.rest else ())]


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm when `centered`. The tensors are float32, on the device."""

    scale: Tensor
    bias: Tensor | None
    epsilon: float
    centered: bool
    # Multiplies what is added to the residual.
    add_scale: float = 1.0


class Normed(NamedTuple):
    """The arguments of `Kernels.norm`, which a product is to compute along with its own work."""

    residual: Tensor
    norm: Norm
    add: Tensor | None


class ProductUse(NamedTuple):
    """How a layer multiplies by a weight, for a set that tunes its products."""

    weight: Weight
    logits: bool = False
    # In a stack of experts.
    matrices: int = 0
    # Whether it may call `fused_linear`, and with what.
    fused: bool = False
    activation: Activation | None = None
    gated: bool = False
