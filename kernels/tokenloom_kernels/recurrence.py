"""The shapes and weights of recurrent layers.

A layer's `states` are float32 [states, a state's size], each in the kernel set's own order. A state of
zeros is that of an empty sequence.
"""

from dataclasses import dataclass

from torch import Tensor

# Added to a query's or a key's squared length, before it is scaled to length 1.
LENGTH_EPSILON = 1e-6
# A state keeps room for a multiple of this many values a head.
VALUE_GROUP = 16


@dataclass(frozen=True)
class Convolution:
    """Causal, with each channel on its own. The tensors are float32, on the device.

    Its input is one run of channels, and SiLU follows. If it is `gated`, the input is three runs a, b and c,
    and the result is b * convolve(a * c).
    """

    # [taps, channels], with the newest input's weight last.
    weight: Tensor
    bias: Tensor | None
    gated: bool

    @property
    def taps(self) -> int:
        return self.weight.shape[0]

    @property
    def channels(self) -> int:
        return self.weight.shape[1]


@dataclass(frozen=True)
class DeltaHeads:
    """The shape of a Gated DeltaNet layer. A key head serves a run of consecutive value heads."""

    keys: int
    key_size: int
    values: int
    value_size: int

    @property
    def widths(self) -> list[int]:
        """Of a row's queries, keys and values."""
        return [self.keys * self.key_size] * 2 + [self.values * self.value_size]

    @property
    def state_size(self) -> int:
        return self.values * self.key_size * (self.value_size + -self.value_size % VALUE_GROUP)


@dataclass(frozen=True)
class DeltaRule:
    """A head's state decays by exp(-rate * softplus(a + rate_bias)). Both are float32 [value heads]."""

    heads: DeltaHeads
    rate: Tensor
    rate_bias: Tensor
    # The RMS norm of each head's output.
    norm_scale: Tensor
    norm_epsilon: float
