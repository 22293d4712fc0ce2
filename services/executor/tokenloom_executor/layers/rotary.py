"""Rotary position encoding, and the ways of stretching it over a longer context."""

import math
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from tokenloom_executor.weights.config import Config, ConfigError, Length, Positive, choose

_TABLE_CHUNK = 4096


class RopeConfig(Config):
    rope_theta: Positive = Field(10_000.0, gt=1)
    partial_rotary_factor: Positive = 1.0
    max_position_embeddings: Length
    # How GGUF stores Llama 3's scaling.
    frequency_divisors: list[Positive] | None = None

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    def width(self, head_size: int) -> int:
        # The margin keeps a share that was worked out from a width from rounding down.
        return int(head_size * min(self.partial_rotary_factor, 2) + 1e-6)

    @property
    def score_gain(self) -> float:
        """What latent attention multiplies its scores by."""
        return 1.0

    def scale(self, frequencies: Tensor, context_length: int) -> tuple[Tensor, float]:
        """Returns the scaled frequencies, and a gain that multiplies the cosines and sines."""
        return frequencies, 1.0


class _LinearRope(RopeConfig):
    factor: Positive

    def scale(self, frequencies: Tensor, context_length: int) -> tuple[Tensor, float]:
        return frequencies / self.factor, 1.0


class _ProportionalRope(RopeConfig):
    """Pairs elements across the whole head, and turns only the fastest share of the pairs."""

    factor: Positive = 1.0

    def width(self, head_size: int) -> int:
        return head_size

    def scale(self, frequencies: Tensor, context_length: int) -> tuple[Tensor, float]:
        turning = torch.arange(len(frequencies)) < int(self.partial_rotary_factor * len(frequencies))
        return frequencies * turning / self.factor, 1.0


class _Llama3Rope(_LinearRope):
    """Slows the pairs that turned only a few times in the trained context, and leaves the fast ones."""

    original_max_position_embeddings: Length
    low_freq_factor: Positive
    high_freq_factor: Positive

    def scale(self, frequencies: Tensor, context_length: int) -> tuple[Tensor, float]:
        low, high = self.low_freq_factor, self.high_freq_factor
        turns = frequencies * self.original_max_position_embeddings / math.tau
        kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept), 1.0


class _SharpenedRope(RopeConfig):
    original_max_position_embeddings: Length
    factor: Positive | None = None
    attention_factor: Positive | None = None

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings


class _YarnRope(_SharpenedRope):
    """Like Llama 3's, but with a ramp over the pairs' indices, and with sharper attention."""

    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    mscale: float = Field(0.0, ge=0, allow_inf_nan=False)
    mscale_all_dim: float = Field(0.0, ge=0, allow_inf_nan=False)

    @property
    def context_length(self) -> int:
        """People turn YaRN on by adding it to a config, and leave max_position_embeddings as it was."""
        stretched = round(min(self.original_max_position_embeddings * self.stretch, 2**24))
        return max(self.max_position_embeddings, stretched)

    def scale(self, frequencies: Tensor, context_length: int) -> tuple[Tensor, float]:
        pairs, trained = len(frequencies), self.original_max_position_embeddings
        first, last = (
            pairs * math.log(trained / (turns * math.tau), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = ((torch.arange(pairs, dtype=torch.float64) - first) / (last - first or 0.001)).clamp(0, 1)
        gain = self._sharpening(1)
        if self.mscale and self.mscale_all_dim:
            gain = self._sharpening(self.mscale) / self._sharpening(self.mscale_all_dim)
        return torch.lerp(frequencies, frequencies / self.stretch, slowed), self.attention_factor or gain

    @property
    def score_gain(self) -> float:
        return self._sharpening(self.mscale_all_dim) ** 2

    def _sharpening(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.stretch, 1))


class _LongRope(_SharpenedRope):
    """Chooses by the served context, not by each sequence's length, so that a cached key never goes stale."""

    unsupported = ("long_mscale", "short_mscale")
    long_factor: list[Positive] | None = None
    short_factor: list[Positive] | None = None

    def scale(self, frequencies: Tensor, context_length: int) -> tuple[Tensor, float]:
        trained = self.original_max_position_embeddings
        key = "long_factor" if context_length > trained else "short_factor"
        gain = math.sqrt(1 + math.log(max(self.stretch, 1), trained))
        return _divide(frequencies, key, getattr(self, key) or []), self.attention_factor or gain


def parse_rope(kind: object, values: dict[str, Any], prefix: str) -> RopeConfig:
    kinds: dict[str, type[RopeConfig]] = {"default": RopeConfig, "linear": _LinearRope, "yarn": _YarnRope}
    kinds |= {"llama3": _Llama3Rope, "longrope": _LongRope, "proportional": _ProportionalRope}
    return choose(kinds, f"{prefix}rope_type", kind).parse(values, prefix)


def _divide(frequencies: Tensor, key: str, divisors: list[float]) -> Tensor:
    if len(divisors) != len(frequencies):
        raise ConfigError(f"{key} must be a list of {len(frequencies)} numbers, not of {len(divisors)}")
    return frequencies / torch.tensor(divisors, dtype=torch.float64)


class Rotary:
    """One encoding, which any number of attention layers can share."""

    def __init__(self, config: RopeConfig, head_size: int) -> None:
        self.config = config
        self.width = width = config.width(head_size)
        if width % 2 or not 0 < width <= head_size:
            raise ConfigError(f"partial_rotary_factor leaves {width} of {head_size} elements to pair up")

    def set_context(self, context_length: int) -> None:
        config, width = self.config, self.width
        # In Python, since torch's powers differ in the last bit from one vector unit to another.
        powers = [config.rope_theta ** -(n / width) for n in range(0, width, 2)]
        base = torch.tensor(powers, dtype=torch.float64)
        if config.frequency_divisors is not None:
            base = _divide(base, "frequency_divisors", config.frequency_divisors)
        # In radians a position, for each pair of a head's elements.
        self.frequencies, self.gain = config.scale(base, context_length)


class RotaryTable:
    """The cosines and sines that `Kernels.rotate_and_store` takes, filled only as far as steps have reached.

    Recorded steps hold its address, so it can't grow. On a CPU, rows cost no memory until they are filled.
    """

    def __init__(self, rotary: Rotary, positions: int, device: torch.device) -> None:
        self.values = torch.empty(positions, rotary.width, device=device)
        self._rotary = rotary
        self._filled = 0

    def reach(self, position: int) -> None:
        while self._filled <= min(position, len(self.values) - 1):
            start, end = self._filled, min(self._filled + _TABLE_CHUNK, len(self.values))
            # The angles are float64, to stay exact at late positions.
            angles = torch.arange(start, end)[:, None] * self._rotary.frequencies
            self.values[start:end] = (torch.cat([angles.cos(), angles.sin()], 1) * self._rotary.gain).float()
            self._filled = end
